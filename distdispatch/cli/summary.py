"""How a run ended, as JSON or as a table."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distdispatch import run_format
from distdispatch.cli.tables import print_table
from distdispatch.text import for_json, printable
from distdispatch.training.reporting.report import Best, Metrics


@dataclasses.dataclass(frozen=True)
class Outcome:
    step: int
    devices: list[str]
    engine: str
    counts: dict[str, int]
    planned_counts: dict[str, float]
    metrics: Metrics
    evaluation: Metrics
    best: Best | None = None
    directory: Path | None = None

    def for_json(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "devices": self.devices,
            "engine": self.engine,
            "counts": self.counts,
            "metrics": for_json(self.metrics),
            "eval": for_json(self.evaluation),
        }


def show(outcome: Outcome) -> None:
    print(f"{outcome.step:,} steps on {', '.join(outcome.devices)} ({outcome.engine} engine)")
    sections = {"last loop": outcome.metrics, "evaluation": outcome.evaluation}
    sections = {title: section for title, section in sections.items() if section}
    picks = max(sum(outcome.counts.values()), 1)
    rows = [
        [
            name,
            f"{outcome.counts.get(name, 0):,}",
            f"{outcome.planned_counts.get(name, 0) / picks:.1%}",
            f"{outcome.counts.get(name, 0) / picks:.1%}",
            *(_in_words(section.get(name, {})) for section in sections.values()),
        ]
        # A recipe that ranks its entries decides the order of the rows.
        for name in ({**outcome.evaluation, **outcome.counts})
    ]
    print_table(["entry", "picks", "planned", "actual", *sections], rows, numeric=[1, 2, 3])
    if best := outcome.best:
        line = f"Best validation: {best['monitor']} {best['value']:.4g} at step {best['step']:,}"
        kept = f", kept in {outcome.directory / run_format.BEST}" if outcome.directory else ""
        print(printable(line + kept))


def _in_words(metrics: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in metrics.items() if isinstance(value, (int, float))}
    return ", ".join(f"{name} {value:.4g}" for name, value in shown.items())
