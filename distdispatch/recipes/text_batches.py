"""Turns texts into batches that are only as wide as their longest row."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from distdispatch.recipes.text_corpora import Sentence
from distdispatch.recipes.text_pretrained import Pretrained

_WIDTH_STEP = 8  # XLA compiles once for each width.
_BATCHES_IN_A_POOL = 16
_NO_TAG = -1


@dataclasses.dataclass(frozen=True)
class Examples:
    """`arrays` are ids, labels and perhaps weights, padded. `lengths` counts each row's pieces."""

    arrays: tuple[np.ndarray, ...]
    lengths: np.ndarray
    label_count: int


def classified(pretrained: Pretrained, texts: list[str], labels: Sequence[int]) -> Examples:
    """Returns examples with one label for each text."""
    rows = [encoding.ids for encoding in pretrained.tokenizer.encode_batch(texts)]
    arrays = _padded(rows, pretrained.config.pad_token_id), np.array(labels, np.int32)
    return Examples(arrays, np.array(list(map(len, rows))), len(labels))


def tagged(pretrained: Pretrained, sentences: Sequence[Sentence], *, cut: bool = True) -> Examples:
    """Returns examples with each word's tag on its first piece. All other places have weight 0.

    Args:
        pretrained: Has the tokenizer, and the most pieces in a row.
        sentences: The words and their tags.
        cut: Whether to drop the end of a long sentence. Otherwise it goes on in further rows.
    """
    opening, closing = pretrained.tokenizer.encode("").ids
    room = pretrained.longest - 2
    rows, row_tags = [], []
    for sentence in sentences:
        ids: list[int] = []
        tags: list[int] = []
        words = pretrained.tokenizer.encode_batch(sentence.words, add_special_tokens=False)
        for pieces, tag in zip(words, sentence.tags, strict=True):
            ids += pieces.ids
            tags += [_NO_TAG if place else tag for place in range(len(pieces))]
        for start in [0] if cut else range(0, len(ids), room):
            rows.append([opening, *ids[start : start + room], closing])
            row_tags.append([_NO_TAG, *tags[start : start + room], _NO_TAG])
    labels = _padded(row_tags, _NO_TAG)
    weights = (labels != _NO_TAG).astype(np.float32)
    arrays = _padded(rows, pretrained.config.pad_token_id), np.maximum(labels, 0), weights
    return Examples(arrays, np.array(list(map(len, rows))), int(np.count_nonzero(weights)))


def shuffled(examples: Examples, batch_size: int, seed: int) -> tf.data.Dataset:
    """Batches for training. Rows of like length go together, which halves the padding."""
    count = len(examples.lengths)
    batch_size = min(batch_size, count)

    def by_length(pool: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(pool, [-1])
        order = tf.argsort(tf.gather(examples.lengths, rows), stable=True)
        return tf.reshape(tf.gather(rows, order), [-1, batch_size])

    rows = tf.data.Dataset.range(count).shuffle(count, seed).batch(batch_size, drop_remainder=True)
    batches = rows.batch(_BATCHES_IN_A_POOL).map(by_length).unbatch()
    batches = batches.apply(tf.data.experimental.assert_cardinality(count // batch_size))
    return _gathered(examples, batches.shuffle(_BATCHES_IN_A_POOL, seed))


def in_order(examples: Examples, batch_size: int) -> tf.data.Dataset:
    """Batches for evaluation: every row once, the shortest first."""
    rows = tf.data.Dataset.from_tensor_slices(np.argsort(examples.lengths, kind="stable"))
    return _gathered(examples, rows.batch(batch_size))


def _gathered(examples: Examples, batches_of_rows: tf.data.Dataset) -> tf.data.Dataset:
    def gather(rows: tf.Tensor) -> tuple[tf.Tensor, ...]:
        longest = tf.reduce_max(tf.gather(examples.lengths, rows))
        width = (longest + _WIDTH_STEP - 1) // _WIDTH_STEP * _WIDTH_STEP
        parts = [tf.gather(array, rows) for array in examples.arrays]
        return tuple(part[:, :width] if part.shape.rank == 2 else part for part in parts)

    # There is nothing to tune, and the tuner's thread can hold up the exit for a minute.
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches_of_rows.map(gather).with_options(options)


def _padded(rows: Sequence[Sequence[int]], pad: int) -> np.ndarray:
    array = np.full((len(rows), max(map(len, rows))), pad, np.int32)
    for place, row in enumerate(rows):
        array[place, : len(row)] = row
    return array
