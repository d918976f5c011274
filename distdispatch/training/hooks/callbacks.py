"""The user's own callbacks: plain functions, and those with a cadence and a state."""

import abc
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from distdispatch.checks import whole_number
from distdispatch.training.hooks.base import Hook
from distdispatch.training.reporting.report import Report

if TYPE_CHECKING:
    from distdispatch.training.saving.hook_states import HookStates
    from distdispatch.training.trainer import Trainer


class Callback:
    """A callback with a cadence of its own, and a state that the checkpoint keeps.

    It is called at multiples of `every` and never in between, so a stop and a resume change
    nothing. The report's metrics cover the steps since the last multiple.

    Attributes:
        every: The steps between two calls. None means the Trainer's `steps_per_loop`.
        trainer: The Trainer, from the start of `train` on.

    >>> class Counter(dd.Callback):
    ...     every, calls = 500, 0
    ...     def __call__(self, report): self.calls += 1
    ...     def get_state(self): return self.calls
    ...     def set_state(self, state): self.calls = state
    >>> Counter().every, Counter(every=10).every
    (500, 10)
    """

    every: int | None = None
    trainer: "Trainer"

    def __init__(self, every: int | None = None) -> None:
        if every is not None:
            self.every = every

    def __call__(self, report: Report) -> object:
        """Does the callback's work."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, report).")

    def get_state(self) -> object:
        """Returns what the checkpoint should keep, as values that JSON can hold."""
        return None

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` returned, before a resumed run's first step."""


class FunctionHook(Hook):
    def __init__(self, function: Callable[[Report], object]) -> None:
        self._function = function

    def __call__(self, report: Report) -> None:
        self._function(report)


class StatefulHook(Hook):
    """A callback whose state is saved under its class and its place among those of that class.

    Attributes:
        generation: How many other objects had that place in earlier calls of `train`. A program's
            second phase may bring a new callback, which must not get the first one's state.
    """

    name: str
    every: int

    def __init__(self, callback: object, name: str, generation: int, states: "HookStates") -> None:
        self.callback, self.name, self.generation = callback, name, generation
        self._states = states

    @property
    def stopped_at(self) -> int | None:
        """The step at which its patience ran out, if it did."""
        return None

    @abc.abstractmethod
    def begin(self, until_step: int) -> None:
        """Called at the start of `train`."""

    def end(self, has_finished: bool) -> None:
        """Called at the end of `train`, after the checkpoint, and also after an error."""

    def _claim(self) -> dict[str, Any]:
        """Returns this callback's place in the checkpoint, with a "state" if it has one."""
        kept = self._states.values.setdefault(self.name, {"generation": 0})
        if self.generation > kept["generation"]:
            kept.pop("state", None)
            self._states.arrays.pop(self.name, None)
        self.generation = kept["generation"] = max(self.generation, kept["generation"])
        return kept


class CallbackHook(StatefulHook):
    callback: Callback
    _has_begun = False

    def attach(self, trainer: "Trainer", steps_per_loop: int) -> None:
        self.callback.trainer = trainer
        every = steps_per_loop if self.callback.every is None else self.callback.every
        self.every = whole_number(f"{type(self.callback).__name__}.every", every, least=1)

    def begin(self, until_step: int) -> None:
        kept = self._claim()
        if "state" in kept and not self._has_begun:
            self.callback.set_state(as_json(kept["state"], self.callback))
        self._has_begun = True
        self._keep_state()

    def __call__(self, report: Report) -> None:
        self.callback(report)
        self._keep_state()

    def _keep_state(self) -> None:
        self._claim()["state"] = as_json(self.callback.get_state(), self.callback)


def as_json(state: object, callback: object) -> object:
    """Returns a copy of `state` as it will come back from a checkpoint.

    Raises:
        TypeError: JSON cannot hold it.
    """

    def plain(value: object) -> object:
        if not hasattr(value, "__array__"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.__array__().tolist()

    try:
        return json.loads(json.dumps(state, default=plain))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"The state of {type(callback).__name__} is not JSON: {error}. Return numbers, "
            "strings, lists and dicts from get_state."
        ) from None
