"""Files that appear whole or not at all, and errors that name them."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(temporary: Path, final: Path) -> None:
    """Renames a finished file or folder into place, once its content is on the disk."""
    for path in (*temporary.rglob("*"), temporary):
        sync(path)
    os.replace(temporary, final)
    sync(final.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary file's name. If nothing fails, that file takes the place of `path`."""
    temporary = path.with_name(f".tmp-{uuid.uuid4().hex}")
    try:
        with naming(path):
            yield temporary
            publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the content of `path` in one step."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)


@contextlib.contextmanager
def naming(path: str | os.PathLike[str], advice: str = "") -> Iterator[None]:
    """Names `path` in the error of a write, since that of a full disk names no file."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {os.fspath(path)}: {error.strerror or error}. {advice}"
        raise OSError(error.errno, message.rstrip()) from error
