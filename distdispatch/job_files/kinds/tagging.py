"""A tag for each word, which is read off the word's first piece."""

import functools
import itertools
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from distdispatch.job_files import batches, scores, spans
from distdispatch.job_files.batches import NO_LABEL, Examples
from distdispatch.job_files.kinds.base import Arrays, Kind, Predict, Tensors, balanced
from distdispatch.job_files.reading import Input, Rows
from distdispatch.tables.table import Cell

_LEAST_PROBABILITY = np.finfo(np.float32).tiny


class Tagging(Kind):
    _weights: np.ndarray | None = None

    @property
    def monitored(self) -> str:
        return "span_f1" if spans.are_span_tags(self.labels) else "accuracy"

    def start_from(self, rows: Rows) -> None:
        if self.task.class_weight:
            tags = np.fromiter(itertools.chain.from_iterable(rows.targets), np.int32)
            self._weights = balanced(tags, len(self.labels))

    def examples(self, rows: Rows) -> Examples:
        ids, tags, sentences = batches.windows(self.trunk.tokenizer, rows.inputs, rows.targets)
        is_word = tags.values != NO_LABEL
        # With these, the mean over the rows is the mean over the words, and no shard needs another.
        weights = is_word * np.float32(len(sentences) / np.count_nonzero(is_word))
        places = np.stack([np.arange(len(sentences)), sentences], 1)
        columns = {
            "ids": ids,
            "label": tags,
            "weight": tags.with_values(weights, 0),
            "place": places,
        }
        return Examples(columns, ids.lengths)

    def columns(self, top: int) -> dict[str, object]:
        return {"": list[str]}

    def answers(self, inputs: Sequence[Input], predict: Predict, top: int) -> list[list[Cell]]:
        untagged = [[0] * len(words) for words in inputs]
        ids, marks, sentences = batches.windows(self.trunk.tokenizer, inputs, untagged)
        outputs = predict(Examples({"ids": ids}, ids.lengths))
        predicted = [np.log(np.maximum(output, _LEAST_PROBABILITY)) for output in outputs]
        return [[tags] for tags in self._by_sentence(predicted, list(marks.rows()), sentences)]

    def scores(self, outputs: Arrays) -> dict[str, float]:
        order = np.argsort(outputs["place"][:, 0])
        labels, sentences = outputs["label"][order], outputs["place"][order, 1]
        actual = self._by_sentence(labels, labels, sentences)
        predicted = self._by_sentence(outputs["predicted"][order], labels, sentences)
        words = zip(*map(itertools.chain.from_iterable, (actual, predicted)), strict=True)
        accuracy = {"accuracy": float(np.mean([one == other for one, other in words]))}
        has_spans = self.monitored == "span_f1"
        return ({"span_f1": scores.span_f1(actual, predicted)} if has_spans else {}) | accuracy

    def _by_sentence(
        self,
        rows: Sequence[np.ndarray] | np.ndarray,
        marks: Sequence[np.ndarray] | np.ndarray,
        sentences: np.ndarray,
    ) -> list[list[str]]:
        """Takes a tag's number or the logits for each piece, and returns each sentence's tags."""
        parts: dict[int, list[np.ndarray]] = {}
        for row, marked, sentence in zip(rows, marks, sentences.tolist(), strict=True):
            parts.setdefault(sentence, []).append(row[: len(marked)][marked != NO_LABEL])
        found = (self._chosen(np.concatenate(some)) for some in parts.values())
        return [[self.labels[number] for number in numbers] for numbers in found]

    def _chosen(self, words: np.ndarray) -> list[int]:
        if words.ndim == 2 and self.task.strict_spans:
            return spans.likeliest(words, self._allowed_pairs)
        return list((words if words.ndim == 1 else words.argmax(1)).tolist())

    @functools.cached_property
    def _allowed_pairs(self) -> np.ndarray:
        return spans.allowed_pairs(self.labels)

    def _head(self, hidden: keras.KerasTensor, ids: keras.KerasTensor) -> keras.KerasTensor:
        return self._dense(len(self.labels))(hidden)

    def _loss(self, batch: Tensors, training: bool) -> dict[str, object]:
        logits, tags = self._call(batch, training), tf.cast(batch["label"], tf.int64)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(tags, 0), logits)
        if training and self._weights is not None:
            losses *= tf.gather(self._weights, tf.maximum(tags, 0))
        # An evaluation keeps these, and a task without spans may have thousands of tags.
        predicted = logits if self.task.strict_spans else tf.argmax(logits, -1)
        outputs = {"label": tags, "predicted": predicted, "place": batch["place"]}
        return {"loss": tf.reduce_sum(losses * batch["weight"], 1), "outputs": outputs}
