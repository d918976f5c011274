"""The files of a run directory, as docs/formats.md describes them. NumPy only."""

import errno
import json
import math
import re
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NotRequired, TypeAlias, TypedDict

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from distdispatch import atomic

FORMAT = 2
MARKER = "run.json"
CHECKPOINTS = "checkpoints"
BEST = "best"
TEMPORARY = ".tmp-"
_NAME = re.compile(r"step-(\d+)\.zip")

Manifest: TypeAlias = dict[str, Any]  # JSON


class Record(TypedDict):
    """What a manifest says of one variable. Format 1 has the first five fields."""

    name: str
    role: str
    entry: str | None
    shape: list[int]
    dtype: str
    key: NotRequired[str]
    trained: NotRequired[bool]
    late: NotRequired[bool]
    settings: NotRequired[list[list[float | None]]]


class DamagedError(ValueError):
    """A checkpoint cannot be read."""


def checkpoint_path(directory: Path, step: int) -> Path:
    return directory / CHECKPOINTS / f"step-{step:012d}.zip"


def list_checkpoints(directory: Path) -> list[Path]:
    """Returns a run's checkpoints, the newest first."""
    folder = directory / CHECKPOINTS
    paths = [p for p in folder.iterdir() if _NAME.fullmatch(p.name)] if folder.is_dir() else []
    return sorted(paths, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.partition("-")[2])


def write_checkpoint(
    path: Path, manifest: Manifest, arrays: Iterable[np.ndarray], positions: dict[str, bytes]
) -> None:
    """Writes a checkpoint whole or not at all."""
    temporary = path.with_name(f"{TEMPORARY}{uuid.uuid4().hex}")
    try:
        with zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr("manifest.json", json.dumps({"format": FORMAT, **manifest}))
            for index, array in enumerate(arrays):
                content = _encoded(array)
                member = zipfile.ZipInfo(f"variables/{index}")
                member.file_size = len(content)  # Decides whether it needs ZIP64.
                with archive.open(member, "w") as file:
                    file.write(content)
            for key, position in positions.items():
                archive.writestr(f"positions/{key}", position)
        atomic.publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class Checkpoint:
    """An open checkpoint. Every read verifies the CRC of what it reads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise DamagedError(f"{path} is damaged: {error}.") from None
        self.manifest: Manifest = json.loads(self._read("manifest.json"))
        if self.manifest["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {self.manifest['format']}, and this version reads up to "
                f"{FORMAT}. Upgrade distdispatch."
            )

    def array(self, index: int) -> np.ndarray:
        record = self.manifest["variables"][index]
        content = self._read(f"variables/{index}")
        if record["dtype"] == "string":
            texts = [text.encode("latin-1") for text in json.loads(content)]
            return np.array(texts, object).reshape(record["shape"])
        dtype = np.dtype(record["dtype"])
        if len(content) != dtype.itemsize * math.prod(record["shape"]):
            raise DamagedError(f"{self.path} is damaged: {record['name']!r} has the wrong size.")
        return np.frombuffer(content, dtype).reshape(record["shape"])

    def positions(self) -> dict[str, bytes]:
        return {key: self._read(f"positions/{key}") for key in self.manifest["positions"]}

    def close(self) -> None:
        self._archive.close()

    def _read(self, member: str) -> bytes:
        try:
            if self._archive.getinfo(member).compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{member} is compressed")
            return self._archive.read(member)
        except (zipfile.BadZipFile, KeyError, EOFError, ValueError, RuntimeError, OSError) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # The disk is at fault, and the file may be sound.
            raise DamagedError(f"{self.path} is damaged: {error}.") from None


def _encoded(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.kind == "O":
        return json.dumps([text.decode("latin-1") for text in array.ravel()]).encode()
    return array.reshape(-1).view(np.uint8).data  # Unlike tobytes, this makes no copy.
