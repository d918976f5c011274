"""Makes the optimizers inside an overridden `train_step` sum first, and then act as on one device.

Under a strategy Keras would clip before it sums, and could not accumulate at all.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.devices.replicas import Replicas
from distdispatch.engines import meetings
from distdispatch.step import optimizers
from distdispatch.step.tasks import Task, Variable, built_in_scope

_this_thread = threading.local()


@contextlib.contextmanager
def summing_gradients(task: Task, replicas: Replicas) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in task.optimizers if task.runs_own_step() else ():
            apply = functools.partial(_apply, optimizer, optimizer.apply, replicas)
            stack.enter_context(keras_compat.with_methods(optimizer, {"apply": apply}))
        yield


@contextlib.contextmanager
def shard_with(has_rows: tf.Tensor | None) -> Iterator[None]:
    """Tells the optimizers on this thread whether the shard has rows. None means that it must."""
    _this_thread.has_rows = has_rows
    try:
        yield
    finally:
        _this_thread.has_rows = None


def zero_unless(has_rows: tf.Tensor | None, tensor: tf.Tensor) -> tf.Tensor:
    """Means over an empty shard are NaN, which a weight of 0 would not remove."""
    return tensor if has_rows is None else tf.where(has_rows, tensor, tf.zeros([], tensor.dtype))


@tf.autograph.experimental.do_not_convert
def _apply(
    optimizer: keras.Optimizer,
    apply: Callable[..., None],
    replicas: Replicas,
    grads: Sequence[tf.Tensor | None],
    trainable_variables: Sequence[Variable] | None = None,
) -> None:
    meeting = meetings.current()
    if meeting is None or not tf.distribute.has_strategy():
        return apply(grads, trainable_variables)
    if not optimizer.built:
        built_in_scope(replicas.strategy, optimizer.build)(list(trainable_variables or ()))
    summed = [None if gradient is None else _summed(gradient, meeting) for gradient in grads]
    variables = list(trainable_variables or ())
    with optimizers.on_replica(optimizer, variables, replicas, meeting.slot) as targets:
        return apply(summed, targets or None)


def _summed(gradient: tf.Tensor, meeting: meetings.Meetings) -> tf.Tensor:
    guard = functools.partial(zero_unless, _this_thread.has_rows)
    if isinstance(gradient, tf.IndexedSlices):
        values, indices = meeting.join(guard(gradient.values)), meeting.join(gradient.indices)
        return tf.IndexedSlices(values, indices, gradient.dense_shape)
    return meeting.sum(guard(gradient))
