"""Batches as nests of tensors, and how one is cut along axis 0."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tensorflow as tf

from distdispatch.feeding.stacking import Item, is_sparse

if TYPE_CHECKING:
    from scipy.sparse import spmatrix

TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)
Leaf: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor | None
Sizes: TypeAlias = np.ndarray | tf.Tensor | Sequence[int | tf.Tensor]

# Nests of tuples, lists and dicts, whose structure only the user's code knows.
Batch: TypeAlias = Any  # Its leaves are tensors, or None.
Specs: TypeAlias = Any  # Its leaves are `tf.TypeSpec`s, or None.


class LocalBatches(tuple[Batch, ...]):
    """A batch for each replica in this process, in place of a global batch."""


def on_host() -> contextlib.AbstractContextManager[None]:
    """A scope for work on data. Without one, TensorFlow would put that work on GPU:0."""
    return tf.device("CPU:0")


def as_tensors(batch: Item, subject: str) -> Batch:
    """Returns `batch` with tensors as leaves, having checked that they have equally many rows."""
    leaves = tf.nest.flatten(batch)
    if not all(isinstance(leaf, TENSORS) for leaf in leaves):
        with on_host():
            leaves = [_as_tensor(leaf, subject) for leaf in leaves]
        batch = tf.nest.pack_sequence_as(batch, leaves)
    check_rows(leaves, subject)
    return batch


def check_rows(leaves: Iterable[Leaf | tf.TypeSpec], subject: str) -> None:
    """Raises unless these tensors or specs can be split together. `subject` names the batch."""
    shapes = [leaf.shape for leaf in leaves if leaf is not None]
    if any(shape.rank == 0 for shape in shapes):
        problem = (
            "holds a scalar, which cannot be split along axis 0. Batch the data, and pass arrays "
            "rather than lists of numbers; a Dispatcher takes other values by keyword."
        )
    elif len({shape[0] for shape in shapes if shape.rank} - {None}) > 1:
        problem = "has leading dimensions that disagree. Give every array one row per example."
    else:
        return
    raise ValueError(f"{subject} {problem} Its shapes are {', '.join(map(str, shapes[:8]))}.")


def count_rows(batch: Batch) -> int | tf.Tensor | None:
    """Returns the batch size: an int where it is known, a tensor otherwise, None for no arrays."""
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    for leaf in leaves:
        if leaf.shape.rank and leaf.shape[0] is not None:
            return leaf.shape[0]
    if not leaves:
        return None
    first = leaves[0]
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def cut(batch: Batch, sizes: Sizes, count: int) -> list[Batch]:
    """Returns `count` consecutive parts of `batch`, with `sizes` rows."""
    if count == 1:
        return [batch]
    columns = [_cut_leaf(leaf, sizes, count) for leaf in tf.nest.flatten(batch)]
    return [tf.nest.pack_sequence_as(batch, [c[i] for c in columns]) for i in range(count)]


def take_rows(batch: Batch, start: tf.Tensor, size: tf.Tensor) -> Batch:
    """Returns `size` rows of each leaf, from `start` on."""
    return tf.nest.map_structure(lambda leaf: _rows_of(leaf, start, size), batch)


def joined(parts: Sequence[Batch]) -> Batch:
    """Returns one batch with the rows of all. Their other axes must agree."""

    def join(*leaves: Leaf) -> Leaf:
        if isinstance(leaves[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(leaves))
        return None if leaves[0] is None else tf.concat(leaves, 0)

    return tf.nest.map_structure(join, *parts)


def without_rows(batch: Batch) -> Batch:
    """Returns an empty batch of the same kind."""
    return cut(batch, np.array([0, count_rows(batch) or 0]), 2)[0]


def with_shape(spec: tf.TypeSpec, shape: tf.TensorShape | Sequence[int | None]) -> tf.TypeSpec:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def with_any_rows(specs: Specs) -> Specs:
    """Returns a nest of specs with the batch size left open."""

    def opened(spec: tf.TypeSpec | None) -> tf.TypeSpec | None:
        if isinstance(spec, tf.TypeSpec) and spec.shape.rank:
            return with_shape(spec, [None, *spec.shape[1:]])
        return spec

    return tf.nest.map_structure(opened, specs)


def _as_tensor(leaf: object, subject: str) -> Leaf:
    if leaf is None or isinstance(leaf, TENSORS):
        return leaf
    if isinstance(leaf, tf.distribute.DistributedValues) and not isinstance(leaf, tf.Variable):
        raise TypeError(f"{subject} is already distributed. Pass the global batch.")
    if is_sparse(leaf):
        return _as_sparse_tensor(leaf)
    try:
        return tf.convert_to_tensor(leaf)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{subject} holds a {type(leaf).__name__}, which cannot become a tensor: {error}"
        ) from None


def _as_sparse_tensor(matrix: "spmatrix") -> tf.SparseTensor:
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()  # This also sorts them, as TensorFlow's ops expect.
    entries = rows.tocoo()
    indices = np.column_stack([entries.row, entries.col]).astype(np.int64)
    return tf.SparseTensor(indices, entries.data, entries.shape)


def _cut_leaf(leaf: Leaf, sizes: Sizes, count: int) -> list[Leaf]:
    if leaf is None:
        return [None] * count
    if isinstance(leaf, tf.Tensor):
        return list(
            tf.split(leaf, sizes.tolist() if isinstance(sizes, np.ndarray) else sizes, num=count)
        )
    starts = tf.cumsum(sizes, exclusive=True)
    return [_rows_of(leaf, starts[i], sizes[i]) for i in range(count)]


def _rows_of(leaf: Leaf, start: tf.Tensor, size: tf.Tensor) -> Leaf:
    if not isinstance(leaf, tf.SparseTensor):
        return None if leaf is None else leaf[start : start + size]
    rest = leaf.dense_shape[1:]
    corner = tf.concat([[tf.cast(start, tf.int64)], tf.zeros_like(rest)], 0)
    part = tf.sparse.slice(leaf, corner, tf.concat([[tf.cast(size, tf.int64)], rest], 0))
    part.set_shape([None, *leaf.shape[1:]])
    return part
