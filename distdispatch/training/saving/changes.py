"""What a program has done to its models since it made the Trainer."""

from collections.abc import Sequence

import keras

from distdispatch.step.tasks import Task
from distdispatch.training.saving.keys import is_learning_rate
from distdispatch.training.saving.rate_settings import Rate
from distdispatch.training.saving.variables import Inventory


class Changes:
    """Lets a checkpoint say how far the program had come, so that a restart can catch up.

    Attributes:
        step: The step that the program has trained to. After a restart it lags behind the run's.
        generations: How often each entry has been given another optimizer.
        rates: The optimizers' rates, by the id of the variable.
    """

    def __init__(self, tasks: Sequence[Task], seeds: keras.random.SeedGenerator) -> None:
        self.step = 0
        self.generations = {task.name: 0 for task in tasks}
        self.rates: dict[int, Rate] = {}
        self._tasks, self._seeds = tasks, seeds
        self._optimizers = {task.name: task.optimizers for task in tasks}
        first = Inventory(tasks, seeds).records
        self._first_keys = {record["key"] for record in first}

    def inventory(self) -> Inventory:
        """Notes new optimizers and variables, and returns the variables as they are now."""
        for task in self._tasks:
            if list(map(id, task.optimizers)) != list(map(id, self._optimizers[task.name])):
                self._optimizers[task.name] = task.optimizers
                self.generations[task.name] += 1
        inventory = Inventory(self._tasks, self._seeds)
        rates = {}
        for variable, record in zip(inventory.variables, inventory.records, strict=True):
            if is_learning_rate(record):
                rate = self.rates.get(id(variable)) or Rate(variable, self.step)
                rates[id(variable)] = rate
                record["settings"] = [list(setting) for setting in rate.settings]
            elif record["role"] != "optimizer" and record["key"] not in self._first_keys:
                record["late"] = True
        self.rates = rates
        return inventory
