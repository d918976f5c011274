"""Rows of tokens, and batches that are only as wide as their longest row."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from distdispatch.encoders.tokenizer import Text, Tokenizer

NO_LABEL = -1
# XLA compiles once for each width, so there are few.
WIDTHS = (
    8,
    12,
    16,
    20,
    24,
    32,
    40,
    48,
    *(size << shift for shift in range(16) for size in (64, 80, 96)),
)
_BATCHES_IN_A_POOL = 16
_TEXTS_AT_ONCE = 8192


@dataclasses.dataclass(frozen=True)
class Ragged:
    """Rows of unequal lengths, end to end. A batch fills them up with `pad`."""

    values: np.ndarray
    lengths: np.ndarray
    pad: float

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], pad: int) -> Self:
        values = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return cls(values, np.fromiter(map(len, rows), np.int32), pad)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        values, lengths = zip(*((part.values, part.lengths) for part in parts), strict=True)
        return cls(np.concatenate(values), np.concatenate(lengths), parts[0].pad)

    def with_values(self, values: np.ndarray, pad: float) -> Self:
        return dataclasses.replace(self, values=values, pad=pad)

    def rows(self) -> Iterable[np.ndarray]:
        ends = np.cumsum(self.lengths).tolist()
        return (self.values[start:end] for start, end in itertools.pairwise([0, *ends]))


@dataclasses.dataclass(frozen=True)
class Examples:
    """`columns` is a nest of `Ragged`s and arrays. Rows are grouped by `lengths`.

    Attributes:
        cut: How many texts were too long for the encoder.
    """

    columns: Any
    lengths: np.ndarray
    cut: int = 0

    @property
    def shortest_first(self) -> np.ndarray:
        return np.argsort(self.lengths, kind="stable")


def tokenized(tokenizer: Tokenizer, texts: Sequence[Text], with_segments: bool) -> Examples:
    """Returns the columns "ids" and, if asked for, "segments"."""
    ids, segments, cut = [], [], 0
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[start : start + _TEXTS_AT_ONCE]
        encodings = tokenizer.encode(some)
        ids.append(Ragged.of([encoding.ids for encoding in encodings], tokenizer.pad_id))
        if with_segments:
            segments.append(Ragged.of([encoding.type_ids for encoding in encodings], 0))
        full = itertools.compress(some, ids[-1].lengths == tokenizer.longest)
        cut += sum(map(tokenizer.is_cut, full))
    columns = {"ids": Ragged.joined(ids)} | (
        {"segments": Ragged.joined(segments)} if segments else {}
    )
    return Examples(columns, columns["ids"].lengths, cut)


def windows(
    tokenizer: Tokenizer,
    sentences: Sequence[Sequence[str]],
    tags: Sequence[Sequence[int]],
    *,
    only_first: bool = False,
) -> tuple[Ragged, Ragged, np.ndarray]:
    """Returns ids, each word's tag on its first piece, and each row's sentence.

    A sentence that is too long for one row goes on in further ones, unless `only_first`.
    """
    opening, closing = tokenizer.frame()
    room = tokenizer.longest - len(opening) - len(closing)
    before, after = [NO_LABEL] * len(opening), [NO_LABEL] * len(closing)
    ids, labels, owners = [], [], []
    for first in range(0, len(sentences), _TEXTS_AT_ONCE):
        some = range(first, min(first + _TEXTS_AT_ONCE, len(sentences)))
        words = list({word: None for number in some for word in sentences[number]})
        pieces_of = dict(zip(words, tokenizer.pieces(words), strict=True))
        id_rows, label_rows = [], []
        for number in some:
            pieces: list[int] = []
            marks: list[int] = []
            for word, tag in zip(sentences[number], tags[number], strict=True):
                pieces += pieces_of[word]
                marks += [tag, *[NO_LABEL] * (len(pieces_of[word]) - 1)]
            for start in [0] if only_first else range(0, len(pieces), room):
                id_rows.append([*opening, *pieces[start : start + room], *closing])
                label_rows.append([*before, *marks[start : start + room], *after])
                owners.append(number)
        ids.append(Ragged.of(id_rows, tokenizer.pad_id))
        labels.append(Ragged.of(label_rows, NO_LABEL))
    return Ragged.joined(ids), Ragged.joined(labels), np.array(owners, np.int32)


def shuffled(
    examples: Examples, batch_size: int, seed: int, widths: Sequence[int] = WIDTHS
) -> tf.data.Dataset:
    """Batches for training. Rows of like length go together, which halves the padding."""
    count, lengths = len(examples.lengths), _on_host(examples.lengths)
    batch_size = min(batch_size, count)

    def by_length(pool: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(pool, [-1])
        order = tf.argsort(tf.gather(lengths, rows), stable=True)
        return tf.reshape(tf.gather(rows, order), [-1, batch_size])

    rows = tf.data.Dataset.range(count).shuffle(count, seed).batch(batch_size, drop_remainder=True)
    batches = rows.batch(_BATCHES_IN_A_POOL).map(by_length).unbatch()
    batches = batches.apply(tf.data.experimental.assert_cardinality(count // batch_size))
    return _gathered(examples, batches.shuffle(_BATCHES_IN_A_POOL, seed), widths)


def in_order(
    examples: Examples, batch_size: int, widths: Sequence[int] = WIDTHS
) -> tf.data.Dataset:
    """Batches for evaluation: every row once, the shortest first."""
    rows = tf.data.Dataset.from_tensor_slices(_on_host(examples.shortest_first))
    return _gathered(examples, rows.batch(batch_size), widths)


def _gathered(
    examples: Examples, batches_of_rows: tf.data.Dataset, widths: Sequence[int]
) -> tf.data.Dataset:
    def gatherer(column: Ragged | np.ndarray) -> Any:
        if isinstance(column, np.ndarray):
            table = _on_host(column)
            return lambda rows: tf.gather(table, rows)
        values = _on_host(np.append(column.values, column.values.dtype.type(column.pad)))
        lengths = _on_host(column.lengths.astype(np.int64))
        starts = _on_host(np.cumsum(column.lengths, dtype=np.int64) - column.lengths)
        most = max(int(column.lengths.max()), 1)
        choices = _on_host(np.array([*(width for width in widths if width < most), most]))

        def gather(rows: tf.Tensor) -> tf.Tensor:
            sizes = tf.gather(lengths, rows)[:, None]
            places = tf.range(tf.reduce_min(choices[choices >= tf.reduce_max(sizes)]))
            wanted = tf.gather(starts, rows)[:, None] + places
            return tf.gather(values, tf.where(places < sizes, wanted, len(column.values)))

        return gather

    gatherers = tf.nest.map_structure(gatherer, examples.columns)
    # There is nothing to tune, and the tuner's thread can hold up the exit for a minute.
    options = tf.data.Options()
    options.autotune.enabled = False
    batches = batches_of_rows.map(lambda rows: tf.nest.map_structure(lambda f: f(rows), gatherers))
    return batches.with_options(options)


def _on_host(array: np.ndarray) -> tf.Tensor:
    """A tensor is shared with the dataset's graph, where an array would be copied into it."""
    with tf.device("CPU:0"):
        return tf.constant(array)
