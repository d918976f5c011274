"""Builds the user's optimizers over all their entries' variables, and refuses what cannot work."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.compat.optimizers import family
from distdispatch.devices import scopes
from distdispatch.devices.batches import on_host
from distdispatch.devices.replicas import Replicas
from distdispatch.options import Options
from distdispatch.step.tasks import Task, Variable, unique
from distdispatch.text import listing

_logger = logging.getLogger("distdispatch")
MISSED_STEPS = "missed_steps"
# It belongs to the optimizer and outlasts a Trainer, but Keras must not save it with the model.
_missed: weakref.WeakKeyDictionary[keras.Optimizer, keras.Variable] = weakref.WeakKeyDictionary()


def variables_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return unique(variable for member in family(optimizer) for variable in member.variables)


def state_of(member: keras.Optimizer) -> list[keras.Variable]:
    """Returns what a checkpoint keeps of one optimizer: its variables, and their missed steps."""
    return [*member.variables, *([_missed[member]] if member in _missed else [])]


def scaler_of(optimizer: keras.Optimizer) -> keras.Optimizer | None:
    return optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else None


def without_scaler(optimizer: keras.Optimizer) -> keras.Optimizer:
    return optimizer.inner_optimizer if scaler_of(optimizer) else optimizer


def updater_of(optimizer: keras.Optimizer, variable: Variable) -> keras.Optimizer:
    """Returns the optimizer that updates a variable, inside loss scaling and a MultiOptimizer."""
    inner = without_scaler(optimizer)
    is_router = optimizers_compat.is_router(inner)
    return optimizers_compat.routed_to(inner, variable) if is_router else inner


def updaters_in(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers that `updater_of` can give."""
    inner = without_scaler(optimizer)
    is_router = optimizers_compat.is_router(inner)
    return optimizers_compat.inner_optimizers(inner) if is_router else [inner]


def missed_steps(updater: keras.Optimizer) -> keras.Variable:
    """For each of an optimizer's variables, how many of its steps that variable was not in."""
    return _missed[updater]


def missed_steps_so_far(updater: keras.Optimizer) -> np.ndarray:
    """Those that only an own `train_step` applies are not counted, and miss none."""
    if updater not in _missed:
        return np.zeros(len(optimizers_compat.optimized_variables(updater)), np.int64)
    return scopes.read(_missed[updater])


def own_counts(updater: keras.Optimizer, indices: Sequence[int]) -> tf.Tensor:
    """Returns how many steps each of these variables has been in."""
    steps = tf.convert_to_tensor(optimizers_compat.step_counter(updater))
    return steps - tf.gather(tf.convert_to_tensor(_missed[updater]), list(indices))


def takes_repeated_rows(optimizer: keras.Optimizer) -> bool:
    """Whether a sparse gradient may name a row twice. Adam's squares need the rows summed first."""
    nonlinear = ("momentum", "clipnorm", "global_clipnorm", "clipvalue")
    settings = (*nonlinear, "gradient_accumulation_steps")
    return type(optimizer) is keras.optimizers.SGD and not any(
        getattr(optimizer, setting) for setting in settings
    )


def build(tasks: Sequence[Task], replicas: Replicas, options: Options) -> None:
    """Builds each optimizer, or extends it to the variables that it lacks.

    Raises:
        ValueError: Entries share variables or an optimizer in a way that would train them wrongly.
    """
    users: dict[int, tuple[keras.Optimizer, list[Task]]] = {}
    for task in filter(lambda task: task.optimizer is not None, tasks):
        subject = f"The optimizer of entry {task.name!r}"
        scopes.require_in_scope(replicas.strategy, task.optimizer.variables[:1], subject)
        # compile() wraps a shared optimizer in a loss scaler per model, so that one goes first.
        for member in unique([without_scaler(task.optimizer), task.optimizer]):
            users.setdefault(id(member), (member, []))[1].append(task)
    for optimizer, sharing in users.values():
        with _making_state(optimizer, replicas, options.shard_optimizer):
            if not optimizer.built:
                optimizer.build(unique(v for task in sharing for v in task.trainable))
        _count_from_now(optimizer, replicas)
        if not scaler_of(optimizer):
            for task in (task for task in sharing if not task.runs_own_step()):
                _take_on_missing(optimizer, task, replicas, options.shard_optimizer)
            _check_accumulation(optimizer, sharing)
    _check_shared_variables(tasks, options.picks_per_step)


