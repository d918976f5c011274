"""Keras's Adam and AdamW through TensorFlow's fused kernel."""

import functools
import math

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat.patches import require

# On a CPU the kernel hands each variable to other threads, which costs more than a small one takes.
_FEWEST_VALUES_ON_CPUS = 500_000


def should_fuse(optimizer: keras.Optimizer, on_gpus: bool) -> bool:
    """Whether it has Adam's own `update_step`, in float32, and the kernel would be faster.

    The kernel rounds the betas to float32, which can change the fifth digit of an update.
    """
    if getattr(optimizer.update_step, "__func__", None) is not keras.optimizers.Adam.update_step:
        return False
    variables = optimizer._trainable_variables
    return (
        not (optimizer.gradient_accumulation_steps or optimizer.amsgrad)
        and isinstance(optimizer.beta_2, float)
        and optimizer.beta_2 <= 0.999
        and all(variable.dtype in ("float32", tf.float32) for variable in variables)
        and (on_gpus or sum(math.prod(v.shape) for v in variables) >= _FEWEST_VALUES_ON_CPUS)
    )


def corrected_rates(adam: keras.Optimizer, counts: tf.Tensor) -> list[tf.Tensor]:
    """Returns the learning rate with its bias correction, for each count of earlier updates."""
    values = (counts + 1, adam.learning_rate, adam.beta_1, adam.beta_2)
    steps, rate, beta_1, beta_2 = (keras.ops.cast(one, "float32") for one in values)
    return list(tf.unstack(rate * tf.sqrt(1 - beta_2**steps) / (1 - beta_1**steps)))


def fused_step(
    adam: keras.Optimizer, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor
) -> None:
    """An `update_step` for one of `corrected_rates`."""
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
def check_formula() -> None:
    results = []
    with graphs.at_top_level(), graphs.as_one_device(), tf.device("CPU:0"):
        for is_fused in (False, True):
            adam, variable = keras.optimizers.Adam(0.5, 0.7, 0.8, 0.1), tf.Variable([1.0])
            adam.build([variable])
            for count, gradient in enumerate(tf.constant([[2.0], [-0.3]])):
                if is_fused:
                    (rate,) = corrected_rates(adam, tf.constant([count], tf.int64))
                    fused_step(adam, gradient, variable, rate)
                else:
                    adam.apply([gradient], [variable])
            results.append(variable.numpy())
    require(np.allclose(*results), "uses the formula of TensorFlow's Adam kernel")
