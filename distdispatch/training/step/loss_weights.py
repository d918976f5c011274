"""Weighs the terms of a shard's loss, so that the shards add up to the global batch's loss.

The step multiplies a shard's whole loss by its fraction of the rows, which is right for means over
rows and for regularisers. These hooks correct the Keras losses for which it is not.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_MEANS = ("mean", "sum_over_batch_size", "mean_with_sample_weight")


def divisor(weight: Any, mask: Any, reduction: str) -> tf.Tensor | None:
    """Returns what Keras divides a loss by, unless that is in proportion to the rows."""
    given = [mask, weight if reduction == "mean_with_sample_weight" else None]
    if given[1] is None and tf.is_symbolic_tensor(mask) and mask.op.type == "Reshape":
        # `ignore_class` shapes its mask like the output, which only a second pass could give.
        given[0] = mask.op.inputs[0]
    factors = [tf.cast(factor, tf.float32) for factor in given if factor is not None]
    if reduction not in _MEANS or not factors:
        return None
    product, *rest = sorted(factors, key=lambda factor: -factor.shape.rank)
    for factor in rest:
        product *= factor[..., None] if 0 < factor.shape.rank < product.shape.rank else factor
    return tf.stop_gradient(tf.reduce_sum(product))


def collecting(divisors: list[tf.Tensor]) -> Callable[..., Any]:
    """Returns a hook that only notes the divisors, in order."""

    def hook(loss: Any, values: Any, weight: Any, mask: Any, reduction: str) -> Any:
        if (found := divisor(weight, mask, reduction)) is not None:
            divisors.append(found)
        return loss

    return hook


def weighing(
    replicas: int, fraction: Any, summed: Callable[[tf.Tensor], tf.Tensor]
) -> Callable[..., Any]:
    """Returns the correcting hook. `summed` gives a divisor's sum over the replicas."""

    def hook(loss: Any, values: Any, weight: Any, mask: Any, reduction: str) -> Any:
        was_scalar = tf.convert_to_tensor(values).shape.rank == 0 and weight is mask is None
        if was_scalar or reduction not in (*_MEANS, "sum"):
            return loss
        rows = tf.cast(fraction, loss.dtype)
        if reduction == "sum":
            return tf.math.divide_no_nan(loss, rows)
        loss *= replicas  # Keras has divided by this, as if the shards were equal.
        if (mine := divisor(weight, mask, reduction)) is None:
            return loss
        share = tf.cast(tf.math.divide_no_nan(mine, summed(mine)), loss.dtype)
        return loss * tf.math.divide_no_nan(share, rows)

    return hook
