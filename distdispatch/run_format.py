"""The files of a run directory, as docs/formats.md describes them. It imports no TensorFlow."""

import contextlib
import errno
import json
import re
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypeAlias, TypedDict

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import msgspec
import numpy as np

from distdispatch import atomic
from distdispatch.text import printable

FORMAT = 3
MARKER = "run.json"
CHECKPOINTS = "checkpoints"
BEST = "best"
JOB = "job/job.json"  # What a run keeps of its job file.
TENSORBOARD = "tensorboard"
TEMPORARY = ".tmp-"
_NAME = re.compile(r"step-(\d+)\.zip")
_MEMBER = "distdispatch:member"  # Marks a value of the manifest that has a member of its own.

Manifest: TypeAlias = dict[str, Any]  # JSON. Its "state" may also hold arrays and bytes.
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
# None stands for NaN and infinity, and a list for a metric such as F1 by class.
StoredMetrics: TypeAlias = dict[str, dict[str, float | list[Any] | None]]


class Record(TypedDict):
    """What a manifest says of one variable."""

    name: str
    role: str
    entry: str | None
    shape: list[Count]
    dtype: str
    key: NotRequired[str]
    trained: NotRequired[bool]
    late: NotRequired[bool]
    settings: NotRequired[list[list[float | None]] | None]
    kind: NotRequired[str | None]
    initial: NotRequired[float]


class _Weight(TypedDict):
    variable: Count
    layers: list[tuple[str, str]]
    position: Count
    lora_scale: NotRequired[float]


class _Model(TypedDict):
    entry: str
    weights: list[_Weight]


class _Weights(TypedDict):
    """What the manifest of best weights has, in every format."""

    step: Count
    entries: list[str]
    variables: list[Record]
    models: list[_Model]


class _Run(_Weights):
    """What the manifest of a run's checkpoint has, in every format."""

    seed: int
    counts: list[Count]
    planned_counts: list[float]
    metrics: StoredMetrics


class DamagedError(ValueError):
    """A checkpoint cannot be read."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}.")


def checkpoint_path(directory: Path, step: int) -> Path:
    return directory / CHECKPOINTS / f"step-{step:012d}.zip"


def list_checkpoints(directory: Path) -> list[Path]:
    """Returns a run's checkpoints, the newest first."""
    folder = directory / CHECKPOINTS
    paths = [p for p in folder.iterdir() if _NAME.fullmatch(p.name)] if folder.is_dir() else []
    return sorted(paths, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.partition("-")[2])


def write_checkpoint(path: Path, manifest: Manifest, arrays: Iterable[np.ndarray]) -> None:
    """Writes a checkpoint whole or not at all.

    Args:
        path: The file.
        manifest: All but its "format".
        arrays: A value for each of the manifest's "variables".
    """
    temporary = path.with_name(f"{TEMPORARY}{uuid.uuid4().hex}")
    members: dict[str, bytes | memoryview] = {}

    def as_member(value: np.ndarray | bytes) -> Manifest:
        name = f"state/{len(members)}"
        if isinstance(value, bytes):
            members[name] = value
            return {_MEMBER: name}
        members[name] = _encoded(value)
        return {_MEMBER: name, "dtype": value.dtype.name, "shape": value.shape}

    text = json.dumps({"format": FORMAT, **manifest}, default=as_member)
    try:
        with zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr("manifest.json", text)
            for index, array in enumerate(arrays):
                _write_member(archive, f"variables/{index}", _encoded(array))
            for name, content in members.items():
                _write_member(archive, name, content)
        atomic.publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class Checkpoint:
    """An open checkpoint. Every read verifies the CRC of what it reads.

    Raises:
        DamagedError: It is no zip file, or its manifest is not one that a run wrote.
        ValueError: It is of a later format.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise DamagedError(path, error) from None
        try:
            self.manifest = self._checked_manifest()
        except BaseException:
            self.close()
            raise

    def array(self, index: int) -> np.ndarray:
        """Returns the value of the manifest's variable number `index`."""
        record = self.manifest["variables"][index]
        return self._array(f"variables/{index}", record["dtype"], record["shape"])

    def full_manifest(self) -> Manifest:
        """Returns the manifest, with the arrays and bytes that it refers to in their places."""

        def resolved(value: Manifest) -> object:
            if _MEMBER not in value:
                return value
            if "dtype" not in value:
                return self.member(value[_MEMBER])
            return self._array(value[_MEMBER], value["dtype"], value["shape"]).copy()

        with self.parsing():
            manifest: Manifest = json.loads(self.member("manifest.json"), object_hook=resolved)
        return manifest

    def member(self, name: str) -> bytes:
        try:
            if self._archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{name} is compressed")
            return self._archive.read(name)
        except (zipfile.BadZipFile, KeyError, EOFError, ValueError, RuntimeError, OSError) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise  # The disk is at fault, and the file may be sound.
            raise DamagedError(self.path, error) from None

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Turns the errors that JSON of another shape causes into a `DamagedError`."""
        try:
            yield
        except DamagedError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = printable(f"{type(error).__name__}: {error}"[:200])
            raise DamagedError(self.path, f"its manifest is not as expected ({cause})") from None

    def close(self) -> None:
        self._archive.close()

    def _checked_manifest(self) -> Manifest:
        with self.parsing():
            manifest: Manifest = json.loads(self.member("manifest.json"))
            version = msgspec.convert(manifest["format"], Count)
        if version > FORMAT:
            raise ValueError(
                f"{self.path} has format {version}, and this version reads up to {FORMAT}. "
                "Upgrade distdispatch."
            )
        with self.parsing():
            msgspec.convert(manifest, _Weights if "best" in manifest else _Run)
            indices = [w["variable"] for model in manifest["models"] for w in model["weights"]]
            if max(indices, default=-1) >= len(manifest["variables"]):
                raise ValueError("a model has a weight that is not among the variables")
            for key in {"counts", "planned_counts"} & manifest.keys():
                if len(manifest[key]) != len(manifest["entries"]):
                    raise ValueError(f"{key} and entries differ in length")
        return manifest

    def _array(self, member: str, dtype: str, shape: Sequence[int]) -> np.ndarray:
        content = self.member(member)
        with self.parsing():
            if dtype == "string":
                texts = [text.encode("latin-1") for text in json.loads(content)]
                return np.array(texts, object).reshape(shape)
            return np.frombuffer(content, dtype).reshape(shape)


def _write_member(archive: zipfile.ZipFile, name: str, content: bytes | memoryview) -> None:
    member = zipfile.ZipInfo(name)
    member.file_size = len(content)  # Decides whether it needs ZIP64.
    with archive.open(member, "w") as file:
        file.write(content)


def _encoded(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.kind == "O":
        return json.dumps([text.decode("latin-1") for text in array.ravel()]).encode()
    return (
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    )  # Unlike tobytes, this makes no copy.
