"""Keras's optimizers, run as on one device and on a part of their variables at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from distdispatch.compat import graphs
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


def index_of(optimizer: keras.Optimizer, variable: keras.Variable | tf.Variable) -> int:
    """A variable's place among `optimized_variables`."""
    return int(optimizer._get_variable_index(variable))


def step_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """Counts the calls of `apply`. Under accumulation, `iterations` counts only the updates."""
    return optimizer._iterations


def averages_of(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """The moving average of each of `optimized_variables`, under `use_ema`."""
    return list(optimizer._model_variables_moving_average)


def slots_of(optimizer: keras.Optimizer) -> list[list[keras.Variable]]:
    """The state that an optimizer keeps for each of `optimized_variables`."""
    variables, own = optimized_variables(optimizer), set(map(id, optimizer._variables))
    slots: list[list[keras.Variable]] = [[] for _ in variables]
    for name, values in vars(optimizer).items():
        if isinstance(values, list) and len(values) == len(slots) and name != "_variables":
            for some, value in zip(slots, values, strict=True):
                some.extend([value] if id(value) in own else [])
    return slots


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
        applies_as_keras_does(optimizer)
        and kind._backend_update_step in plain_steps
        and not optimizer.gradient_accumulation_steps
    )


def takes_its_gradient(variable: keras.Variable) -> bool:
    """Whether a variable is overwritten with its gradient, as float8's scales are."""
    return bool(getattr(variable, "overwrite_with_gradient", False))


@contextlib.contextmanager
def on_one_device(optimizers: Sequence[keras.Optimizer]) -> Iterator[None]:
    """Makes optimizers act as on one device, for one trace. Keras fixes the strategy at birth."""
    changes = [("_distribution_strategy", _NoStrategy()), ("_all_reduce_sum_gradients", list)]
    with (
        graphs.as_one_device(),
        replaced((optimizer, *change) for optimizer in optimizers for change in changes),
    ):
        yield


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


def applies_as_keras_does(optimizer: keras.Optimizer) -> bool:
    kind, base = type(optimizer), keras.Optimizer
    return all(getattr(kind, name) is getattr(base, name) for name in _WHOLE_STEP_METHODS)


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

    def colocate_vars_with(self, variable: tf.Variable) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def update(
        self,
        variable: tf.Variable,
        function: Callable[..., object],
        args: Sequence[object] = (),
        group: bool = True,
    ) -> object:
        return function(variable, *args)
