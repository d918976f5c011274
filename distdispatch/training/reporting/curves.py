"""A run's log as series over its steps."""

import collections
import math
from collections.abc import Iterable, Iterator

import numpy as np

from distdispatch.training.reporting.log import Line

Series = dict[int, float]  # By step. NaN stands for a value that was not finite.


class Curves:
    """What a plot draws of one run.

    Attributes:
        losses: The training loss, by entry.
        validation: By metric, then by entry.
        counts: The picks so far, by entry.
        planned: The planned picks so far, by entry. A line may lack them.
        cosines: By pair of entries, each pair once.
    """

    def __init__(self) -> None:
        self.losses: dict[str, Series] = collections.defaultdict(dict)
        self.validation: dict[str, dict[str, Series]] = {}
        self.counts: dict[str, Series] = collections.defaultdict(dict)
        self.planned: dict[str, Series] = collections.defaultdict(dict)
        self.cosines: dict[tuple[str, str], Series] = collections.defaultdict(dict)
        self.best_step: int | None = None

    def taking(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Adds each line and passes it on, so that a long log is read only once."""
        for line in lines:
            self._add(line)
            yield line

    def mix(self, most_spans: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cuts the run into spans. Returns their edges, and the actual and planned shares in each.

        The shares have a row for each entry, and are NaN where the log does not tell.
        """
        steps = np.array(sorted({0, *(step for series in self.counts.values() for step in series)}))
        edges = steps[np.unique(np.linspace(0, len(steps) - 1, most_spans + 1).round().astype(int))]

        def shares(totals: dict[str, Series]) -> np.ndarray:
            known = {0, *(step for series in totals.values() for step in series)}
            rows = [
                [totals.get(name, {}).get(s, 0) if s in known else math.nan for s in edges.tolist()]
                for name in self.counts
            ]
            picks = np.diff(np.array(rows, float))
            with np.errstate(invalid="ignore"):
                return np.asarray(picks / picks.sum(axis=0))

        return edges, shares(self.counts), shares(self.planned)

    def _add(self, line: Line) -> None:
        step = line["step"]
        for name, count in line["counts"].items():
            self.counts[name][step] = count
        for name, planned in line.get("planned_counts", {}).items():
            self.planned[name][step] = planned
        for name, metrics in line["metrics"].items():
            self.losses[name][step] = _or_nan(metrics.get("loss"))
        for name, metrics in line.get("evaluation", {}).items():
            for metric, value in metrics.items():
                if value is None or isinstance(value, (int, float)):
                    by_entry = self.validation.setdefault(metric, {})
                    by_entry.setdefault(name, {})[step] = _or_nan(value)
        for name, others in line.get("cosines", {}).items():
            for other, cosine in others.items():
                if name != other and cosine is not None:
                    self.cosines[min(name, other), max(name, other)][step] = cosine
        if best := line.get("best"):
            self.best_step = best["step"]


def _or_nan(value: object) -> float:
    return value if isinstance(value, int | float) else math.nan
