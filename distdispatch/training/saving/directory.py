"""A run's directory: its lock and its checkpoints."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from distdispatch import atomic, run_format

_logger = logging.getLogger("distdispatch")


@dataclasses.dataclass(frozen=True)
class Saved:
    """A checkpoint that was read whole, and so is known to be sound."""

    manifest: dict[str, Any]
    arrays: list[np.ndarray]
    positions: dict[str, bytes]


class RunDirectory:
    """Only the chief writes. Other workers read the same files."""

    def __init__(self, path: str | os.PathLike[str], keep: int, is_chief: bool) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"directory must be a local or mounted path; got {path!r}.")
        self.path = Path(path).expanduser().absolute()
        self._keep = keep
        self._is_chief = is_chief
        self._damaged: list[Path] = []
        self._newest: list[Path] = []
        if is_chief:
            self.path.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the directory. The system frees it when a process dies."""
        if not self._is_chief:
            yield
            return
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BlockingIOError(
                f"{self.path} is in use by another run. Wait for it, or choose another directory."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def read_newest(self) -> Saved | None:
        """Returns the newest sound checkpoint, and reports each damaged one on the way."""
        for path in run_format.list_checkpoints(self.path):
            try:
                with contextlib.closing(run_format.Checkpoint(path)) as file:
                    arrays = list(map(file.array, range(len(file.manifest["variables"]))))
                    return Saved(file.manifest, arrays, file.positions())
            except run_format.DamagedError as error:
                _logger.warning("%s Falling back to the checkpoint before it.", error)
                self._damaged.append(path)
        if self._damaged:
            raise ValueError(
                f"Every checkpoint in {self.path} is damaged. Restore one from a backup, or choose "
                "another directory to start afresh."
            )
        return None

    def adopt(self) -> None:
        """Marks the directory as this run's, and clears what a crash has left."""
        if not self._is_chief:
            return
        marker = self.path / run_format.MARKER
        if not marker.exists():
            if (self.path / "metrics.jsonl").exists():
                raise FileExistsError(
                    f"{self.path} holds a metrics.jsonl that no run of distdispatch wrote. Choose "
                    "another directory."
                )
            atomic.write_bytes(marker, json.dumps({"format": run_format.FORMAT}).encode())
        folder = self.path / run_format.CHECKPOINTS
        folder.mkdir(exist_ok=True)
        for path in self._damaged:
            path.replace(path.with_suffix(".damaged"))
        for leftover in folder.glob(f"{run_format.TEMPORARY}*"):
            leftover.unlink()
        self._newest = run_format.list_checkpoints(self.path)[:1]

    def require_unchanged(self) -> None:
        if self._is_chief and run_format.list_checkpoints(self.path)[:1] != self._newest:
            raise RuntimeError(
                f"The checkpoints in {self.path} have changed since this Trainer last used them. "
                "Make a new Trainer to go on from what is there."
            )

    def write(
        self, manifest: dict[str, Any], arrays: Iterable[np.ndarray], positions: dict[str, bytes]
    ) -> None:
        if not self._is_chief:
            return
        path = run_format.checkpoint_path(self.path, manifest["step"])
        try:
            run_format.write_checkpoint(path, manifest, arrays, positions)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write {path}: {error.strerror}. The earlier checkpoints are intact, and "
                "running again resumes from the newest.",
            ) from error
        self._newest = [path]
        for old in run_format.list_checkpoints(self.path)[self._keep :]:
            old.unlink()
