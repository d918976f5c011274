"""Builds the user's optimizers, and lets them act on one replica's copies."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import keras as keras_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.compat.optimizers import family
from distdispatch.devices import scopes
from distdispatch.devices.replicas import Replicas
from distdispatch.step.tasks import Task, Variable, unique
from distdispatch.text import listing

_logger = logging.getLogger("distdispatch")


def variables_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return unique(variable for member in family(optimizer) for variable in member.variables)


def scaler_of(optimizer: keras.Optimizer) -> keras.Optimizer | None:
    return optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else None


def without_scaler(optimizer: keras.Optimizer) -> keras.Optimizer:
    return optimizer.inner_optimizer if scaler_of(optimizer) else optimizer


def mover_of(optimizer: keras.Optimizer, variable: Variable) -> keras.Optimizer:
    """Returns the optimizer that moves a variable, inside loss scaling and a MultiOptimizer."""
    inner = without_scaler(optimizer)
    is_router = optimizers_compat.is_router(inner)
    return optimizers_compat.routed_to(inner, variable) if is_router else inner


def build_optimizers(
    tasks: Sequence[Task], strategy: tf.distribute.Strategy, *, may_extend: bool = False
) -> None:
    """Builds each optimizer over the variables of all its entries.

    Args:
        may_extend: Whether an optimizer that is built already takes on variables that it lacks.
    """
    users: dict[int, tuple[keras.Optimizer, list[Task]]] = {}
    for task in filter(lambda task: task.optimizer is not None, tasks):
        subject = f"The optimizer of entry {task.name!r}"
        scopes.require_in_scope(strategy, task.optimizer.variables[:2], subject)
        # compile() wraps a shared optimizer in a loss scaler per model, so that one goes first.
        for member in unique([without_scaler(task.optimizer), task.optimizer]):
            users.setdefault(id(member), (member, []))[1].append(task)
    for optimizer, sharing in users.values():
        trained = [task.trainable for task in sharing]
        variables = unique(variable for some in trained for variable in some)
        if not optimizer.built:
            with graphs.at_top_level(strategy):
                optimizer.build(variables)
        for task, some in zip(sharing, trained, strict=True):
            if not task.runs_own_step() and not scaler_of(optimizer):
                _take_on_missing(optimizer, task, some, strategy, may_extend)
        _check_state_across_entries(optimizer, sharing, trained, refuses=not may_extend)


@contextlib.contextmanager
def on_replica(
    optimizer: keras.Optimizer, variables: Sequence[Variable], replicas: Replicas, slot: int
) -> Iterator[list[Variable]]:
    """Makes an optimizer act on one replica's copies, as on one device.

    Yields `variables` in the form to give it.
    """
    state = [
        *variables_of(optimizer),
        *optimizers_compat.optimized_variables(optimizer),
        *variables,
    ]
    copies = [
        (variable, replicas.component(variable.value, slot))
        for variable in unique(state)
        if isinstance(variable, keras.Variable)
    ]
    with keras_compat.stored_in(copies), optimizers_compat.on_one_device(list(family(optimizer))):
        yield [replicas.component(v, slot) if isinstance(v, tf.Variable) else v for v in variables]


def takes_repeated_rows(optimizer: keras.Optimizer) -> bool:
    """Whether a sparse gradient may name a row twice. Adam's squares need the rows summed first."""
    nonlinear = ("momentum", "clipnorm", "global_clipnorm", "clipvalue")
    settings = (*nonlinear, "gradient_accumulation_steps")
    return type(optimizer) is keras.optimizers.SGD and not any(
        getattr(optimizer, setting) for setting in settings
    )


def _take_on_missing(
    optimizer: keras.Optimizer,
    task: Task,
    variables: Sequence[Variable],
    strategy: tf.distribute.Strategy,
    may_extend: bool,
) -> None:
    known = {id(scopes.storage(v)) for v in optimizers_compat.optimized_variables(optimizer)}
    missing = [variable for variable in variables if id(scopes.storage(variable)) not in known]
    if not missing:
        return
    if not may_extend:
        raise ValueError(
            f"The optimizer of entry {task.name!r} was already built for other variables. "
            "Give the entry a new optimizer, or build it with every variable it will train."
        )
    with graphs.at_top_level(strategy):
        optimizers_compat.take_on(optimizer, missing)
    _logger.info("The optimizer of entry %r takes on %d variable(s).", task.name, len(missing))


def _check_state_across_entries(
    optimizer: keras.Optimizer,
    sharing: Sequence[Task],
    trained: Sequence[Sequence[Variable]],
    refuses: bool,
) -> None:
    if scaler_of(optimizer):
        return
    for mover in optimizers_compat.inner_optimizers(optimizer) or [optimizer]:
        for setting, effect in (
            ("gradient_accumulation_steps", "discard one another's gradients"),
            ("use_ema", "move one another's idle variables"),
        ):
            if not getattr(mover, setting, None):
                continue
            moved = [
                frozenset(id(v) for v in some if _moves(mover, optimizer, v)) for some in trained
            ]
            if len(set(filter(None, moved))) > 1:
                message = (
                    f"Entries {listing(task.name for task in sharing)} train different variables "
                    f"with one optimizer that has {setting}, so they would {effect}. Give each "
                    "entry an optimizer of its own."
                )
                if refuses:
                    raise ValueError(message)
                _logger.warning("%s", message)


def _moves(mover: keras.Optimizer, optimizer: keras.Optimizer, variable: Variable) -> bool:
    return mover is optimizer or mover_of(optimizer, variable) is mover
