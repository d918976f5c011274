"""Keras's Adam and AdamW with fewer ops: one bias correction for a part, and a fused kernel."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat.patches import replaced, require

UpdateStep: TypeAlias = Callable[[tf.Tensor, tf.Variable, tf.Tensor], None]
# On a CPU the kernel hands each variable to other threads, which costs more than a small one takes.
_FEWEST_VALUES_ON_CPUS = 500_000
_NO_BIAS_LEFT = 2**60  # After so many steps, Keras's own correction is exactly 1.


def is_plain(optimizer: keras.Optimizer) -> bool:
    """Whether it has Adam's own `update_step`, and works in float32."""
    return (
        getattr(optimizer.update_step, "__func__", None) is keras.optimizers.Adam.update_step
        and not optimizer.gradient_accumulation_steps
        and all(
            variable.dtype in ("float32", tf.float32) for variable in optimizer._trainable_variables
        )
    )


def corrected_rates(adam: keras.Optimizer, counts: tf.Tensor) -> list[tf.Tensor]:
    """Returns the learning rate with its bias correction, for each count of earlier updates."""
    values = (counts + 1, adam.learning_rate, adam.beta_1, adam.beta_2)
    steps, rate, beta_1, beta_2 = (keras.ops.cast(one, "float32") for one in values)
    return list(tf.unstack(rate * tf.sqrt(1 - beta_2**steps) / (1 - beta_1**steps)))


def uncorrected_step(adam: keras.Optimizer, on_gpus: bool) -> UpdateStep:
    """Returns an `update_step` for one of `corrected_rates`.

    The kernel rounds the betas to float32, which can change the fifth digit of an update.
    """
    _check_formula()
    values = sum(math.prod(variable.shape) for variable in adam._trainable_variables)
    rounds_well = isinstance(adam.beta_2, float) and adam.beta_2 <= 0.999
    is_fused = rounds_well and not adam.amsgrad and (on_gpus or values >= _FEWEST_VALUES_ON_CPUS)
    return functools.partial(_by_kernel if is_fused else _by_keras, adam, adam.update_step)


def _by_keras(
    adam: keras.Optimizer,
    own: UpdateStep,
    gradient: tf.Tensor,
    variable: tf.Variable,
    rate: tf.Tensor,
) -> None:
    with replaced([(adam._iterations, "_value", tf.constant(_NO_BIAS_LEFT, tf.int64))]):
        own(gradient, variable, rate)


def _by_kernel(
    adam: keras.Optimizer,
    own: UpdateStep,
    gradient: tf.Tensor,
    variable: tf.Variable,
    rate: tf.Tensor,
) -> None:
    index = adam._get_variable_index(variable)
    values = (adam.beta_1, adam.beta_2, adam.epsilon, 0.0)
    beta_1, beta_2, epsilon, zero = (keras.ops.cast(one, "float32") for one in values)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=adam._momentums[index].value.handle,
        v=adam._velocities[index].value.handle,
        grad=tf.cast(gradient, tf.float32),
        lr=rate,
        beta1=beta_1,
        beta2=beta_2,
        epsilon=epsilon,
        beta1_power=zero,
        beta2_power=zero,
    )


@functools.cache
def _check_formula() -> None:
    results = []
    with graphs.at_top_level(), graphs.as_one_device(), tf.device("CPU:0"):
        for way in (None, _by_keras, _by_kernel):
            adam, variable = keras.optimizers.Adam(0.5, 0.7, 0.8, 0.1), tf.Variable([1.0])
            adam.build([variable])
            for count, gradient in enumerate(tf.constant([[2.0], [-0.3]])):
                if way is None:
                    adam.apply([gradient], [variable])
                else:
                    (rate,) = corrected_rates(adam, tf.constant([count], tf.int64))
                    way(adam, adam.update_step, gradient, variable, rate)
            results.append(variable.numpy())
    require(np.allclose(results[1:], results[0]), "uses the formula of TensorFlow's Adam kernel")
