"""Recognises a weights file by its content, and opens it."""

import os
import zipfile
from pathlib import Path

from distdispatch.weights.formats import paths, pickles
from distdispatch.weights.formats.base import UnreadableError, WeightFile, as_unreadable

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends a checkpoint's index, or all of version 1.


def open_weights(path: str | os.PathLike[str]) -> WeightFile:
    """Returns a lazy mapping from names to arrays: every tensor, optimizer state too.

    >>> np.savez("small.npz", kernel=np.ones((3, 2)))
    >>> with dd.open_weights("small.npz") as weights:
    ...     print(list(weights), weights["kernel"].shape)
    ['kernel'] (3, 2)

    Args:
        path: A TensorFlow checkpoint (its prefix, one of its files or its folder), a SavedModel,
            `.weights.h5`, `.keras`, a Keras 2 `.h5`, `.npz`, `.safetensors` (one file, or shards
            by their index or folder) or a run directory.

    Raises:
        FileNotFoundError: Nothing is at `path`.
        ValueError: The file is damaged, is a pickle, or leads outside itself or its folder.
        ImportError: The file needs the `safetensors` extra.
    """
    resolved = paths.resolve(Path(path).expanduser())
    with as_unreadable(resolved):
        file = _open(resolved)
    if not file:
        raise UnreadableError(resolved, "it holds no tensors")
    return file


def is_checkpoint(resolved: Path) -> bool:
    """Whether it takes TensorFlow to read what `paths.resolve` returned."""
    files = paths.checkpoint_files(resolved)
    return bool(files) and paths.ends_of(files[-1])[1] == _TABLE_MAGIC


# Each format is imported when it is met: TensorFlow alone takes seconds.
def _open(path: Path) -> WeightFile:
    files = paths.checkpoint_files(path)
    if not files:
        return _run(path) if paths.is_run(path) else _keras_3(path)
    start, end = [paths.ends_of(file) for file in files][-1]
    if files != [path] and files[-1].suffix != ".index":
        raise UnreadableError(path, f"its index, {path.name}.index, is missing")
    if end == _TABLE_MAGIC:
        from distdispatch.weights.formats.checkpoint import CheckpointFile

        return CheckpointFile(path)
    if start.startswith(b"\x89HDF"):
        return _hdf5(path)
    pickles.refuse(path, start)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip(path)
    if path.name.lower().endswith(".weights.json"):
        return _keras_3(path)
    if path.name.lower().endswith(paths.INDEX):
        from distdispatch.weights.formats.shards import ShardedFile

        return ShardedFile(path)
    if start[8:9] == b"{":
        from distdispatch.weights.formats.safetensors import SafetensorsFile

        return SafetensorsFile(path)
    raise UnreadableError(
        files[-1], "it is cut short, or in no format of TensorFlow, Keras, NumPy or safetensors"
    )


def _hdf5(path: Path) -> WeightFile:
    from distdispatch.weights.formats import keras2

    return keras2.Keras2File(path) if keras2.is_keras_2(path) else _keras_3(path)


def _zip(path: Path) -> WeightFile:
    from distdispatch.weights.formats import keras3, npz

    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(map(keras3.is_weights_member, members)):
        return keras3.Keras3File(path, is_zipped=True)
    return _run(path) if "manifest.json" in members else npz.NpzFile(path)


def _keras_3(path: Path) -> WeightFile:
    from distdispatch.weights.formats.keras3 import Keras3File

    return Keras3File(path)


def _run(path: Path) -> WeightFile:
    from distdispatch.weights.formats.run import RunFile

    return RunFile(path)
