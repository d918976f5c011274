"""A pass's outputs as NumPy arrays."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from distdispatch.devices.batches import Batch, Leaf, Specs


def as_arrays(structure: Specs, tensors: Sequence[tf.Tensor]) -> Batch:
    """Gives a step's flat outputs the structure that the entry returned."""
    supply, specs = iter(tensors), tf.nest.flatten(structure, expand_composites=True)
    leaves = [None if spec is None else next(supply) for spec in specs]
    outputs = tf.nest.pack_sequence_as(structure, leaves, expand_composites=True)
    return tf.nest.map_structure(_as_array, outputs)


def joined(batches: Sequence[Batch]) -> Batch:
    """Joins the outputs of several batches. Rows of unequal widths become an array of arrays."""

    def join(*parts: np.ndarray | None) -> np.ndarray | None:
        arrays = [np.atleast_1d(part) for part in parts if part is not None]
        if len({array.shape[1:] for array in arrays}) <= 1:
            return np.concatenate(arrays) if arrays else None
        return np.fromiter((row for array in arrays for row in array), object)

    return tf.nest.map_structure(join, *batches)


def _as_array(leaf: Leaf) -> np.ndarray | None:
    if isinstance(leaf, tf.SparseTensor):
        leaf = tf.sparse.to_dense(tf.sparse.reorder(leaf))
    return None if leaf is None else leaf.numpy()
