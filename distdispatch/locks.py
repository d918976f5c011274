"""Locks between processes, also on a file system that has no `flock`."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# The first attempt may only clear the file of a process that has died on this host.
_SHORTEST_SOFT_WAIT = 0.2
# Nothing clears the file of a process that has died on another host.
_LONGEST_SOFT_WAIT = 600.0


def acquire(path: Path, *, waits: bool) -> filelock.BaseFileLock:
    """Returns a lock that is held. Any thread may release it.

    Without `flock`, as on some NFS and Lustre mounts, a file's existence is the lock.

    Args:
        path: The lock's file, whose name ends in "lock".
        waits: Whether to wait for another holder.

    Raises:
        filelock.Timeout: Another holds it.
    """
    lock: filelock.BaseFileLock
    # In some releases, filelock's own fallback deletes the lock that another process holds.
    lock = filelock.FileLock(
        path, timeout=-1 if waits else 0, thread_local=False, fallback_to_soft=False
    )
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        soft = path.with_name(f"{path.name.removesuffix('lock')}soft-lock")
        timeout = _LONGEST_SOFT_WAIT if waits else _SHORTEST_SOFT_WAIT
        lock = filelock.SoftFileLock(soft, timeout=timeout, thread_local=False)
        lock.acquire()
    return lock


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Waits for the lock, and holds it during the block."""
    lock = acquire(path, waits=True)
    try:
        yield
    finally:
        lock.release()