def require_keeping_weights(tasks: Sequence[Task]) -> None:
    """Raises if an optimizer would discard weights that have been loaded."""
    for task in filter(lambda task: task.optimizer is not None, tasks):
        if any(isinstance(one, keras.optimizers.Ftrl) for one in updaters_in(task.optimizer)):
            raise ValueError(
                f"Entry {task.name!r} trains with Ftrl, which computes the weights from its own "
                "state alone, and so would discard those of init_from. Use another optimizer."
            )


@contextlib.contextmanager
def _making_state(
    optimizer: keras.Optimizer, replicas: Replicas, is_sharded: bool
) -> Iterator[None]:
    """State that is to be sharded is made on the host, so that no device ever holds all of it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(graphs.at_top_level(None if is_sharded else replicas.strategy))
        if is_sharded:
            stack.enter_context(on_host())
            stack.enter_context(optimizers_compat.on_one_device(list(family(optimizer))))
        yield


def _count_from_now(optimizer: keras.Optimizer, replicas: Replicas) -> None:
    """A variable that an optimizer takes on has missed all its steps so far."""
    for updater in updaters_in(optimizer):
        count = len(optimizers_compat.optimized_variables(updater))
        if updater in _missed and _missed[updater].shape[0] == count:
            continue
        with graphs.at_top_level(replicas.strategy), replicas.on(0):
            missed = np.zeros(count, np.int64)
            if updater in _missed:
                missed[:] = optimizers_compat.step_counter(updater).numpy()
                missed[: _missed[updater].shape[0]] = _missed[updater].numpy()
            _missed[updater] = keras.Variable(missed, None, "int64", False, name=MISSED_STEPS)


def _take_on_missing(
    optimizer: keras.Optimizer, task: Task, replicas: Replicas, is_sharded: bool
) -> None:
    known = {id(scopes.storage(v)) for v in optimizers_compat.optimized_variables(optimizer)}
    if missing := [v for v in task.trainable if id(scopes.storage(v)) not in known]:
        with _making_state(optimizer, replicas, is_sharded):
            optimizers_compat.take_on(optimizer, missing)
        _count_from_now(optimizer, replicas)
        _logger.info("The optimizer of entry %r takes on %d variable(s).", task.name, len(missing))


def _check_accumulation(optimizer: keras.Optimizer, sharing: Sequence[Task]) -> None:
    for updater in updaters_in(optimizer):
        if getattr(updater, "gradient_accumulation_steps", None):
            moved = [
                frozenset(id(v) for v in task.trainable if updater_of(optimizer, v) is updater)
                for task in sharing
            ]
            if len(set(filter(None, moved))) > 1:
                raise ValueError(
                    f"Entries {listing(task.name for task in sharing)} train different variables "
                    "with one optimizer that has gradient_accumulation_steps, so they would "
                    "discard one another's gradients. Give the Trainer a larger batch and "
                    "micro_batch in its place."
                )


def _check_shared_variables(tasks: Sequence[Task], picks_per_step: int) -> None:
    first_users: dict[int, tuple[Task, keras.Optimizer]] = {}
    for task in tasks:
        if task.runs_own_step() and picks_per_step > 1:
            raise ValueError(
                f"Entry {task.name!r} has its own train_step, whose gradients cannot be combined "
                "with other picks'. Make it a dd.Objective, or use picks_per_step=1."
            )
        for variable in () if task.runs_own_step() else task.trainable:
            updater = updater_of(task.optimizer, variable)
            other, others = first_users.setdefault(id(variable), (task, updater))
            if others is updater or not (picks_per_step > 1 or updater.use_ema or others.use_ema):
                continue
            reason = "With several picks per step it is moved once"
            if picks_per_step == 1:
                reason = "Under use_ema it can have only one average, which follows all its updates"
            raise ValueError(
                f"Entries {listing([other.name, task.name])} both train "
                f"{getattr(variable, 'path', variable.name)!r}, with different optimizers. "
                f"{reason}, so give them the same optimizer."
            )
