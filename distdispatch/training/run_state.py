"""How far a run has come."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypedDict

import numpy as np

from distdispatch.policies.picker import Picker
from distdispatch.step import outcome
from distdispatch.training.loops import timing
from distdispatch.training.loops.span import Span
from distdispatch.training.reporting.report import Metrics

Summarise: TypeAlias = Callable[[Sequence[np.ndarray]], outcome.Summary]


class Totals(TypedDict):
    step: int
    counts: list[int]
    planned_counts: list[float]
    metrics: Metrics


class RunState:
    """The step, each entry's actual and planned count, and the last loop's metrics."""

    def __init__(self, picker: Picker) -> None:
        self.step = 0
        self.metrics: Metrics = {}
        self.summaries: dict[str, outcome.Summary] = {}
        self.gradient_norms: dict[str, float] = {}
        self.cosines: dict[str, dict[str, float]] = {}
        self.seconds: dict[str, dict[str, float]] = {}
        self.timed_picks: dict[str, float] = {}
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
            losses = np.array(list(map(outcome.loss_of, span.outcomes)))
            self._picker.observe(span.start, picks, losses)
            self.step = span.step

    def close_loop(self, spans: Sequence[Span], summariser: Callable[[str], Summarise]) -> None:
        """Takes the metrics of a loop's spans, unless they have no steps."""
        outcomes: dict[int, list[np.ndarray]] = {}
        for span in spans:
            for pick, result in zip(span.picks, span.outcomes, strict=True):
                outcomes.setdefault(pick, []).append(result)
        if not outcomes:
            return
        names = self._picker.names
        found = {names[pick]: summariser(names[pick])(outcomes[pick]) for pick in sorted(outcomes)}
        self.metrics = {name: summary.metrics for name, summary in found.items()}
        self.summaries = found
        norms = {name: summary.gradient_norm for name, summary in found.items()}
        self.gradient_norms = {name: norm for name, norm in norms.items() if norm is not None}
        self.cosines = _mean_cosines(names, (gram for span in spans for gram in span.grams))
        timed = timing.by_entry(one for span in spans for one in span.timings)
        self.seconds = {names[pick]: timing.mean_seconds(own) for pick, own in timed.items()}
        self.timed_picks = {names[pick]: float(len(own)) for pick, own in timed.items()}

    def get_state(self) -> Totals:
        return Totals(
            step=self.step,
            counts=self._counts.tolist(),
            planned_counts=self._planned.tolist(),
            metrics=self.metrics,
        )

    def set_state(self, state: Totals) -> None:
        self.step, self.metrics = state["step"], state["metrics"]
        self._counts = np.array(state["counts"], np.int64)
        self._planned = np.array(state["planned_counts"])


def _mean_cosines(
    names: Sequence[str], grams: Iterable[tuple[Sequence[int], np.ndarray]]
) -> dict[str, dict[str, float]]:
    """Averages over the steps in which two different entries both had a gradient to compare."""
    found: dict[tuple[int, int], list[float]] = {}
    for picks, gram in grams:
        for i, j in itertools.permutations(range(len(picks)), 2):
            norms = np.sqrt(gram[i, i] * gram[j, j])
            if picks[i] != picks[j] and 0 < norms < np.inf:
                found.setdefault((picks[i], picks[j]), []).append(gram[i, j] / norms)
    cosines: dict[str, dict[str, float]] = {}
    for (one, other), values in sorted(found.items()):
        cosines.setdefault(names[one], {})[names[other]] = float(np.clip(np.mean(values), -1, 1))
    return cosines
