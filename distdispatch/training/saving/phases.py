"""What a program has done to its models since it made the Trainer."""

import gc
import weakref
from collections.abc import Mapping, Sequence
from typing import TypedDict

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat.optimizers import family
from distdispatch.step.tasks import Task
from distdispatch.training.rates import LearningRates, learning_rates
from distdispatch.training.saving.captured import captured_variables
from distdispatch.training.saving.keys import is_learning_rate
from distdispatch.training.saving.rate_settings import Rate
from distdispatch.training.saving.variables import Inventory, read


class SavedOptimizer(TypedDict):
    """An entry's `generation`, and the keys of the `variables` that it optimizes, if known."""

    generation: int
    variables: list[str] | None


class PhasesState(TypedDict):
    optimizers: dict[str, SavedOptimizer]
    learning_rates: LearningRates


class Phases:
    """Lets a checkpoint say how far the program had come, so that a restart can catch up.

    Attributes:
        step: The step that the program has trained to. After a restart it lags behind the run's.
        generations: How often each entry has been given another optimizer.
        rates: The optimizers' rates, by the id of the variable.
        retired: The labels of the optimizers that the entries have had and given up.
        saved: The state of the checkpoint that was restored.
    """

    saved: PhasesState

    def __init__(
        self,
        entries: Mapping[str, object],
        tasks: Sequence[Task],
        seeds: keras.random.SeedGenerator,
    ) -> None:
        self.step = 0
        self.generations = {task.name: 0 for task in tasks}
        self.rates: dict[int, Rate] = {}
        self._entries, self.tasks, self._seeds = entries, tasks, seeds
        self._optimizers = {task.name: task.optimizers for task in tasks}
        # Every optimizer so far that the program still holds, by where it first appeared.
        self._seen: weakref.WeakValueDictionary[str, keras.Optimizer]
        self._seen = weakref.WeakValueDictionary()
        self._labels: set[str] = set()
        self.retired: set[str] = set()
        first = self._list_variables()
        self._optimized = first.optimized
        self._first_keys = {record["key"] for record in first.records}
        self._initial = {
            id(variable): (variable, float(read(variable)))
            for variable, record in zip(first.variables, first.records, strict=True)
            if record["role"] == "captured" and _is_number(variable)
        }

    def inventory(self) -> Inventory:
        """Notes new optimizers and variables, and returns the variables as they are now."""
        replaced = [
            task
            for task in self.tasks
            if list(map(id, task.optimizers)) != list(map(id, self._optimizers[task.name]))
        ]
        for task in replaced:
            self._optimizers[task.name] = task.optimizers
            self.generations[task.name] += 1
        if replaced:
            gc.collect()  # An optimizer refers to itself, so a dropped one would linger.
        inventory = self._list_variables()
        earlier, self.rates, self._optimized = self.rates, {}, inventory.optimized
        for variable, record in zip(inventory.variables, inventory.records, strict=True):
            if is_learning_rate(record):
                rate = earlier.get(id(variable)) or Rate(variable, self.step)
                self.rates[id(variable)] = rate
                record["settings"] = [list(setting) for setting in rate.settings]
            elif id(variable) in self._initial:
                record["initial"] = self._initial[id(variable)][1]
            elif record["role"] in ("model", "seed") and record["key"] not in self._first_keys:
                record["late"] = True
        return inventory

    def get_state(self) -> PhasesState:
        """Describes the optimizers of the last `inventory`."""
        optimizers = {
            entry: SavedOptimizer(generation=self.generations[entry], variables=keys)
            for entry, keys in self._optimized.items()
        }
        return PhasesState(optimizers=optimizers, learning_rates=self.learning_rates())

    def set_state(self, state: PhasesState) -> None:
        self.saved = state

    def learning_rates(self) -> LearningRates:
        return learning_rates(self.tasks)

    def _list_variables(self) -> Inventory:
        in_use = []
        for task in self.tasks:
            members = (member for one in filter(None, task.optimizers) for member in family(one))
            for number, member in enumerate(members):
                in_use.append(member)
                if member not in self._seen.values():
                    self._seen[f"{task.name}@{self.generations[task.name]}.{number}"] = member
        self._labels.update(self._seen)
        self.retired |= {label for label in self._labels if self._seen.get(label) not in in_use}
        captured = captured_variables(self._entries.values())
        inventory = Inventory(self.tasks, self._seeds, dict(self._seen), captured)
        for task in self.tasks:
            task.outside.excuse(inventory.variables)
        return inventory


def _is_number(variable: tf.Variable) -> bool:
    is_scalar = variable.dtype.is_floating and variable.shape.rank == 0
    return bool(is_scalar and not np.isnan(read(variable)))
