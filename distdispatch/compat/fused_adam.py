"""Keras's Adam and AdamW, with one kernel for each variable in place of about twenty ops."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat.patches import require

UpdateStep: TypeAlias = Callable[[tf.Tensor, tf.Variable, tf.Tensor], None]
# On a CPU the kernel hands each variable to other threads, which costs more than a small one takes.
_FEWEST_VALUES_ON_CPUS = 500_000


def update_step_of(optimizer: keras.Optimizer, on_gpus: bool) -> UpdateStep:
    """Returns what to use as its `update_step` for one step, which is its own unless it is Adam's.

    The kernel rounds the betas to float32, which can change the fifth digit of an update.
    """
    own = optimizer.update_step
    is_adam = getattr(own, "__func__", None) is keras.optimizers.Adam.update_step
    if not is_adam or optimizer.amsgrad or not _rounds_well(optimizer.beta_2):
        return own
    values = sum(math.prod(variable.shape) for variable in optimizer._trainable_variables)
    if values < _FEWEST_VALUES_ON_CPUS and not on_gpus:
        return own
    _check_formula()
    return _fused(optimizer)


def _rounds_well(beta: object) -> bool:
    return isinstance(beta, float) and beta <= 0.999


def _fused(adam: keras.Optimizer) -> UpdateStep:
    own = adam.update_step
    values = (adam.iterations + 1, adam.learning_rate, adam.beta_1, adam.beta_2, adam.epsilon)
    step, rate, beta_1, beta_2, epsilon = (keras.ops.cast(one, "float32") for one in values)
    settings = {"lr": rate, "beta1": beta_1, "beta2": beta_2, "epsilon": epsilon}
    settings |= {"beta1_power": beta_1**step, "beta2_power": beta_2**step}

    def update_step(gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        if variable.dtype != tf.float32 or not isinstance(gradient, tf.Tensor):
            own(gradient, variable, rate)
            return
        index = adam._get_variable_index(variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=adam._momentums[index].value.handle,
            v=adam._velocities[index].value.handle,
            grad=tf.cast(gradient, tf.float32),
            **settings,
        )

    return update_step


@functools.cache
def _check_formula() -> None:
    results = []
    with graphs.at_top_level(), graphs.outside_strategy(), tf.device("CPU:0"):
        for is_fused in (False, True):
            adam, variable = keras.optimizers.Adam(0.5, 0.7, 0.8, 0.1), tf.Variable([1.0])
            adam.build([variable])
            for gradient in (2.0, -0.3):
                step = _fused(adam) if is_fused else adam.update_step
                step(tf.constant([gradient]), variable, adam.learning_rate)
                adam.iterations.assign_add(1)
            results.append(variable.numpy())
    require(np.allclose(*results), "uses the formula of TensorFlow's Adam kernel")
