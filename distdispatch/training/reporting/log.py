"""The record of a run: metrics.jsonl and TensorBoard scalars."""

import importlib.util
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from distdispatch.text import for_json, printable
from distdispatch.training.reporting.report import Report

_TAIL_BYTES = 1 << 16


class History:
    """Appends after each loop. What was written past the step that a run resumes at is removed."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lines = directory / "metrics.jsonl"
        self._events: Any = None

    def rewind(self, step: int) -> None:
        if self._lines.exists():
            os.truncate(self._lines, _end_of_step(self._lines, step))
        if self._events is None and importlib.util.find_spec("tensorboard"):
            folder = self._directory / "tensorboard"
            folder.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            self._events = tf.io.TFRecordWriter(str(folder / name))
            self._write_event(file_version="brain.Event:2")
            # TensorBoard hides earlier events from this step on.
            start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
            self._write_event(step=step + 1, session_log=start)

    def add(self, report: Report, planned: Mapping[str, float], steps_per_second: float) -> None:
        line = {
            "step": report.step,
            "steps_per_second": steps_per_second,
            "counts": report.counts,
            "metrics": for_json(report.metrics),
        }
        with self._lines.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        if self._events is not None:
            summary = tf.compat.v1.Summary()
            summary.value.add(tag="steps_per_second", simple_value=steps_per_second)
            for tag, value in _scalars(report, planned):
                summary.value.add(tag=tag, simple_value=value)
            self._write_event(step=report.step, summary=summary)

    def _write_event(self, **fields: Any) -> None:
        self._events.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def _scalars(report: Report, planned: Mapping[str, float]) -> Iterator[tuple[str, float]]:
    for name, count in report.counts.items():
        # A slash would start a group, and could make two entries' tags equal.
        group = printable(name).replace("%", "%25").replace("/", "%2F")
        yield f"{group}/share/actual", count / report.step
        yield f"{group}/share/planned", planned[name] / report.step
        for metric, value in report.metrics.get(name, {}).items():
            if isinstance(value, (int, float)):
                yield f"{group}/{printable(metric)}", value


def _end_of_step(path: Path, step: int) -> int:
    """Returns the offset after the last whole line at or before `step`, reading from the end."""
    size, window = path.stat().st_size, _TAIL_BYTES
    with path.open("rb") as file:
        while True:
            start = file.seek(max(size - window, 0))
            end = size
            for line in reversed(file.read().splitlines(keepends=True)[1 if start else 0 :]):
                try:
                    if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                        return end
                except (ValueError, KeyError, TypeError):
                    pass  # Torn by a crash.
                end -= len(line)
            if not start:
                return 0
            window *= 4
