"""Lets Keras's CSVLogger have each epoch once, whatever crashes and resumes come between."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
from keras import callbacks

from distdispatch import atomic
from distdispatch.text import inert_in_spreadsheets, printable
from distdispatch.training.hooks.keras_callbacks import KerasHook
from distdispatch.training.reporting.report import Report

# {a file's path: {step: its size when a logger began to append at that step}}
_STARTS = "csv_starts.json"


class CsvHook(KerasHook):
    """The state has the file's size, so that a resume can cut off the rows that it will repeat."""

    callback: callbacks.CSVLogger

    def end(self, has_finished: bool) -> None:
        with atomic.naming(self.callback.filename):
            super().end(True)  # It only closes its file.

    def _begin_training(self, state: dict[str, Any] | None) -> None:
        path, size = Path(self.callback.filename), None
        if state:
            self.callback.append, size = True, state["bytes"]
        elif self.callback.append and self._fit.directory is not None:
            size = _size_at_start(path, self._fit.directory / _STARTS, self._fit.run_state.step)
        with atomic.naming(path):
            if size is not None and _size_of(path) > size:
                os.truncate(path, size)
            super()._begin_training(state)

    def _end_epoch(self, report: Report, logs: dict[str, object]) -> None:
        if self.callback.keys is None:
            keys = {*logs, *(f"{entry}/loss" for entry in report.counts)}
            self.callback.keys = sorted(map(_as_text, keys))
        with atomic.naming(self.callback.filename):
            super()._end_epoch(report, {_as_text(key): value for key, value in logs.items()})

    def _state(self) -> dict[str, object]:
        return super()._state() | {"bytes": os.path.getsize(self.callback.filename)}


def _size_at_start(path: Path, starts_file: Path, step: int) -> int:
    """Returns the file's size when the run first got to `step`, before any checkpoint can tell."""
    try:
        starts = msgspec.json.decode(starts_file.read_bytes(), type=dict[str, dict[int, int]])
    except (FileNotFoundError, msgspec.DecodeError):
        starts = {}
    sizes = starts.get(str(path.absolute()), {})
    size = min([_size_of(path), *(size for start, size in sizes.items() if start >= step)])
    starts[str(path.absolute())] = {s: sizes[s] for s in sizes if s < step} | {step: size}
    atomic.write_bytes(starts_file, json.dumps(starts).encode())
    return size


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _as_text(name: str) -> str:
    """Returns a column's name that neither a spreadsheet nor a terminal acts on."""
    return inert_in_spreadsheets(printable(name))
