"""A run's directory: its checkpoints and its best weights."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from distdispatch import atomic, run_format
from distdispatch.run_format import Manifest, Record
from distdispatch.training.reporting import log
from distdispatch.training.saving import lock, migrations
from distdispatch.training.saving.writer import Writer

_logger = logging.getLogger("distdispatch")
_INTACT = "The earlier checkpoints are intact, and running again resumes from the newest."


@dataclasses.dataclass(frozen=True)
class Saved:
    """A checkpoint that was read whole, and so is known to be sound. Its arrays stay on disk."""

    path: Path
    manifest: Manifest

    @classmethod
    def verified(cls, path: Path, check: Callable[[Manifest], None] | None = None) -> "Saved":
        """Raises `DamagedError` unless every member can be read, and `check` passes."""
        with contextlib.closing(run_format.Checkpoint(path)) as file:
            manifest = migrations.upgraded_manifest(file)
            for index in range(len(manifest["variables"])):
                file.array(index)
            with file.parsing():
                if not all("key" in record for record in manifest["variables"]):
                    raise ValueError("a variable has no key")
                if check is not None:
                    check(manifest)
        return cls(path, manifest)

    @property
    def records(self) -> list[Record]:
        return list(self.manifest["variables"])

    def values(self, indices: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        """Given `{variable: record's index}`, yields each variable with that record's value."""
        if indices:
            with contextlib.closing(run_format.Checkpoint(self.path)) as file:
                for variable, index in indices.items():
                    yield variable, file.array(index)


class RunDirectory:
    """Only the chief writes. Other workers read the same files.

    Args:
        path: The directory.
        keep: How many checkpoints stay.
        settings: What run.json says of the run.
        is_chief: Whether this worker writes.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        keep: int,
        settings: Mapping[str, object],
        is_chief: bool,
    ) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"directory must be a local or mounted path; got {path!r}.")
        self.path = Path(path).expanduser().absolute()
        self.best = self.path / run_format.BEST
        self.is_chief = is_chief
        self.writer = Writer()
        self._keep, self._settings = keep, settings
        self._damaged: list[Path] = []
        self._newest: list[Path] = []
        if _holds_best(self.path):
            raise ValueError(
                f"{self.path} holds the best weights of a run, and is no run itself. Pass it as "
                "init_from, with another directory."
            )
        if is_chief:
            self.path.mkdir(parents=True, exist_ok=True)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return lock.locked(self.path) if self.is_chief else contextlib.nullcontext()

    def read_newest(self, check: Callable[[Manifest], None]) -> Saved | None:
        """Returns the newest sound checkpoint, and reports each damaged one on the way."""
        for path in run_format.list_checkpoints(self.path):
            try:
                return Saved.verified(path, check)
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
        if not self.is_chief:
            return
        if not (self.path / run_format.MARKER).exists():
            if (self.path / log.NAME).exists() and not run_format.list_checkpoints(self.path):
                raise FileExistsError(
                    f"{self.path} holds a {log.NAME} that no run of distdispatch wrote. Choose "
                    "another directory."
                )
            _mark(self.path, self._settings)
        (self.path / run_format.CHECKPOINTS).mkdir(exist_ok=True)
        for path in self._damaged:
            path.replace(path.with_suffix(".damaged"))
        for folder in (self.path, self.best):
            for leftover in (folder / run_format.CHECKPOINTS).glob(f"{run_format.TEMPORARY}*"):
                leftover.unlink()
        self._newest = run_format.list_checkpoints(self.path)[:1]

    def go_on_from(self, step: int) -> None:
        """Drops the best weights of steps that a crash has undone, and updates the marker."""
        if not self.is_chief:
            return
        if self._owns_best():
            if run_format.list_checkpoints(self.best) and not _marker(self.best):
                _mark(self.best, {"holds": "best"})
            for path in run_format.list_checkpoints(self.best):
                if run_format.step_of(path) > step:
                    path.unlink()
        marker = _marker(self.path)
        if marker and marker != {"format": run_format.FORMAT, **self._settings}:
            _mark(self.path, self._settings)

    def require_unchanged(self) -> None:
        if self.is_chief and run_format.list_checkpoints(self.path)[:1] != self._newest:
            raise RuntimeError(
                f"The checkpoints in {self.path} have changed since this Trainer last used them. "
                "Make a new Trainer to go on from what is there."
            )

    def write(self, manifest: Manifest, arrays: Iterable[np.ndarray]) -> None:
        path = run_format.checkpoint_path(self.path, manifest["step"])
        with atomic.naming(path, _INTACT):
            run_format.write_checkpoint(path, manifest, arrays)
        self._newest = [path]
        for old in run_format.list_checkpoints(self.path)[self._keep :]:
            old.unlink()
        self._prune_best()

    def write_best(self, manifest: Manifest, arrays: Iterable[np.ndarray]) -> None:
        path = run_format.checkpoint_path(self.best, manifest["step"])
        if not self._owns_best():
            raise FileExistsError(f"{self.best} holds another run, where the best weights go.")
        with atomic.naming(path, _INTACT):
            path.parent.mkdir(parents=True, exist_ok=True)
        _mark(self.best, {"holds": "best"})
        with atomic.naming(path, _INTACT):
            run_format.write_checkpoint(path, manifest, arrays)
        self._prune_best()

    def _owns_best(self) -> bool:
        """Whether the place of the best weights is free of another run's checkpoints."""
        return _holds_best(self.best) is not False or not run_format.list_checkpoints(self.best)

    def _prune_best(self) -> None:
        """Keeps the newest best weights, and those that were best at a checkpoint that is kept."""
        if not self._owns_best():
            return
        bests = run_format.list_checkpoints(self.best)
        needed = set(bests[:1])
        for step in map(run_format.step_of, run_format.list_checkpoints(self.path)):
            needed.update([path for path in bests if run_format.step_of(path) <= step][:1])
        for path in set(bests) - needed:
            path.unlink()


def _holds_best(folder: Path) -> bool | None:
    """Whether a folder holds best weights and not a run, or None if nothing in it tells."""
    if marker := _marker(folder):
        return marker.get("holds") == "best"
    for path in run_format.list_checkpoints(folder):
        with (
            contextlib.suppress(run_format.DamagedError, FileNotFoundError),
            contextlib.closing(run_format.Checkpoint(path)) as file,
        ):
            return "best" in file.manifest
    return None


def _marker(folder: Path) -> Manifest:
    """Returns the folder's run.json, or nothing if it has none that a run wrote."""
    try:
        marker = json.loads((folder / run_format.MARKER).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return marker if isinstance(marker, dict) and isinstance(marker.get("format"), int) else {}


def _mark(folder: Path, facts: Mapping[str, object]) -> None:
    content = json.dumps({"format": run_format.FORMAT, **facts})
    atomic.write_bytes(folder / run_format.MARKER, content.encode())
