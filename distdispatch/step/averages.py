"""Puts the optimizers' moving averages into the models, and takes them out again to train on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np

from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices import scopes
from distdispatch.step import optimizers
from distdispatch.step.tasks import Task, Variable, unique


class _Swapped(NamedTuple):
    variable: Variable
    average: keras.Variable
    raw: np.ndarray  # On the host, so that the devices need no room for it.


class Averages:
    """Under `use_ema`, the models hold the averages whenever they are not being trained."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self._swapped: list[_Swapped] | None = None

    def put_in(self) -> None:
        if self._swapped is None:
            self._swapped = [_Swapped(v, average, scopes.read(v)) for v, average in self._pairs()]
            for variable, average, _ in self._swapped:
                scopes.write(variable, scopes.read(average))

    def take_out(self) -> None:
        """Brings the raw weights back. One assigned meanwhile stays, as its own average."""
        for variable, average, raw in self._swapped or ():
            value = scopes.read(variable)
            if value.tobytes() == scopes.read(average).tobytes():
                scopes.write(variable, raw)
            else:
                scopes.write(average, value)
        self._swapped = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        was_in = self._swapped is not None
        self.put_in()
        try:
            yield
        finally:
            if not was_in:
                self.take_out()

    def _pairs(self) -> Iterator[tuple[Variable, keras.Variable]]:
        """Yields the variables that have been updated. The others' averages are still zero."""
        given = (optimizer for task in self._tasks for optimizer in filter(None, task.optimizers))
        for updater in unique(one for o in given for one in optimizers.updaters_in(o)):
            if updater.use_ema and updater.built:
                variables = optimizers_compat.optimized_variables(updater)
                steps = scopes.read(optimizers_compat.step_counter(updater))
                counts = steps - optimizers.missed_steps_so_far(updater)
                averages = optimizers_compat.averages_of(updater)
                for variable, average, count in zip(variables, averages, counts, strict=True):
                    if average is not None and count > 0:
                        yield variable, average
