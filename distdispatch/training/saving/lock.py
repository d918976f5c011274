"""Keeps two runs out of one directory."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from distdispatch import locks


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Holds the directory. The lock of a process that has died is free again.

    Args:
        directory: A run's directory, which exists.

    Raises:
        BlockingIOError: Another run holds it.
    """
    # The holder has a file of its own, since every attempt to lock empties the lock's file.
    holder = directory / ".holder"
    try:
        lock = locks.acquire(directory / ".lock", waits=False)
    except filelock.Timeout as refusal:
        raise BlockingIOError(
            f"{directory} is in use by {_in_words(holder)}. Wait for it, or choose another "
            "directory. If that process is gone, a shared file system has kept its lock: delete "
            f"{refusal.lock_file} and run again."
        ) from None
    try:
        facts = {"host": socket.gethostname(), "process": os.getpid(), "since": time.ctime()}
        with contextlib.suppress(OSError):  # A run on a full disk can still be opened.
            holder.write_text(json.dumps(facts))
        yield
    finally:
        with contextlib.suppress(OSError):
            holder.unlink()
        lock.release()


def _in_words(holder: Path) -> str:
    try:
        return "process {process} on host {host}, since {since}".format_map(
            json.loads(holder.read_bytes())
        )
    except (OSError, ValueError, KeyError, TypeError):
        return "another run"
