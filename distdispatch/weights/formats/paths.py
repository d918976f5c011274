"""Finds the checkpoint or file that a path means."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import text_encoding

from distdispatch import run_format
from distdispatch.text import listing, nearest_path
from distdispatch.weights.formats import pickles
from distdispatch.weights.formats.base import UnreadableError, as_unreadable

INDEX = ".index.json"
_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)", re.IGNORECASE)
_SHARD = re.compile(r"(.*?)(_\d{5})?\.weights\.h5", re.IGNORECASE)
_EXTENSIONS = (".h5", ".hdf5", ".keras", ".npz", ".safetensors", ".weights.json")


def checkpoint_files(prefix: Path) -> list[Path]:
    """The files of the TensorFlow checkpoint at `prefix`, which is itself one in version 1."""
    names = os.listdir(prefix.parent) if prefix.parent.is_dir() else []
    parts = [
        prefix.with_name(name)
        for name in sorted(names)
        if name.startswith(prefix.name) and _PART.fullmatch(name[len(prefix.name) :])
    ]
    parts = [part for part in parts if part.suffix.lower() != ".meta"]
    return parts or ([prefix] if prefix.is_file() else [])


def resolve(path: Path) -> Path:
    """Returns a checkpoint's prefix, a file, or the folder of a run or a Keras model."""
    if path.is_dir() and not _is_prefix(path.absolute()):
        return _inside(path)
    if _PART.fullmatch(path.suffix) and path.exists():
        return path.with_suffix("")
    if path.name in ("checkpoint", "saved_model.pb", run_format.MARKER) and path.is_file():
        return _inside(path.parent)
    if shard := _SHARD.fullmatch(path.name):
        listed = path.with_name(f"{shard[1]}.weights.json")
        if listed.exists() and (shard[2] or not path.exists()):
            return listed
    if not checkpoint_files(path):
        raise FileNotFoundError(
            f"There are no weights at {str(path)!r}. {nearest_path(path)}".strip()
        )
    return path


def is_run(folder: Path) -> bool:
    return (folder / run_format.MARKER).exists() or bool(run_format.list_checkpoints(folder))


def ends_of(file: Path) -> tuple[bytes, bytes]:
    """Returns a file's first and last bytes, unless it is only a stand-in for the real one."""
    with file.open("rb") as stream:
        start = stream.read(64)
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 8))
        end = stream.read()
    if not start and ".data-" not in file.suffix:
        raise UnreadableError(file, "it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise UnreadableError(file, "it is a Git LFS pointer. Fetch the file with `git lfs pull`")
    return start, end


def _is_prefix(path: Path) -> bool:
    return Path(f"{path}.index").is_file()


def _inside(folder: Path) -> Path:
    is_keras_model = (folder / "model.weights.h5").exists() and (folder / "config.json").exists()
    if is_keras_model or is_run(folder):
        return folder
    if _is_prefix(folder / "variables" / "variables"):
        return folder / "variables" / "variables"
    if (state := folder / "checkpoint").is_file():
        latest = _latest(state)
        if latest and checkpoint_files(folder / latest):
            return folder / latest
    names = [name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    found = _of_hugging_face(folder, names) or {
        resolve(folder / name)
        for name in names
        if name.lower().endswith((".index", *_EXTENSIONS))
        or re.search(r"(?<!\.data)-00000-of-00001$", name)
    }
    if len(found) == 1:
        return found.pop()
    for file in () if found else (folder / name for name in names):
        if file.suffix.lower() in pickles.SUFFIXES and file.is_file():
            with as_unreadable(file):
                pickles.refuse(file, ends_of(file)[0])
    held = listing(sorted(path.name for path in found))
    raise UnreadableError(folder, f"it holds {held}; name one" if found else "it holds no weights")


def _of_hugging_face(folder: Path, names: Sequence[str]) -> set[Path]:
    """A model's folder holds the same weights in several formats, or in shards with an index."""
    found = [name for name in names if name.lower().endswith(f".safetensors{INDEX}")]
    if "model.safetensors" in names and "config.json" in names:
        found = ["model.safetensors"]
    if found and "adapter_model.safetensors" in names:
        found.append("adapter_model.safetensors")  # Taking only the base would drop it.
    return {folder / name for name in found}


def _latest(state: Path) -> str | None:
    """The name alone, because the path in a copied folder's file still leads to the original."""
    line = re.search(
        r'^model_checkpoint_path: "(.*)"', state.read_text("utf-8", "replace"), re.MULTILINE
    )
    if line is None:
        return None
    path = os.fsdecode(text_encoding.CUnescape(line[1]))
    return re.split(r"[/\\]", path)[-1]
