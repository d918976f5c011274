"""Turns the replicas' outputs into the output that one device would give."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from distdispatch.devices.batches import TENSORS
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.replicas import Shards

COMBINES = ("concat", "sum", "mean", "none")

Output: TypeAlias = Any  # A nest of what an entry returns, whose structure only the user knows.
Leaf: TypeAlias = "tf.Tensor | tf.RaggedTensor | tf.SparseTensor"


def combine_outputs(
    outputs: list[Output], how: str, shards: Shards, exchange: Exchange, name: str
) -> Output:
    """Combines one nest per replica. With `how="none"` it returns a tuple of them."""
    try:
        for other in outputs[1:]:
            tf.nest.assert_same_structure(outputs[0], other)
    except (TypeError, ValueError):
        raise ValueError(
            f"Entry {name!r} returned different structures on different replicas. Return the "
            "same nest on each."
        ) from None
    outputs = [as_outputs(output, name) for output in outputs]
    if how == "none":
        return tuple(outputs)

    def join(*values: Leaf) -> "Leaf | None":
        if values[0] is None:
            return None
        _check(values, how, name)
        if how != "concat":
            return _add(values, how, shards, exchange)
        if isinstance(values[0], tf.SparseTensor):
            return exchange.joined(tf.sparse.concat(0, list(values)))
        return exchange.joined(tf.concat(list(values), axis=0))

    return tf.nest.map_structure(join, *outputs)


def as_outputs(output: Output, name: str) -> Output:
    """Returns what an entry returned, with tensors as leaves."""
    return tf.nest.map_structure(lambda leaf: _as_tensor(leaf, name), output)


def _as_tensor(value: object, name: str) -> "Leaf | None":
    if value is None or isinstance(value, TENSORS):
        return value
    try:
        return tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"Entry {name!r} returned a {type(value).__name__}, which cannot become a tensor. "
            "Return arrays, tensors or nests of them."
        ) from None


def _check(values: Sequence[Leaf], how: str, name: str) -> None:
    first = values[0]
    if how == "concat" and first.shape.rank == 0:
        raise ValueError(
            f'Entry {name!r} returned a scalar, which combine="concat" cannot join. Use '
            'combine="mean" or return one value per example.'
        )
    if how != "concat" and not first.dtype.is_numeric:
        raise ValueError(
            f'Entry {name!r} returned {first.dtype.name} values, which combine="{how}" cannot '
            'add. Return numbers, or use combine="concat".'
        )
    axes = slice(1 if how == "concat" else 0, None)
    for other in values[1:]:
        if other.dtype != first.dtype or not other.shape[axes].is_compatible_with(
            first.shape[axes]
        ):
            raise ValueError(
                f"Entry {name!r} returned {first.dtype.name} {first.shape} on one replica and "
                f'{other.dtype.name} {other.shape} on another, which combine="{how}" cannot join. '
                'Return matching shapes, or use combine="none".'
            )


def _add(values: Sequence[Leaf], how: str, shards: Shards, exchange: Exchange) -> tf.Tensor:
    replicas = exchange.replicas
    if how == "mean" and values[0].dtype.is_integer:
        values = tuple(tf.cast(value, tf.float32) for value in values)
    # The first replica always counts, so that an empty batch gives what it gives on one device.
    sizes = tf.maximum(shards.sizes, np.eye(1, replicas.count, dtype=np.int32)[0])
    weights = sizes / tf.reduce_sum(sizes)
    terms = []
    for replica, value in zip(replicas.ids, values, strict=True):
        term = value * tf.cast(weights[replica], value.dtype) if how == "mean" else value
        # An empty shard's mean is NaN, which a weight of 0 would not remove.
        terms.append(tf.where(sizes[replica] > 0, term, tf.zeros_like(term)))
    return exchange.total(tf.add_n(terms))
