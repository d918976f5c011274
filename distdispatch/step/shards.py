"""A batch, cut on the host into what each replica gets."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from distdispatch.devices import batches
from distdispatch.devices.batches import Batch
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.collectives import Collectives

Count: TypeAlias = int | tf.Tensor


class Shards(NamedTuple):
    """The rows of the replicas in this process, and where each one's lie in the batch.

    Many ops fail or give NaN without rows. So a shard that would be empty holds a copy of one row,
    and its first row is `total_rows`, which makes it count for nothing.
    """

    parts: list[Batch]
    first_rows: list[tf.Tensor]
    total_rows: tf.Tensor


def rows_of(batch: Batch) -> Count:
    """A batch without arrays counts as one row."""
    rows = batches.count_rows(batch)
    return 1 if rows is None else rows


def cut(batch: Batch, replicas: Replicas, is_cut: bool) -> Shards:
    """Splits a global batch. One that is not to be cut goes to the first replica."""
    with batches.on_host():
        rows = rows_of(batch)
        pieces = [(batch, 0)]
        if is_cut and replicas.count > 1:
            pieces = [_piece(batch, rows, replica, replicas.count) for replica in replicas.ids]
        first_rows = [tf.convert_to_tensor(first) for _, first in pieces]
        return Shards([part for part, _ in pieces], first_rows, tf.convert_to_tensor(rows))


def micro_batch(shards: Shards, index: tf.Tensor, count: tf.Tensor) -> Shards:
    """Splits each shard into `count` parts, and returns one of each."""
    parts, first_rows, total = [], [], shards.total_rows
    with batches.on_host():
        for shard, first_row in zip(shards.parts, shards.first_rows, strict=True):
            rows = tf.convert_to_tensor(rows_of(shard))
            part, offset = _piece(shard, rows, index, count)
            parts.append(part)
            first_rows.append(tf.where(offset < rows, tf.minimum(first_row + offset, total), total))
    return Shards(parts, first_rows, total)


class LocalShards(NamedTuple):
    """Shards that were read as such.

    Attributes:
        most_rows: Those of the largest, on any worker.
        are_alike: Whether all have the same sizes besides their rows.
    """

    shards: Shards
    most_rows: int
    are_alike: bool


def of_local(parts: Sequence[Batch], spare: Batch, collectives: Collectives) -> LocalShards:
    """Places the shards that the workers have read. `spare` is a row for those that are empty."""
    widths = ([leaf.shape[1:] for leaf in tf.nest.flatten(p) if tf.is_tensor(leaf)] for p in parts)
    facts = [
        [int(rows_of(part)), zlib.crc32(str(width).encode()) >> 1]
        for part, width in zip(parts, widths, strict=True)
    ]
    sizes, checksums = np.array(collectives.table(facts)).T
    first_rows = np.where(sizes > 0, np.cumsum(sizes) - sizes, sizes.sum())
    ids = collectives.replicas.ids
    with batches.on_host():
        shards = Shards(
            [part if sizes[replica] else spare for part, replica in zip(parts, ids, strict=True)],
            [tf.constant(first_rows[replica], tf.int32) for replica in ids],
            tf.constant(sizes.sum(), tf.int32),
        )
    return LocalShards(shards, int(sizes.max()), len(set(checksums)) == 1)


def sent_ahead(shards: Shards, replicas: Replicas) -> Shards:
    """Copies each part to its replica's device."""

    def copied(tensor: tf.Tensor | None) -> tf.Tensor | None:
        # A GPU's ops take int32 from the host's memory, and text cannot leave it.
        stays = tensor is None or tensor.dtype in (tf.int32, tf.string)
        return tensor if stays else tf.identity(tensor)

    parts = []
    for slot, part in enumerate(shards.parts):
        with replicas.on(slot):
            parts.append(tf.nest.map_structure(copied, part))
    return shards._replace(parts=parts)


def _piece(batch: Batch, rows: Count, index: Count, count: Count) -> tuple[Batch, Count]:
    """Returns one of `count` pieces, and its first row. The first take the rows left over."""
    # Sizes that are known now give shapes that TensorFlow can optimize for.
    least, most = (min, max) if isinstance(rows, int) else (tf.minimum, tf.maximum)
    first = index * (rows // count) + least(index, rows % count)
    size = (rows + (count - 1 - index)) // count
    return batches.take_rows(batch, least(first, rows - 1), most(size, 1)), first
