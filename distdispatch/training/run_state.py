"""How far a run has come."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distdispatch.policies.picker import Picker
from distdispatch.training.loops.span import Span
from distdispatch.training.reporting.report import Report


class RunState:
    """The step, each entry's actual and planned count, and the last loop's metrics."""

    def __init__(self, picker: Picker) -> None:
        self.step = 0
        self.metrics: dict[str, dict[str, Any]] = {}
        self.gradient_norms: dict[str, float] = {}
        self.cosines: dict[str, dict[str, float]] = {}
        self._picker = picker
        self._counts = np.zeros(len(picker.names), np.int64)
        self._planned = np.zeros(len(picker.names))

    @property
    def counts(self) -> dict[str, int]:
        return dict(zip(self._picker.names, self._counts.tolist(), strict=True))

    @property
    def planned_counts(self) -> dict[str, float]:
        return dict(zip(self._picker.names, self._planned.tolist(), strict=True))

    def add(self, span: Span) -> None:
        """Counts the finished steps, and shows their losses to the policy."""
        if span.picks:
            picks = np.array(span.picks)
            self._counts += np.bincount(picks, minlength=len(self._counts))
            self._planned += self._picker.expected_counts(span.start, span.step)
            self._picker.observe(span.start, picks, np.array([o[1] for o in span.outputs]))
            self.step = span.step

    def report(self) -> Report:
        return Report(self.step, self.counts, {n: dict(m) for n, m in self.metrics.items()})

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "counts": self._counts.tolist(),
            "planned_counts": self._planned.tolist(),
            "metrics": self.metrics,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.step, self.metrics = state["step"], state["metrics"]
        self._counts = np.array(state["counts"], np.int64)
        self._planned = np.array(state["planned_counts"])
