"""Gradient surgery: weighs the picks' gradients for the variables that several entries share."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from distdispatch.devices.batches import on_host
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import TraceCache, specs_of
from distdispatch.step import reduce, surgery
from distdispatch.step.context import Context
from distdispatch.step.parts import Bucket, Part, Table


def combine(
    buckets: Sequence[Bucket], picks: int, number: int, context: Context, traces: TraceCache
) -> np.ndarray | None:
    """Leaves one table in each bucket. Returns the Gram matrix of the picks, if it needed one.

    A sum or a mean has nothing left to do, as its gradients were added up as they came.
    """
    shared, replicas, options = (
        [b for b in buckets if b.is_shared],
        context.replicas,
        context.options,
    )
    if not shared:
        return None
    products = functools.partial(gram_matrix, replicas)
    blocks = [
        traces.call(("gram", bucket.part.key, len(bucket.picks)), products, bucket.tables)
        for bucket in shared
    ]
    gram = np.zeros((picks, picks))
    for bucket, block in zip(shared, blocks, strict=True):
        gram[np.ix_(bucket.picks, bucket.picks)] += block.numpy()
    weights = surgery.pick_weights(options.combine, gram, seed=options.seed, step=number)
    for bucket in shared:
        key = "mix", bucket.part.key, len(bucket.picks)
        mix = functools.partial(_mix, replicas, bucket.part)
        bucket.tables, (bucket.squares,) = traces.call(
            key, mix, bucket.take(), tf.constant(weights[bucket.picks])
        )
    return gram


def gram_matrix(replicas: Replicas, tables: Sequence[Table]) -> tf.Tensor:
    """Returns the products of each pair of reduced gradients."""
    with replicas.on(0):
        gram = tf.zeros([len(tables)] * 2, tf.float64)
        for alike in zip(*(table[0] for table in tables), strict=True):
            # One variable at a time, or all would be held in float64 at once.
            with tf.control_dependencies([gram]):
                stacked = tf.stack([tf.cast(tf.reshape(g, [-1]), tf.float64) for g in alike])
            gram += tf.matmul(stacked, stacked, transpose_b=True)
    return gram


def _mix(
    replicas: Replicas, part: Part, tables: Sequence[Table], weights: tf.Tensor
) -> tuple[list[Table], list[list[tf.Tensor]]]:
    def weighted(picks: Table, factors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.add_n(
                [g * tf.cast(factor, g.dtype) for g, factor in zip(alike, factors, strict=True)]
            )
            for alike in zip(*picks, strict=True)
        ]

    with on_host():
        factors = tf.unstack(weights)
    by_replica = [(list(mine), factors) for mine in zip(*tables, strict=True)]
    mixed = Replicated.of(replicas, weighted, specs_of(by_replica[0])).on_all(by_replica)
    return [mixed], reduce.squared_norms(replicas, [part], [mixed])
