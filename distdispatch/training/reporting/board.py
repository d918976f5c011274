"""A run's scalars for TensorBoard. Importing this needs the `tensorboard` extra."""

import statistics
import time
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from distdispatch.text import printable
from distdispatch.training.reporting.report import Report

_MOST_ENTRIES_WITH_PAIRS = 8  # 64 entries would have 4,032 charts of cosines.


class Board:
    """Writes the steps after `step`. TensorBoard hides what an earlier run wrote for them."""

    def __init__(self, folder: Path, step: int) -> None:
        self._writer = EventFileWriter(str(folder))
        weakref.finalize(self, self._writer.close)
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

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
        self._write(event)

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.add_event(event)
        self._writer.flush()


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
    cosines = {other: c for other, c in report.cosines.get(name, {}).items() if other != name}
    if cosines:
        yield "update/mean_cosine", statistics.fmean(cosines.values())
    if len(report.counts) <= _MOST_ENTRIES_WITH_PAIRS:
        yield from ((f"cosine/{_tag(other)}", cosine) for other, cosine in cosines.items())


def _tag(name: str) -> str:
    """A slash would start a group, and could make two entries' tags equal."""
    return printable(name).replace("%", "%25").replace("/", "%2F")
