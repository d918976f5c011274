"""From a path as people have it to the checkpoint or file that it means."""

import os
import re
from pathlib import Path

from google.protobuf import text_encoding

from distdispatch import run_format
from distdispatch.text import listing, nearest_path
from distdispatch.weights.formats.base import UnreadableError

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


def _is_prefix(path: Path) -> bool:
    return Path(f"{path}.index").is_file()


def _inside(folder: Path) -> Path:
    if (folder / run_format.MARKER).exists() or (
        (folder / "model.weights.h5").exists() and (folder / "config.json").exists()
    ):
        return folder
    if _is_prefix(folder / "variables" / "variables"):
        return folder / "variables" / "variables"
    if (state := folder / "checkpoint").is_file():
        latest = _latest(state)
        if latest and checkpoint_files(folder / latest):
            return folder / latest
    names = sorted(os.listdir(folder))
    found = {
        resolve(folder / name)
        for name in names
        if (name.lower().endswith((".index", *_EXTENSIONS)) and not name.startswith("."))
        or re.search(r"(?<!\.data)-00000-of-00001$", name)
    }
    if len(found) == 1:
        return found.pop()
    held = listing(sorted(path.name for path in found))
    raise UnreadableError(folder, f"it holds {held}; name one" if found else "it holds no weights")


def _latest(state: Path) -> str | None:
    """The name alone, because the path in a copied folder's file still leads to the original."""
    line = re.search(
        r'^model_checkpoint_path: "(.*)"', state.read_text("utf-8", "replace"), re.MULTILINE
    )
    if line is None:
        return None
    path = os.fsdecode(text_encoding.CUnescape(line[1]))
    return re.split(r"[/\\]", path)[-1]
