"""Weighs the terms of a shard's loss, so that the shards add up to the global batch's loss.

The step multiplies a shard's whole loss by its fraction of the rows, which is right for means over
rows, for regularisers, and for whatever is computed from the whole batch. The hook here corrects
the Keras losses for which it is not.
"""

import tensorflow as tf

from distdispatch.compat.losses import Hook
from distdispatch.engines.meetings import Meetings

_MEANS = ("mean", "sum_over_batch_size", "mean_with_sample_weight")


def weighing(meetings: Meetings, fraction: tf.Tensor) -> Hook:
    """Returns the hook for the replica that has `fraction` of the rows."""

    def hook(
        loss: tf.Tensor,
        values: tf.Tensor,
        weight: tf.Tensor | None,
        mask: tf.Tensor | None,
        reduction: str | None,
    ) -> tf.Tensor:
        was_scalar = tf.convert_to_tensor(values).shape.rank == 0 and weight is mask is None
        if was_scalar or meetings.replicas.count == 1:
            return loss
        divisor = _divisor(weight, mask, reduction) if reduction in _MEANS else None
        if reduction != "sum" and divisor is None:
            return loss
        if not meetings.differs_by_replica([values, weight, mask]):
            return loss
        share = 1.0 if divisor is None else tf.math.divide_no_nan(divisor, meetings.sum(divisor))
        return loss * tf.cast(
            tf.math.divide_no_nan(tf.cast(share, fraction.dtype), fraction), loss.dtype
        )

    return hook


def _divisor(weight: tf.Tensor | None, mask: tf.Tensor | None, reduction: str) -> tf.Tensor | None:
    """Returns what Keras divides a mean by, unless that is in proportion to the rows."""
    if reduction != "mean_with_sample_weight":
        weight = None
    if weight is None and mask is not None and _is_reshaped(mask):
        # `ignore_class` shapes its mask like the output. Without that, replicas can meet before
        # the forward pass, and XLA need not hand on its activations.
        mask = mask.op.inputs[0]
    factors = [tf.cast(factor, tf.float32) for factor in (mask, weight) if factor is not None]
    if not factors:
        return None
    product, *rest = sorted(factors, key=lambda factor: -factor.shape.rank)
    for factor in rest:
        product *= factor[..., None] if 0 < factor.shape.rank < product.shape.rank else factor
    return tf.stop_gradient(tf.reduce_sum(product))


def _is_reshaped(tensor: tf.Tensor) -> bool:
    return bool(tf.is_symbolic_tensor(tensor) and tensor.op.type == "Reshape")
