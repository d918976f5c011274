"""Tells a learning rate that the program set from one that a callback set.

A program that is started again sets its rates again. If they are the rates that it set before, the
run goes on with the checkpoint's, which a callback may have changed. Any other rate is used.
"""

from typing import NamedTuple

import tensorflow as tf

from distdispatch.training.saving.variables import read, write


class Setting(NamedTuple):
    """A rate that the program set. `before` is None for the rate that the optimizer came with."""

    step: int
    before: float | None
    after: float


class SavedRate(NamedTuple):
    """A checkpoint's rate. `settings` led to it, and is None if that is not known."""

    value: float
    settings: list[Setting] | None


class Rate:
    """One learning-rate variable. Steps here are those that the program has trained to."""

    def __init__(self, variable: tf.Variable, step: int) -> None:
        self.variable = variable
        self.saved: SavedRate | None = None
        self._remembered = self._value()
        self.settings = [Setting(step, None, self._remembered)]

    def note_programs_change(self, step: int) -> None:
        """Notes what the program has done to the rate since `remember`."""
        if self._value() != self._remembered:
            self.settings.append(Setting(step, self._remembered, self._value()))
            self.remember()

    def remember(self) -> None:
        self._remembered = self._value()

    def rewind(self, step: int) -> None:
        """Sets the rate to what it was at `step`, since the program may go on to scale it."""
        if self.saved is not None and self._is_repeated(self.saved):
            seen = [s.before for s in self.saved.settings or () if step and s.step == step]
            self._set(next((rate for rate in seen if rate is not None), self.saved.value))

    def go_on(self, step: int, has_callbacks: bool) -> None:
        """Chooses the rate for the steps after the checkpoint at `step`."""
        saved, last = self.saved, self.settings[-1]
        self.saved = None
        if saved is None:
            return
        was_changed_here = last.step == step and last.before is not None
        if saved.settings is None:
            self._set(saved.value if has_callbacks and last.before is None else last.after)
        elif was_changed_here or self._is_repeated(saved):
            self._set(last.after if was_changed_here else saved.value)
            is_known = not was_changed_here and any(s.after == last.after for s in saved.settings)
            self.settings = [*saved.settings, *([] if is_known else [last])]
        else:
            self._set(last.after)

    def _is_repeated(self, saved: SavedRate) -> bool:
        if saved.settings is None:
            return True
        return self.settings[-1].after in (saved.value, *(s.after for s in saved.settings))

    def _value(self) -> float:
        return float(read(self.variable))

    def _set(self, value: float) -> None:
        write(self.variable, value)
        self._remembered = value
