"""Validation on a cadence, with the best weights and early stopping."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from distdispatch.checks import one_of, whole_number
from distdispatch.training.hooks import monitors
from distdispatch.training.hooks.base import Hook
from distdispatch.training.reporting.report import Best, Metrics, Report

if TYPE_CHECKING:
    from distdispatch.data.sources import Data
    from distdispatch.devices.cluster.messages import Exchange
    from distdispatch.training.saving.best import BestWeights
    from distdispatch.training.saving.hook_states import HookStates

_logger = logging.getLogger("distdispatch")


@dataclasses.dataclass(frozen=True)
class Validation:
    """When a Trainer validates, on what, and which result counts as the best.

    Args:
        data: What `Trainer.evaluate` takes. It is read once for each validation.
        every: It runs at each multiple of this many steps.
        monitor: "ENTRY/METRIC", or a function of `{entry: {metric: value}}`. None means the mean
            of the entries' losses.
        mode: Whether "min" or "max" is best. "auto" goes by the metric's name.
        patience: The run stops after this many validations in a row without a new best.

    Raises:
        TypeError: An argument is of the wrong kind, or `data` can be read only once.
        ValueError: An argument is out of range, or `monitor` is a function and `mode` is "auto".

    >>> held_out = {"a": [(np.ones((4, 3)), np.ones((4, 1)))]}
    >>> dd.Validation(held_out, every=500, monitor="a/accuracy", patience=3).every
    500
    """

    data: "Data"
    _: dataclasses.KW_ONLY
    every: int
    monitor: str | Callable[[Metrics], float] | None = None
    mode: str = "auto"
    patience: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", whole_number("every", self.every, least=1))
        one_of("mode", self.mode, ("auto", "min", "max"))
        if self.patience is not None:
            object.__setattr__(self, "patience", whole_number("patience", self.patience))
        if callable(self.monitor) and self.mode == "auto":
            raise ValueError('A function as the monitor needs mode="min" or mode="max".')
        if not (self.monitor is None or isinstance(self.monitor, str) or callable(self.monitor)):
            raise TypeError(
                f'monitor is "ENTRY/METRIC" or a function of the evaluation; got {self.monitor!r}.'
            )
        sources = self.data.values() if isinstance(self.data, Mapping) else [self.data]
        if any(isinstance(source, Iterator) for source in sources):
            raise TypeError(
                "The validation data is an iterator, which can be read only once. Pass a dataset, "
                "a list or another source that can be read again."
            )


class Validating(Hook):
    """Runs a `Validation`. Comes first, so that the other hooks see its result."""

    name = "validation"
    ends_loop = True

    def __init__(
        self,
        settings: Validation,
        evaluate: Callable[[], Metrics],
        weights: "BestWeights",
        states: "HookStates",
        exchange: "Exchange",
    ) -> None:
        self.every = settings.every
        self._settings, self._evaluate, self._weights = settings, evaluate, weights
        self._exchange = exchange
        monitor = settings.monitor or "loss"
        self._label = monitor if isinstance(monitor, str) else _name_of(monitor)
        goal = [self._label, settings.mode if settings.mode != "auto" else self._guessed_mode()]
        self._state = states.values.setdefault("validation", {})
        if self._state.get("goal") != goal:
            if self._state.get("best"):
                _logger.warning(
                    "The run monitored the %s of %r, so its best and its patience start afresh.",
                    *reversed(self._state["goal"]),
                )
            self._state.update(goal=goal, best=None, waited=0, step=None, evaluation=None)

    @property
    def best(self) -> Best | None:
        return self._state["best"] and Best(**self._state["best"])  # type: ignore[typeddict-item]

    @property
    def has_run_out(self) -> bool:
        patience = self._settings.patience
        return patience is not None and self._state["waited"] >= max(patience, 1)

    def evaluation_at(self, step: int) -> Metrics | None:
        return self._state["evaluation"] if self._state["step"] == step else None

    def __call__(self, report: Report) -> None:
        evaluation = self._evaluate()
        # Rounding, or a function of the user's, could make workers decide differently.
        value = self._exchange.share(self._value_of(evaluation))[0]
        mode = self._state["goal"][1] or monitors.direction(self._label)
        best = self.best
        is_better = math.isfinite(value) and (
            best is None or (value < best["value"] if mode == "min" else value > best["value"])
        )
        if is_better:
            best = Best(step=report.step, monitor=self._label, value=value)
            self._weights.keep(best)
        waited = 0 if is_better else self._state["waited"] + 1
        self._state.update(best=best, waited=waited, step=report.step, evaluation=evaluation)

    def restore_best(self) -> Best:
        if (best := self.best) is None:
            raise RuntimeError(
                "There are no best weights yet: no validation has given a finite value. One runs "
                f"every {self.every} steps."
            )
        self._weights.restore(best)
        return best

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
