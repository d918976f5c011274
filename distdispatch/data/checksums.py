"""Checksums that tell whether a source gives what it gave before."""

import zlib
from collections import Counter

import numpy as np
import tensorflow as tf

from distdispatch.devices.batches import Batch, on_host

# Enough to tell two batches apart, at a cost that does not grow with their size.
_VALUES_SAMPLED = 4096


def batch_checksum(batch: Batch) -> int:
    """Returns a checksum of evenly spaced values of each tensor."""
    checksum = 0
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        if leaf is not None:
            values = np.asarray(leaf).reshape(-1)
            checksum = zlib.crc32(
                _as_bytes(values[:: values.size // _VALUES_SAMPLED | 1]), checksum
            )
    return checksum


def row_checksums(batch: Batch) -> Counter[str]:
    """Returns sums over the rows, so that those of a source do not depend on order or batch size.

    "rows" counts them, "all" covers whole rows, and each tensor has a sum under its number.
    """
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    with on_host():
        # Zeros at the end are padding, whose length depends on the other rows of the batch.
        columns = [[zlib.crc32(row.rstrip(b"\0")) for row in _rows(leaf)] for leaf in leaves]
    sums = Counter({str(number): sum(column) for number, column in enumerate(columns)})
    sums["rows"] = len(columns[0])
    sums["all"] = sum(zlib.crc32(repr(row).encode()) for row in zip(*columns, strict=True))
    return sums


def _rows(leaf: tf.Tensor | tf.RaggedTensor | tf.SparseTensor) -> list[bytes]:
    if isinstance(leaf, tf.RaggedTensor):
        return [repr(row).encode() for row in leaf.to_list()]
    if isinstance(leaf, tf.SparseTensor):
        rows: list[list[object]] = [[] for _ in range(int(leaf.dense_shape[0]))]
        indices, values = leaf.indices.numpy().tolist(), leaf.values.numpy().tolist()
        for (row, *place), value in zip(indices, values, strict=True):
            rows[row].append((place, value))
        return [repr(row).encode() for row in rows]
    array = np.asarray(leaf)
    return [_as_bytes(array[row : row + 1]) for row in range(len(array))]


def _as_bytes(values: np.ndarray) -> bytes:
    return b"\0".join(values.flat) if values.dtype == object else values.tobytes()
