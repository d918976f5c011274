"""A batch, cut on the host into what each replica gets."""

import functools
from typing import NamedTuple

import tensorflow as tf

from distdispatch.devices import batches
from distdispatch.devices.batches import Batch, LocalBatches, Specs
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.sums import Sums
from distdispatch.engines.tracing import Trace, specs_of, widened


class Shards(NamedTuple):
    """The parts of the replicas in this process, and each one's fraction of the batch's rows."""

    parts: list[Batch]
    fractions: list[tf.Tensor]
    rows: tf.Tensor

    @property
    def specs(self) -> Specs:
        """The specs that fit every part."""
        merge = functools.partial(tf.nest.map_structure, widened)
        return functools.reduce(merge, map(specs_of, self.parts))


def cut(batch: Batch, sums: Sums) -> Shards:
    """Splits a global batch, or takes the batches of a source that is sharded already."""
    replicas = sums.replicas
    with batches.on_host():
        if isinstance(batch, LocalBatches):
            parts = list(batch)
            sizes = sums.table([tf.stack([batches.count_rows(part)]) for part in parts])[:, 0]
            rows = tf.reduce_sum(sizes)
        else:
            split = replicas.split(batch)
            parts, sizes, rows = split.parts, split.sizes, split.rows
        if isinstance(rows, int):
            fractions = [tf.constant(sizes[i] / max(rows, 1), tf.float64) for i in replicas.ids]
            return Shards(parts, fractions, tf.constant(rows, tf.float32))
        every = tf.math.divide_no_nan(tf.cast(sizes, tf.float64), tf.cast(rows, tf.float64))
        fractions = tf.unstack(every, replicas.count)
        return Shards(parts, [fractions[i] for i in replicas.ids], tf.cast(rows, tf.float32))


def specs_for(signature: Specs, sums: Sums) -> Specs:
    """Returns the specs of the shards that batches of this signature are cut into."""
    return Trace(lambda batch: cut(batch, sums), (signature,)).output_specs.specs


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
    return Shards(parts, shards.fractions, shards.rows)


def may_be_empty(specs: Specs, replicas: Replicas) -> bool:
    """Whether a shard of these specs can have no rows."""
    shapes = [spec.shape for spec in tf.nest.flatten(specs) if spec is not None]
    return replicas.count > 1 and bool(shapes) and not any(shape[0] for shape in shapes)
