"""Files that appear whole or not at all."""

import os
import uuid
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


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the content of `path` in one step."""
    temporary = path.with_name(f".tmp-{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
