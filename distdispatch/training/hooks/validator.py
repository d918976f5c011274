"""Validates on a cadence, keeps the best weights, and counts the patience."""

import collections
import logging
import math
from collections.abc import Callable, Mapping
from typing import Protocol, TypedDict, TypeVar

from distdispatch.data.checksums import row_checksums
from distdispatch.data.stream import Cancelled, IsCancelled, ShardedStream, Stream
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.training.hooks import monitors
from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.validation import Validation
from distdispatch.training.reporting.report import Best, Metrics, Report
from distdispatch.training.saving.best import BestWeights
from distdispatch.training.stepper import Stepper

_logger = logging.getLogger("distdispatch")

T = TypeVar("T")


class RunPass(Protocol):
    def __call__(self, work: Callable[[Mapping[str, Stream], IsCancelled], T]) -> T:
        """Opens the validation data, and hands it to `work` on the steps' thread."""


class ValidationState(TypedDict):
    """What a checkpoint keeps of the validation.

    Attributes:
        goal: The monitor's name and its mode.
        waited: The validations since the best.
        step: That of the last validation, whose result is `evaluation`.
        data: Checksums of the data that the best was measured on, if they are known.
    """

    goal: list[str | None]
    best: Best | None
    waited: int
    step: int | None
    evaluation: Metrics | None
    data: dict[str, int] | None


class Validator(Hook):
    """Runs a `Validation`. Comes first, so that the other hooks see its result."""

    name = "validation"
    ends_loop = True

    def __init__(
        self,
        settings: Validation,
        run_pass: RunPass,
        stepper: Stepper,
        weights: BestWeights,
        exchange: Exchange,
    ) -> None:
        self.every, self.at_end = settings.every, settings.at_end
        self._settings, self._run_pass, self._stepper = settings, run_pass, stepper
        self._weights, self._exchange = weights, exchange
        monitor = settings.monitor or "loss"
        self._label = monitor if isinstance(monitor, str) else _name_of(monitor)
        self._mode = settings.mode if settings.mode != "auto" else self._guessed_mode()
        self._state = self._first_state()
        self._has_checked_data = False

    @property
    def best(self) -> Best | None:
        return self._state["best"] and self._state["best"].copy()

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._settings.patience
        return patience is not None and self._state["waited"] >= max(patience, 1)

    def evaluation_at(self, step: int) -> Metrics | None:
        return self._state["evaluation"] if self._state["step"] == step else None

    def __call__(self, report: Report) -> None:
        self.check_best()
        if self._weights.are_saved and not self._has_checked_data:
            self._check_data()
        with self._stepper.averages.in_use():
            self._validate(report)

    def _validate(self, report: Report) -> None:
        evaluation = self._run_pass(self._stepper.evaluate)
        # Rounding, or a function of the user's, could make workers decide differently.
        value = self._exchange.share(self._value_of(evaluation))[0]
        state = self._state
        if self._is_new_best(value):
            best = Best(step=report.step, monitor=self._label, value=value)
            self._weights.keep(best)
            state["best"], state["waited"] = best, 0
        else:
            state["waited"] += 1
        state["step"], state["evaluation"] = report.step, evaluation

    def check_best(self) -> None:
        """Forgets a best whose weights are lost, or that was measured on other data."""
        if (best := self.best) is None or not self._weights.are_saved:
            return
        if not self._weights.are_intact(best):
            self._start_afresh(f"The best weights, of step {best['step']}, are missing or damaged")
        elif not self._has_checked_data:
            self._check_data()

    def restore_best(self) -> Best:
        if (best := self.best) is None:
            raise RuntimeError(
                "There are no best weights yet: no validation has given a finite value. One runs "
                f"every {self.every} steps."
            )
        with self._stepper.averages.in_use():  # So that the averages go on from the best too.
            self._weights.restore(best)
        return best

    def get_state(self) -> ValidationState | None:
        return self._state

    def set_state(self, state: ValidationState | None) -> None:
        """`state` is None if the run did not validate."""
        if state is not None and state["goal"] == self._state["goal"]:
            self._state = state
        elif state is not None and state["best"]:
            monitor, mode = state["goal"]
            self._start_afresh(f"The run monitored the {mode} of {monitor!r}")

    def _first_state(self) -> ValidationState:
        goal = [self._label, self._mode]
        return ValidationState(
            goal=goal, best=None, waited=0, step=None, evaluation=None, data=None
        )

    def _start_afresh(self, cause: str) -> None:
        _logger.warning("%s, so the best and the patience start afresh.", cause)
        self._state = self._first_state()
        self._has_checked_data = False

    def _check_data(self) -> None:
        then, now = self._state["data"], self._checksums()
        if self.best and then is not None and then != now:
            # What changes from pass to pass, such as a random crop, says nothing of the data.
            again = self._checksums()
            steady = [key for key in now if now[key] == again.get(key)]
            if then.keys() != now.keys() or any(then[key] != now[key] for key in steady):
                self._start_afresh("The validation data has changed")
        self._state["data"], self._has_checked_data = now, True

    def _checksums(self) -> dict[str, int]:
        """Reads the data that the monitor depends on, without running the models."""

        def read(streams: Mapping[str, Stream], cancelled: IsCancelled) -> dict[str, int]:
            monitored = self._label.rpartition("/")[0]
            names = [monitored] if monitored in streams else list(streams)
            distinct = dict.fromkeys(streams[name] for name in names)
            sums = {stream: self._sums_of(stream, cancelled) for stream in distinct}
            return {f"{n}/{key}": sum_ for n in names for key, sum_ in sums[streams[n]].items()}

        return self._run_pass(read)

    def _sums_of(self, stream: Stream, cancelled: IsCancelled) -> Mapping[str, int]:
        source = stream.inner if isinstance(stream, ShardedStream) else stream
        # One worker alone must not leave.
        is_cancelled = None if self._exchange.replicas.in_cluster else cancelled
        sums: collections.Counter[str] = collections.Counter()
        while (batch := source.next(is_cancelled)) is not None:
            if is_cancelled is not None and is_cancelled():
                raise Cancelled("The validation was given up.")
            sums.update(row_checksums(batch))
        chiefs, *others = self._exchange.share(dict(sums))
        total: collections.Counter[str] = collections.Counter(chiefs)
        for shard in others if source is not stream else ():
            total.update(shard)
        return total

    def _is_new_best(self, value: float) -> bool:
        mode, best = self._mode or monitors.direction(self._label), self.best
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value < best["value"] if mode == "min" else value > best["value"]

    def _value_of(self, evaluation: Metrics) -> float:
        monitor = self._settings.monitor
        if not callable(monitor):
            return monitors.value_of(self._label, monitors.flattened(evaluation))
        value = monitor({entry: dict(values) for entry, values in evaluation.items()})
        try:
            return float(value)
        except (TypeError, ValueError):
            raise TypeError(f"The monitor must return one number; got {value!r}.") from None

    def _guessed_mode(self) -> str | None:
        """A name that tells nothing may be misspelt, which the first validation says better."""
        try:
            return monitors.direction(self._label)
        except ValueError:
            return None


def _name_of(function: Callable[[Metrics], float]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return "monitor" if name == "<lambda>" else name
