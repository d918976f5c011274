"""Keras's optimizers, run as on one device and on a part of their variables at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from distdispatch.compat import fused_adam, graphs
from distdispatch.compat.patches import replaced, require

# An optimizer that overrides none of these treats each variable by itself, but for the clipping.
_WHOLE_STEP_METHODS = ("apply", "_backend_apply_gradients", "_clip_gradients")


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that a wrapper, such as loss scaling, hands its work to."""
    single = getattr(optimizer, "inner_optimizer", None)
    return [single] if single is not None else list(getattr(optimizer, "_inner_optimizers", ()))


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that an optimizer was built with."""
    return list(optimizer._trainable_variables)


def is_router(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))


def routed_to(router: keras.Optimizer, variable: keras.Variable) -> keras.Optimizer:
    """Returns the part of a MultiOptimizer that moves a variable."""
    return router.optimizers[router._var_to_optimizer_idx[router._var_key(variable)]]


def works_by_variable(optimizer: keras.Optimizer) -> bool:
    """Whether applying it to some variables and then to others equals applying it to all."""
    kind, base = type(optimizer), keras.Optimizer
    plain_steps = (base._backend_update_step, keras.optimizers.Nadam._backend_update_step)
    return (
        _applies_as_keras_does(optimizer)
        and kind._backend_update_step in plain_steps
        and not (optimizer.gradient_accumulation_steps or optimizer.use_ema)
        and not any(map(takes_its_gradient, optimizer._trainable_variables))
    )


def takes_its_gradient(variable: keras.Variable) -> bool:
    """Whether a variable is overwritten with its gradient, as float8's scales are."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


@contextlib.contextmanager
def on_one_device(optimizers: Sequence[keras.Optimizer]) -> Iterator[None]:
    """Makes optimizers act as on one device, for one trace. Keras fixes the strategy at birth."""
    changes = [("_distribution_strategy", _NoStrategy()), ("_all_reduce_sum_gradients", list)]
    with (
        graphs.outside_strategy(),
        replaced((optimizer, *change) for optimizer in optimizers for change in changes),
    ):
        yield


def without_loss_scale(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    return replaced([(optimizer, "loss_scale_factor", None)])


def with_one_rate(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Evaluates a schedule once for an update.

    Weight decay would do so for each variable, and a branch in it makes the host wait for a GPU.
    """
    schedule = optimizer._learning_rate
    is_schedule = isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule)
    if not (is_schedule and _applies_as_keras_does(optimizer)):
        return contextlib.nullcontext()
    is_pure = type(schedule) is keras.optimizers.schedules.CosineDecay
    with _branches_as_selections() if is_pure else contextlib.nullcontext():
        rate = optimizer.learning_rate
    return replaced([(optimizer, "_get_current_learning_rate", lambda: rate)])


def apply_to_part(
    optimizer: keras.Optimizer,
    gradients: list[tf.Tensor],
    variables: list[keras.Variable],
    *,
    on_gpus: bool,
) -> None:
    """Applies clipped gradients, and leaves what all variables share to `finish_step`."""
    counted: list[int] = []
    product = getattr(optimizer, "_u_product", None)  # Nadam's.
    before = None if product is None else tf.identity(product.value)
    changes = [
        (optimizer, "global_clipnorm", None),
        (optimizer._iterations, "assign_add", counted.append),
        (optimizer._iterations, "assign", lambda _: counted.append(0)),
        *_read_once(optimizer),
    ]
    with replaced(changes):
        update_step = fused_adam.update_step_of(optimizer, on_gpus)  # From the one reading.
        with replaced([(optimizer, "update_step", update_step)]):
            optimizer.apply(gradients, variables)
    require(counted == [1], "counts an optimizer's steps with assign_add")
    if product is not None:
        product.assign(before)


def finish_step(optimizer: keras.Optimizer) -> None:
    """Advances what an optimizer's variables share, once after `apply_to_part`."""
    if hasattr(optimizer, "_u_product"):
        optimizer._backend_update_step([], [], None)
    optimizer._iterations.assign_add(1)


def adjust_loss_scale(scaler: keras.Optimizer, norm: tf.Tensor) -> None:
    """Lets a LossScaleOptimizer raise or lower its scale, as `norm` is finite or not."""
    calls = []
    with replaced([(scaler.inner_optimizer, "apply", lambda *_, **__: calls.append(1))]):
        scaler.apply([norm], optimized_variables(scaler)[:1])
    require(calls, "applies scaled gradients through the inner optimizer's apply")


def take_on(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    """Builds a built optimizer again with further variables, and keeps the state that it has."""
    every = [*optimized_variables(optimizer), *variables]
    members = list(family(optimizer))
    before = [list(member._variables) for member in members]
    for member in members:
        kept = [v for v in member._variables if v is member._iterations or _is_rate(member, v)]
        member._variables[:] = kept
        member._tracker.unlock()
        member.built = False
    optimizer.build(every)
    for member, old_variables in zip(members, before, strict=True):
        waiting: dict[tuple[str, tuple[int, ...]], list[keras.Variable]] = {}
        for old in old_variables:
            waiting.setdefault(_kind_of(old), []).append(old)
        for new in member._variables:
            if alike := waiting.get(_kind_of(new)):
                new._value = alike.pop(0).value  # Traces that hold the old one stay right.
        require(not any(waiting.values()), "builds an optimizer's variables again by name")


def family(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    """Yields the optimizers that `optimizer` wraps, and then itself."""
    for inner in inner_optimizers(optimizer):
        yield from family(inner)
    yield optimizer


def _applies_as_keras_does(optimizer: keras.Optimizer) -> bool:
    kind, base = type(optimizer), keras.Optimizer
    return all(getattr(kind, name) is getattr(base, name) for name in _WHOLE_STEP_METHODS)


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


def _read_once(optimizer: keras.Optimizer) -> list[tuple[object, str, object]]:
    """Changes that give all variables one reading of the step and the rate.

    Grappler never merges two reads, nor what is computed from them, such as Adam's corrections.
    """
    if not type(optimizer).update_step.__module__.startswith("keras."):
        return []  # It may need them as variables.
    step, rate = map(tf.convert_to_tensor, (optimizer._iterations, optimizer.learning_rate))
    return [
        (optimizer._iterations, "_value", step),
        (optimizer, "_get_current_learning_rate", lambda: rate),
    ]


def _is_rate(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return variable is optimizer._learning_rate


def _kind_of(variable: keras.Variable) -> tuple[str, tuple[int, ...]]:
    # Keras numbers the variables that it is given no name for.
    return variable.name.rstrip("_0123456789"), tuple(variable.shape)


class _NoStrategy:
    """The default strategy would tie each op to its variable's device, and so to one replica."""

    @property
    def extended(self) -> "_NoStrategy":
        return self

    def update(
        self,
        variable: tf.Variable,
        function: Callable[..., object],
        args: Sequence[object] = (),
        group: bool = True,
    ) -> object:
        return function(variable, *args)
