"""How a run ended, as JSON or as a table."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distdispatch import run_format
from distdispatch.cli.tables import milliseconds, print_table
from distdispatch.text import for_json, printable
from distdispatch.training.reporting.report import Best, Metrics


@dataclasses.dataclass(frozen=True)
class Results:
    """What training or calling gave.

    Attributes:
        metrics: The means over the last loop.
        evaluation: Of the `best` weights if there are any, and otherwise of the last ones.
        unvalidated_steps: The steps since the last validation, which cannot have become the best.
        seconds: As in the last `Report`.
    """

    step: int
    counts: dict[str, int]
    planned_counts: dict[str, float]
    metrics: Metrics = dataclasses.field(default_factory=dict)
    evaluation: Metrics = dataclasses.field(default_factory=dict)
    best: Best | None = None
    unvalidated_steps: int = 0
    seconds: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A run's results, and where it ran."""

    results: Results
    devices: list[str]
    engine: str
    directory: Path | None

    def for_json(self) -> dict[str, Any]:
        return {
            "step": self.results.step,
            "devices": self.devices,
            "engine": self.engine,
            "counts": self.results.counts,
            "metrics": for_json(self.results.metrics),
            "eval": for_json(self.results.evaluation),
            "best": for_json(self.results.best),
        }


def show(outcome: Outcome) -> None:
    results, best = outcome.results, outcome.results.best
    print(f"{results.step:,} steps on {', '.join(outcome.devices)} ({outcome.engine} engine)")
    evaluated = f"evaluation at step {best['step']:,}" if best else "evaluation"
    sections = {"last loop": results.metrics, evaluated: results.evaluation}
    sections = {title: section for title, section in sections.items() if section}
    picks = max(sum(results.counts.values()), 1)
    times = list(milliseconds({})) if results.seconds else []
    rows = [
        [
            name,
            f"{results.counts.get(name, 0):,}",
            f"{results.planned_counts.get(name, 0) / picks:.1%}",
            f"{results.counts.get(name, 0) / picks:.1%}",
            *(milliseconds(results.seconds.get(name, {}))[title] for title in times),
            *(_in_words(section.get(name, {})) for section in sections.values()),
        ]
        # A recipe that ranks its entries decides the order of the rows.
        for name in ({**results.evaluation, **results.counts})
    ]
    numbers = ["picks", "planned", "actual", *times]
    print_table(["entry", *numbers, *sections], rows, numeric=range(1, len(numbers) + 1))
    if not best:
        return
    line = f"Best validation: {best['monitor']} {best['value']:.4g} at step {best['step']:,}"
    kept = f", kept in {outcome.directory / run_format.BEST}" if outcome.directory else ""
    print(printable(line + kept))
    if results.unvalidated_steps:
        print(
            f"The last {results.unvalidated_steps:,} step(s) were not validated. To count them, "
            "end on a multiple of --eval_every."
        )


def _in_words(metrics: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in metrics.items() if isinstance(value, (int, float))}
    return ", ".join(f"{name} {value:.4g}" for name, value in shown.items())
