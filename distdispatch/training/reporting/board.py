"""A run's scalars for TensorBoard. Importing this needs the `tensorboard` extra."""

import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from distdispatch import atomic
from distdispatch.text import printable
from distdispatch.training.reporting.report import Report

_MOST_ENTRIES_WITH_PAIRS = 8  # 64 entries would have 4,032 charts of cosines.


class Board:
    """Writes the steps after `step`. TensorBoard hides what an earlier run wrote for them.

    TensorBoard's own writer has a thread, whose errors would not reach the run.

    Attributes:
        step: The last step written, or None after a failed write, which may leave half a record.
    """

    def __init__(self, folder: Path, step: int) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}"
        with atomic.naming(folder):
            folder.mkdir(exist_ok=True)
        self._write(Event(file_version="brain.Event:2"))
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))
        self.step: int | None = step

    def add(self, report: Report, planned: Mapping[str, float], steps_per_second: float) -> None:
        event = Event(step=report.step)
        event.summary.value.add(tag="steps_per_second", simple_value=steps_per_second)
        picks = sum(report.counts.values()) or 1
        for name, count in report.counts.items():
            shares = [("share/actual", count / picks), ("share/planned", planned[name] / picks)]
            group = _tag(name)
            for tag, value in (*shares, *_figures(report, name)):
                if isinstance(value, (int, float)):
                    event.summary.value.add(tag=f"{group}/{tag}", simple_value=value)
        self.step = None
        self._write(event)
        self.step = report.step

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with atomic.naming(self._path), self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


def _figures(report: Report, name: str) -> Iterator[tuple[str, object]]:
    for metric, value in report.metrics.get(name, {}).items():
        yield printable(metric), value
    for metric, value in (report.evaluation or {}).get(name, {}).items():
        yield f"validation/{printable(metric)}", value
    if name in report.metrics:
        yield "data/epochs", report.epochs.get(name)
        yield "update/gradient_norm", report.gradient_norms.get(name)
        rate = report.learning_rates.get(name)
        if isinstance(rate, dict):
            yield from ((f"update/learning_rate/{_tag(part)}", r) for part, r in rate.items())
        else:
            yield "update/learning_rate", rate
    for part, seconds in report.seconds.get(name, {}).items():
        yield f"seconds/{part}", seconds
    cosines = {other: c for other, c in report.cosines.get(name, {}).items() if other != name}
    if cosines:
        yield "update/mean_cosine", statistics.fmean(cosines.values())
    if len(report.counts) <= _MOST_ENTRIES_WITH_PAIRS:
        yield from ((f"cosine/{_tag(other)}", cosine) for other, cosine in cosines.items())


def _tag(name: str) -> str:
    """A slash would start a group, and could make two entries' tags equal."""
    return printable(name).replace("%", "%25").replace("/", "%2F")
