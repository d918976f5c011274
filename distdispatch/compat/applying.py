"""A Keras optimizer's `apply`, for some of its variables and with each one's own count of updates.

Keras has one count for all variables, so one that starts late gets no bias correction.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import adam
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.compat.patches import replaced, require

# Nadam's factors are beta_1 * (1 - 0.5 * 0.96**step), of which the second is 1 after so many.
_NADAM_LOGS = np.cumsum([0.0, *np.log1p(-0.5 * 0.96 ** np.arange(1, 600))])
_SCHEDULE_FREE = getattr(keras.optimizers, "ScheduleFreeAdamW", ())


def apply(
    optimizer: keras.Optimizer,
    gradients: list[tf.Tensor],
    variables: list[keras.Variable],
    counts: tf.Tensor,
    *,
    on_gpus: bool,
) -> None:
    """Applies unscaled gradients. `counts` are the steps that each variable has been in so far.

    An optimizer that works by variable neither clips by the global norm here, nor counts the step.
    """
    places = {optimizers_compat.index_of(optimizer, v): place for place, v in enumerate(variables)}
    is_fused, own_step = adam.should_fuse(optimizer, on_gpus), optimizer.update_step
    if is_fused:
        adam.check_formula()
    rates = functools.cache(lambda: adam.corrected_rates(optimizer, counts))

    def update_step(gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        place = places[optimizers_compat.index_of(optimizer, variable)]
        if is_fused:
            adam.fused_step(optimizer, gradient, variable, rates()[place])
            return
        with _at_count(optimizer, tf.gather(counts, place), rate):
            own_step(gradient, variable, rate)

    if isinstance(optimizer, _SCHEDULE_FREE):
        _start_from_weights(optimizer, variables, counts)
    average = functools.partial(
        _move_averages, optimizer, variables, counts, optimizer.ema_overwrite_frequency
    )
    changes = {
        "update_step": update_step,
        "loss_scale_factor": None,
        "_update_model_variables_moving_average": average,
        "ema_overwrite_frequency": None,
    }
    with (
        replaced((optimizer, name, value) for name, value in changes.items()),
        _with_one_rate(optimizer),
        _as_a_part(optimizer),
    ):
        optimizer.apply(gradients, variables)


def count_step(optimizer: keras.Optimizer, steps: tf.Tensor) -> None:
    """Advances what an optimizer's variables share by 0 or 1 steps, once after all its parts."""
    if isinstance(optimizer, keras.optimizers.Nadam):  # For those who go on with Keras.
        optimizer._u_product.assign(_nadam_product(optimizer, optimizer._iterations + steps))
    optimizer._iterations.value.assign_add(steps, read_value=False)


@contextlib.contextmanager
def _as_a_part(optimizer: keras.Optimizer) -> Iterator[None]:
    if not optimizers_compat.works_by_variable(optimizer):
        yield
        return
    counted: list[int] = []
    plain_step = functools.partial(keras.Optimizer._backend_update_step, optimizer)
    changes = [
        (optimizer, "global_clipnorm", None),
        (optimizer, "_backend_update_step", plain_step),
        (optimizer._iterations, "assign_add", counted.append),
        (optimizer._iterations, "assign", lambda _: counted.append(0)),
    ]
    with replaced(changes):
        yield
    require(counted == [1], "counts an optimizer's steps with assign_add")


@contextlib.contextmanager
def _at_count(optimizer: keras.Optimizer, count: tf.Tensor, rate: tf.Tensor) -> Iterator[None]:
    """Makes `iterations` give a variable's own count. The schedule keeps the run's."""
    changes = [
        (optimizer._iterations, "_value", count),
        (optimizer, "_get_current_learning_rate", lambda: rate),
    ]
    with replaced(changes), contextlib.ExitStack() as stack:
        if isinstance(optimizer, keras.optimizers.Nadam):
            product = _nadam_product(optimizer, optimizer.iterations + 1)
            stack.enter_context(replaced([(optimizer._u_product, "_value", product)]))
        yield


def _nadam_product(nadam: keras.Optimizer, steps: tf.Tensor) -> tf.Tensor:
    logs = tf.gather(_NADAM_LOGS, tf.minimum(steps, len(_NADAM_LOGS) - 1))
    power = tf.convert_to_tensor(nadam.beta_1, dtype_hint=tf.float64)
    power = tf.cast(power, tf.float64) ** tf.cast(steps, tf.float64)
    return tf.cast(power * tf.exp(logs), nadam._u_product.dtype)


def _start_from_weights(
    optimizer: keras.Optimizer, variables: Sequence[keras.Variable], counts: tf.Tensor
) -> None:
    """Its state starts as a copy of the weights, which may have been loaded since it was built."""
    for place, variable in enumerate(variables):
        count = tf.gather(counts, place)  # A GPU would unstack whole numbers on the host.
        copy = optimizer._momentums[optimizers_compat.index_of(optimizer, variable)]
        if copy is not None:
            copy.assign(tf.where(count == 0, variable, copy))


def _move_averages(
    optimizer: keras.Optimizer,
    variables: Sequence[keras.Variable],
    counts: tf.Tensor,
    overwrite_every: int | None,
    _: object,
) -> None:
    """Keras's formulas, for the variables that have moved. Keras would move every average."""
    averages = optimizers_compat.averages_of(optimizer)
    for place, variable in enumerate(variables):
        count = tf.gather(counts, place)
        if (average := averages[optimizers_compat.index_of(optimizer, variable)]) is not None:
            updates = count // (optimizer.gradient_accumulation_steps or 1)
            momentum = tf.cast(updates != 0, average.dtype) * optimizer.ema_momentum
            average.assign(momentum * average + (1 - momentum) * variable)
            if overwrite_every:
                variable.assign(tf.where((updates + 1) % overwrite_every == 0, average, variable))


def _with_one_rate(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Evaluates the learning rate once for an update.

    Weight decay would do so for each variable, and a branch in it makes the host wait for a GPU.
    """
    if not optimizers_compat.applies_as_keras_does(optimizer):
        return contextlib.nullcontext()
    is_pure = type(optimizer._learning_rate) is keras.optimizers.schedules.CosineDecay
    with _branches_as_selections() if is_pure else contextlib.nullcontext():
        rate = tf.convert_to_tensor(optimizer.learning_rate)
    return replaced([(optimizer, "_get_current_learning_rate", lambda: rate)])


def _branches_as_selections() -> contextlib.AbstractContextManager[None]:
    """Makes Keras's `cond` compute both sides and select one, in the graph being traced alone."""
    module, graph = tf.__internal__.smart_cond, tf.compat.v1.get_default_graph()
    branch = module.smart_cond

    def select(
        pred: tf.Tensor, true_fn: Callable[[], object], false_fn: Callable[[], object], **name: str
    ) -> object:
        if tf.compat.v1.get_default_graph() is not graph:
            return branch(pred, true_fn, false_fn, **name)
        return tf.where(pred, true_fn(), false_fn())

    return replaced([(module, "smart_cond", select)])
