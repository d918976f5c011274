"""Builds the user's optimizers, and applies summed gradients with them on each device."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.devices import scopes
from distdispatch.devices.replicas import Replicas
from distdispatch.text import listing
from distdispatch.training.step.tasks import Task, unique


def family(optimizer: Any) -> Iterator[Any]:
    """Yields the optimizers that `optimizer` wraps, and then itself."""
    for inner in keras_compat.inner_optimizers(optimizer):
        yield from family(inner)
    yield optimizer


def variables_of(optimizer: Any) -> list[Any]:
    return unique(variable for member in family(optimizer) for variable in member.variables)


def build_optimizers(tasks: Sequence[Task], strategy: tf.distribute.Strategy) -> None:
    """Builds each optimizer over the variables of all its entries: it takes no others later."""
    users: dict[int, tuple[Any, list[Task]]] = {}
    for task in filter(lambda task: task.optimizer is not None, tasks):
        subject = f"The optimizer of entry {task.name!r}"
        scopes.require_in_scope(strategy, task.optimizer.variables[:2], subject)
        # compile() wraps a shared optimizer in a loss scaler per model, so that one goes first.
        for member in (getattr(task.optimizer, "inner_optimizer", None), task.optimizer):
            if member is not None:
                users.setdefault(id(member), (member, []))[1].append(task)
    for optimizer, sharing in users.values():
        trained = [task.trainable for task in sharing]
        variables = unique(variable for some in trained for variable in some)
        if any(len(some) != len(variables) for some in trained):
            _refuse_state_across_entries(optimizer, sharing)
        if not optimizer.built:
            with strategy.scope():
                optimizer.build(variables)
        known = {id(scopes.storage(v)) for v in keras_compat.optimized_variables(optimizer)}
        for task, some in zip(sharing, trained, strict=True):
            if not task.runs_own_step() and any(id(scopes.storage(v)) not in known for v in some):
                raise ValueError(
                    f"The optimizer of entry {task.name!r} was already built for other variables. "
                    "Give the entry a new optimizer, or build it with every variable it will train."
                )


def _refuse_state_across_entries(optimizer: Any, sharing: Sequence[Task]) -> None:
    for setting, effect in (
        ("gradient_accumulation_steps", "discard one another's gradients"),
        ("use_ema", "move one another's idle variables"),
    ):
        if getattr(optimizer, setting, None):
            raise ValueError(
                f"Entries {listing(task.name for task in sharing)} train different variables with "
                f"one optimizer that has {setting}, so they would {effect}. Give each entry an "
                "optimizer of its own."
            )


def apply_on_device(
    optimizer: Any,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    replicas: Replicas,
    slot: int,
) -> None:
    """Traces an ordinary one-device update of one replica's copies.

    Under a strategy, Keras would clip before it sums, and cannot accumulate at all.
    """
    members = list(family(optimizer))
    state = [*variables_of(optimizer), *keras_compat.optimized_variables(optimizer), *variables]
    copies = [
        (variable, replicas.component(variable.value, slot))
        for variable in unique(state)
        if isinstance(variable, keras.Variable)
    ]
    targets = [replicas.component(v, slot) if isinstance(v, tf.Variable) else v for v in variables]
    if not _takes_repeated_rows(optimizer):
        # Making a sparse gradient dense sums its repeated rows, which Adam's squares need.
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
    with keras_compat.stored_in(copies), keras_compat.outside_strategy(members):
        optimizer.apply(list(gradients), targets)


def _takes_repeated_rows(optimizer: Any) -> bool:
    nonlinear = ("momentum", "clipnorm", "global_clipnorm", "clipvalue", "loss_scale_factor")
    settings = (*nonlinear, "gradient_accumulation_steps")
    return type(optimizer) is keras.optimizers.SGD and not any(
        getattr(optimizer, setting) for setting in settings
    )
