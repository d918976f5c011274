"""Recognises a weights file by its content, and opens it."""

import os
import zipfile
from pathlib import Path

from distdispatch.run_format import MARKER
from distdispatch.weights.formats import paths
from distdispatch.weights.formats.base import UnreadableError, WeightFile, blaming

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends a checkpoint's index, or all of version 1.


def open_weights(path: str | os.PathLike[str]) -> WeightFile:
    """Returns a lazy mapping from names to arrays: every tensor, optimizer state too.

    Args:
        path: A TensorFlow checkpoint (its prefix, one of its files or its folder), a SavedModel,
            `.weights.h5`, `.keras`, a Keras 2 `.h5`, `.npz`, `.safetensors` or a run directory.
    """
    resolved = paths.resolve(Path(path).expanduser())
    with blaming(resolved):
        file = _open(resolved)
    if not file:
        raise UnreadableError(resolved, "it holds no tensors")
    return file


def is_checkpoint(resolved: Path) -> bool:
    """Whether it takes TensorFlow to read what `paths.resolve` returned."""
    files = paths.checkpoint_files(resolved)
    return bool(files) and _ends(files[-1])[1] == _TABLE_MAGIC


# Each format is imported when it is met: TensorFlow alone takes seconds.
def _open(path: Path) -> WeightFile:
    files = paths.checkpoint_files(path)
    if not files:
        return _run(path) if (path / MARKER).exists() else _keras_3(path)
    start, end = [_ends(file) for file in files][-1]
    if files != [path] and files[-1].suffix != ".index":
        raise UnreadableError(path, f"its index, {path.name}.index, is missing")
    if end == _TABLE_MAGIC:
        from distdispatch.weights.formats.checkpoint import CheckpointFile

        return CheckpointFile(path)
    if start.startswith(b"\x89HDF"):
        return _hdf5(path)
    if start.startswith(b"PK"):
        return _zip(path)
    if path.name.lower().endswith(".weights.json"):
        return _keras_3(path)
    if start[8:9] == b"{":
        from distdispatch.weights.formats.safetensors import SafetensorsFile

        return SafetensorsFile(path)
    raise UnreadableError(
        files[-1], "it is cut short, or in no format of TensorFlow, Keras, NumPy or safetensors"
    )


def _ends(file: Path) -> tuple[bytes, bytes]:
    with file.open("rb") as stream:
        start = stream.read(64)
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 8))
        end = stream.read()
    if not start and ".data-" not in file.suffix:
        raise UnreadableError(file, "it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise UnreadableError(file, "it is a Git LFS pointer. Fetch the file with `git lfs pull`")
    return start, end


def _hdf5(path: Path) -> WeightFile:
    from distdispatch.weights.formats import keras2

    return keras2.Keras2File(path) if keras2.is_keras_2(path) else _keras_3(path)


def _zip(path: Path) -> WeightFile:
    from distdispatch.weights.formats import keras3, npz

    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(map(keras3.is_weights_member, members)):
        return keras3.Keras3File(path, is_zipped=True)
    if any(member.endswith("data.pkl") for member in members):
        raise UnreadableError(path, "it is a PyTorch pickle. Convert it to safetensors")
    return _run(path) if "manifest.json" in members else npz.NpzFile(path)


def _keras_3(path: Path) -> WeightFile:
    from distdispatch.weights.formats.keras3 import Keras3File

    return Keras3File(path)


def _run(path: Path) -> WeightFile:
    from distdispatch.weights.formats.run import RunFile

    return RunFile(path)
