"""Where a run stands, read from its directory without its lock and without TensorFlow."""

import collections
import contextlib
import dataclasses
import statistics
from collections.abc import Iterable
from pathlib import Path

from distdispatch import run_format
from distdispatch.training.reporting import log
from distdispatch.training.reporting.report import Best, Metrics

_LOOPS_FOR_SPEED = 9


@dataclasses.dataclass(frozen=True)
class EntryStanding:
    """An entry's figures. Each is the last that the log has, or None where it has none."""

    picks: int
    planned_share: float | None
    actual_share: float
    epochs: float | None
    learning_rate: float | dict[str, float | None] | None
    gradient_norm: float | None
    seconds: dict[str, float]
    metrics: dict[str, object]
    evaluation: dict[str, object]


@dataclasses.dataclass(frozen=True)
class Standing:
    """A run's figures. The speed is the median of the last loops, since some include tracing."""

    directory: str
    step: int
    steps_per_second: float | None
    time: float | None
    saved_step: int | None
    evaluation_step: int | None
    best: Best | None
    entries: dict[str, EntryStanding]
    cosines: dict[str, dict[str, float | None]]


def is_run(directory: Path) -> bool:
    """Whether a Trainer has written here. A copy of the log alone counts."""
    if (directory / run_format.MARKER).is_file() or run_format.list_checkpoints(directory):
        return True
    return next(log.read_lines(directory), None) is not None


def read_standing(directory: Path, lines: Iterable[log.Line]) -> Standing:
    """Sums up a run's `lines`. The newest checkpoint gives what they lack."""
    saved = _newest_checkpoint(directory)
    last = saved or log.Line(step=0, steps_per_second=None, counts={}, metrics={})
    metrics: Metrics = {}
    evaluation: Metrics = {}
    norms: dict[str, float | None] = {}
    cosines: dict[str, dict[str, float | None]] = {}
    seconds: dict[str, dict[str, float]] = {}
    speeds: collections.deque[float] = collections.deque(maxlen=_LOOPS_FOR_SPEED)
    evaluation_step = best = None
    for last in lines:
        metrics |= last["metrics"]
        norms |= last.get("gradient_norms", {})
        seconds |= last.get("seconds", {})
        best = last.get("best", best)
        for name, others in last.get("cosines", {}).items():
            cosines.setdefault(name, {}).update(others)
        if "evaluation" in last:
            evaluation, evaluation_step = last["evaluation"], last["step"]
        if speed := last.get("steps_per_second"):
            speeds.append(speed)
    metrics |= last["metrics"]
    planned = log.shares(last.get("planned_counts") or (saved or last).get("planned_counts", {}))
    entries = {
        name: EntryStanding(
            picks=last["counts"][name],
            planned_share=planned.get(name),
            actual_share=share,
            epochs=last.get("epochs", {}).get(name),
            learning_rate=last.get("learning_rates", {}).get(name),
            gradient_norm=norms.get(name),
            seconds=seconds.get(name, {}),
            metrics=metrics.get(name, {}),
            evaluation=evaluation.get(name, {}),
        )
        for name, share in log.shares(last["counts"]).items()
    }
    return Standing(
        directory=str(directory),
        step=last["step"],
        steps_per_second=statistics.median(speeds) if speeds else None,
        time=last.get("time"),
        saved_step=saved["step"] if saved else None,
        evaluation_step=evaluation_step,
        best=best,
        entries=entries,
        cosines=cosines,
    )


def _newest_checkpoint(directory: Path) -> log.Line | None:
    for path in run_format.list_checkpoints(directory):
        # A live run may delete an old checkpoint at any time.
        with (
            contextlib.suppress(run_format.DamagedError, FileNotFoundError),
            contextlib.closing(run_format.Checkpoint(path)) as file,
        ):
            manifest, names = file.manifest, file.manifest["entries"]
            if "best" in manifest:
                return None
            return log.Line(
                step=manifest["step"],
                steps_per_second=None,
                counts=dict(zip(names, manifest["counts"], strict=True)),
                planned_counts=dict(zip(names, manifest["planned_counts"], strict=True)),
                metrics=manifest["metrics"],
            )
    return None
