"""The user's own callbacks: plain functions, and those with a cadence and a state."""

import abc
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NotRequired, Protocol, TypeAlias, TypedDict

from distdispatch.checks import whole_number
from distdispatch.training.hooks.base import Hook
from distdispatch.training.reporting.report import Best, Metrics, Report

if TYPE_CHECKING:
    import keras

    from distdispatch.data.sources import Data, Openable
    from distdispatch.devices.batches import Batch

AnyCallback: TypeAlias = "Callable[[Report], object] | keras.callbacks.Callback"


class TrainerView(Protocol):
    """What a callback can ask of the `Trainer` while it trains."""

    @property
    def step(self) -> int: ...

    @property
    def counts(self) -> dict[str, int]: ...

    @property
    def planned_counts(self) -> dict[str, float]: ...

    def evaluate(self, data: "Data") -> Metrics: ...

    def predict(self, data: "Data") -> "dict[str, Batch]": ...

    def predict_batches(self, entry: str, source: "Openable") -> "Iterator[Batch]": ...

    def affinity(
        self, data: "Data | None" = None, *, batches: int = 8
    ) -> dict[str, dict[str, float]]: ...

    def restore_best(self) -> Best: ...

    def request_stop(self) -> None: ...


class SavedCallback(TypedDict):
    """What a checkpoint keeps of the callbacks of one class and number.

    Attributes:
        generation: That of the callback whose `state` this is.
        stops: For each generation that stopped early, the step and its settings then.
    """

    generation: int
    state: NotRequired[Any]
    stops: NotRequired[dict[str, tuple[int, list[object]]]]


class Callback:
    """A callback with a cadence of its own, and a state that the checkpoint keeps.

    It is called at multiples of `every` and never in between, so a stop and a resume change
    nothing. The report's metrics cover the steps since the last multiple.

    Args:
        every: The steps between two calls. None means the class's own `every`, or else the
            Trainer's `steps_per_loop`.

    Attributes:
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
    trainer: TrainerView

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
    """A callback whose state is saved under its class and its number among those of that class.

    Attributes:
        generation: How many other objects had that number in earlier calls of `train`. A program's
            second phase may bring a new callback, which must not get the first one's state.
    """

    name: str
    every: int

    def __init__(self, callback: object, name: str, generation: int, saved: SavedCallback) -> None:
        self.callback, self.name, self.generation = callback, name, generation
        self._saved = saved

    @property
    def stopped_at(self) -> int | None:
        """The step at which its patience ran out, if it did."""
        return None

    @abc.abstractmethod
    def begin(self, until_step: int) -> None:
        """Called at the start of `train`."""

    def end(self, has_finished: bool) -> None:
        """Called at the end of `train`, after the checkpoint, and also after an error."""

    def _own_saved(self) -> SavedCallback:
        """Returns what the checkpoint keeps, without the state of an earlier generation."""
        saved = self._saved
        if self.generation > saved["generation"]:
            saved.pop("state", None)
        self.generation = saved["generation"] = max(self.generation, saved["generation"])
        return saved


class CallbackHook(StatefulHook):
    callback: Callback
    _has_begun = False

    def attach(self, trainer: TrainerView, steps_per_loop: int) -> None:
        self.callback.trainer = trainer
        every = steps_per_loop if self.callback.every is None else self.callback.every
        self.every = whole_number(f"{type(self.callback).__name__}.every", every, least=1)

    def begin(self, until_step: int) -> None:
        saved = self._own_saved()
        if "state" in saved and not self._has_begun:
            self.callback.set_state(as_json(saved["state"], self.callback))
        self._has_begun = True
        self._keep_state()

    def __call__(self, report: Report) -> None:
        self.callback(report)
        self._keep_state()

    def _keep_state(self) -> None:
        self._own_saved()["state"] = as_json(self.callback.get_state(), self.callback)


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
