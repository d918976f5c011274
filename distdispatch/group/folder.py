"""The folder that a group's weights are saved in, as docs/formats.md describes it."""

import contextlib
import json
import shutil
import urllib.parse
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from distdispatch import atomic, locks
from distdispatch.text import nearest_path, suggestion

FORMAT = 1
MANIFEST = "group.json"
# A save is committed by renaming its complete folder to this. Its files then move up one by one.
_PENDING = ".pending"
_PARTIAL = ".partial"


def save(folder: Path, generation: int, writers: Mapping[str, Callable[[Path], None]]) -> None:
    """Replaces the files of these models as a set, and keeps those of others."""
    folder.mkdir(parents=True, exist_ok=True)
    with locks.held(folder / ".lock"):
        _finish_pending(folder)
        models = _manifest(folder)["models"] if (folder / MANIFEST).exists() else {}
        partial = folder / _PARTIAL
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            for name, write in writers.items():
                models[name] = {"file": _file_name(name), "generation": generation}
                write(partial / _file_name(name))
            (partial / MANIFEST).write_text(
                json.dumps({"format": FORMAT, "models": models}, indent=1)
            )
            atomic.publish(partial, folder / _PENDING)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        _finish_pending(folder)


@contextlib.contextmanager
def opened(folder: Path, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Path]]]:
    """Yields these models' newest generation and their files, locked against a save."""
    if not _current(folder, MANIFEST).exists():
        raise FileNotFoundError(f"{folder} holds no saved group. {nearest_path(folder)}".strip())
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A folder that cannot be written needs no lock.
            stack.enter_context(locks.held(folder / ".lock"))
        models = _manifest(folder)["models"]
        for name in names:
            if name not in models:
                raise ValueError(f"{folder} holds no model {name!r}. {suggestion(name, models)}")
        files = {name: _current(folder, Path(models[name]["file"]).name) for name in names}
        yield max(models[name]["generation"] for name in names), files


def _manifest(folder: Path) -> dict[str, Any]:
    path = _current(folder, MANIFEST)
    try:
        manifest = json.loads(path.read_bytes())
        is_newer = manifest["format"] > FORMAT
        records = [] if is_newer else manifest["models"].values()
        if not all(
            isinstance(r["file"], str) and isinstance(r["generation"], int) for r in records
        ):
            raise ValueError("a record is wrong")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None
    if is_newer:
        raise ValueError(
            f"{path} has format {manifest['format']}, and this version reads up to {FORMAT}. "
            "Upgrade distdispatch."
        )
    return dict(manifest)


def _current(folder: Path, name: str) -> Path:
    return folder / _PENDING / name if (folder / _PENDING / name).exists() else folder / name


def _finish_pending(folder: Path) -> None:
    if (pending := folder / _PENDING).exists():
        for file in sorted(pending.iterdir(), key=lambda file: file.name == MANIFEST):
            atomic.publish(file, folder / file.name)
        pending.rmdir()


def _file_name(name: str) -> str:
    """Names that a file system might confuse, or refuse, get a checksum."""
    encoded = name.encode(errors="backslashreplace")
    stem = urllib.parse.quote(encoded, safe="").replace(".", "%2E")[:100]
    is_plain = stem == name.lower() == name
    return f"{stem}.weights.h5" if is_plain else f"{stem}.{zlib.crc32(encoded):08x}.weights.h5"
