"""A run's metrics.jsonl, as docs/runs.md describes it. Nothing here needs TensorFlow."""

import importlib.util
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NotRequired, TypedDict

import msgspec

from distdispatch import atomic
from distdispatch.run_format import TENSORBOARD, Count, StoredMetrics
from distdispatch.text import for_json
from distdispatch.training.reporting.report import Best, Report

if TYPE_CHECKING:
    from distdispatch.training.reporting.board import Board

NAME = "metrics.jsonl"

_logger = logging.getLogger("distdispatch")
_TAIL_BYTES = 1 << 16
_WHERE_KNOWN = (
    "evaluation",
    "best",
    "epochs",
    "learning_rates",
    "gradient_norms",
    "cosines",
    "seconds",
)


class Line(TypedDict):
    """One loop's line. None stands for NaN and infinity."""

    step: Count
    steps_per_second: NotRequired[float | None]
    counts: dict[str, Count]
    metrics: StoredMetrics
    time: NotRequired[Annotated[float, msgspec.Meta(ge=0, le=1e11)]]
    planned_counts: NotRequired[dict[str, float]]
    evaluation: NotRequired[StoredMetrics]
    best: NotRequired[Best]
    epochs: NotRequired[dict[str, float]]
    learning_rates: NotRequired[dict[str, float | dict[str, float | None] | None]]
    gradient_norms: NotRequired[dict[str, float | None]]
    cosines: NotRequired[dict[str, dict[str, float | None]]]
    seconds: NotRequired[dict[str, dict[str, float]]]


class History:
    """Appends after each loop. What was written past the step that a run resumes at is removed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lines = directory / NAME
        self._board: Board | None = None

    def rewind(self, step: int) -> None:
        """Removes what was written after `step`."""
        if self._lines.exists():
            with atomic.naming(self._lines):
                os.truncate(self._lines, _end_of_step(self._lines, step))
        is_current = self._board is not None and self._board.step == step
        if not is_current and importlib.util.find_spec("tensorboard"):
            from distdispatch.training.reporting import board

            self._board = board.Board(self._directory / TENSORBOARD, step)

    def add(self, report: Report, planned: Mapping[str, float], steps_per_second: float) -> None:
        line = {
            "step": report.step,
            "time": round(time.time(), 3),
            "steps_per_second": steps_per_second,
            "counts": report.counts,
            "planned_counts": planned,
            "metrics": report.metrics,
            **{key: value for key in _WHERE_KNOWN if (value := getattr(report, key))},
        }
        with atomic.naming(self._lines), self._lines.open("a", encoding="utf-8") as file:
            file.write(json.dumps(for_json(line)) + "\n")
        if self._board is not None:
            self._board.add(report, planned, steps_per_second)


def read_lines(directory: Path) -> Iterator[Line]:
    """Yields a run's lines in order, without a last one that a live run has half written."""
    path, damaged = directory / NAME, []
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if line := _parsed(text):
                yield line
            elif text.endswith(b"\n") and text.strip():
                damaged.append(number)
    if damaged:
        _logger.warning(
            "Left out %d unreadable line(s) of %r, from line %d.",
            len(damaged),
            str(path),
            damaged[0],
        )


def shares(counts: Mapping[str, float]) -> dict[str, float]:
    """Returns each entry's part of all picks."""
    total = sum(counts.values()) or 1
    return {name: count / total for name, count in counts.items()}


def _parsed(text: bytes) -> Line | None:
    try:
        line = msgspec.convert(json.loads(text), Line)
    except (ValueError, RecursionError):
        return None
    losses = (metrics.get("loss") for metrics in line["metrics"].values())
    return None if any(isinstance(loss, list) for loss in losses) else line


def _end_of_step(path: Path, step: int) -> int:
    """Returns the offset after the last whole line at or before `step`, reading from the end."""
    size, window = path.stat().st_size, _TAIL_BYTES
    with path.open("rb") as file:
        while True:
            start = file.seek(max(size - window, 0))
            end = size
            for text in reversed(file.read().splitlines(keepends=True)[1 if start else 0 :]):
                if text.endswith(b"\n") and (line := _parsed(text)) and line["step"] <= step:
                    return end
                end -= len(text)
            if not start:
                return 0
            window *= 4
