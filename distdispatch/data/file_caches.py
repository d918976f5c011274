"""Lets one reader at a time fill a tf.data file cache, and clears up after one that was killed."""

import contextlib
import glob
import logging
import os
from pathlib import Path

import filelock

from distdispatch import locks

_logger = logging.getLogger("distdispatch")


class FileCache:
    """One reader's claim on the files of `dataset.cache(prefix)`, until `release` or its end.

    TensorFlow's own lock is a file that outlives a killed process. The lock that is taken here
    does not, and the note beside it tells our leftovers from another program's work.

    Attributes:
        is_usable: False while someone else fills the cache. The reader then goes around it.
    """

    def __init__(self, prefix: bytes) -> None:
        self._prefix = os.fsdecode(prefix)
        self._note = Path(f"{self._prefix}.filling")
        self._lock: filelock.BaseFileLock | None = None
        # What is wrong with a missing folder, or a remote one, is for TensorFlow to say.
        self.is_usable = not self._note.parent.is_dir() or self._is_complete() or self._claim()

    def release(self) -> None:
        if self._lock is not None and self._lock.is_locked:
            if self._is_complete():
                self._note.unlink(missing_ok=True)
            self._lock.release()

    def _is_complete(self) -> bool:
        return os.path.exists(f"{self._prefix}.index")

    def _claim(self) -> bool:
        try:
            self._lock = locks.acquire(Path(f"{self._prefix}.lock"), waits=False)
        except filelock.Timeout:
            return False
        lockfiles = self._parts(".lockfile")
        if lockfiles and not self._note.exists():
            _logger.warning(
                "%s says that another program is filling that cache, so it is not used. If none "
                "is, delete the file.",
                lockfiles[0],
            )
            self._lock.release()
            return False
        for leftover in [*lockfiles, *self._parts(".data-*"), *self._parts(".index*")]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(leftover)
        self._note.touch()
        return True

    def _parts(self, ending: str) -> list[str]:
        """The files of the one shard that a cache is written as, when no iterator is saved."""
        return sorted(glob.glob(f"{glob.escape(self._prefix)}_0{ending}"))
