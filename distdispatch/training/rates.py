"""The learning rates of a run's optimizers."""

from collections.abc import Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from distdispatch.compat.optimizers import family, inner_optimizers
from distdispatch.devices import batches, scopes
from distdispatch.step.tasks import Task, unique

LearningRates: TypeAlias = dict[str, float | dict[str, float]]


def with_rates(tasks: Sequence[Task]) -> list[keras.Optimizer]:
    """Returns the optimizers of `tasks` that have a learning rate of their own."""
    members = (member for task in tasks for one in task.optimizers for member in family(one))
    return unique(member for member in members if not inner_optimizers(member))


def learning_rates(tasks: Sequence[Task]) -> LearningRates:
    """Returns `{entry: rate}`, or `{entry: {optimizer's name: rate}}` where it has several."""
    with batches.on_host():
        values = {id(one): _as_float(one.learning_rate) for one in with_rates(tasks)}
    rates: LearningRates = {}
    for task in tasks:
        parts: dict[str, float] = {}
        for index, optimizer in enumerate(with_rates([task])):
            name = f"{optimizer.name} ({index + 1})" if optimizer.name in parts else optimizer.name
            parts[name] = values[id(optimizer)]
        if parts:
            rates[task.name] = parts if len(parts) > 1 else next(iter(parts.values()))
    return rates


def _as_float(rate: "keras.Variable | tf.Tensor | float") -> float:
    value = scopes.copies(rate)[0] if isinstance(rate, keras.Variable) else rate
    return float(tf.convert_to_tensor(value).numpy().item())
