"""Writes a checkpoint while training goes on."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import numpy as np

from distdispatch.daemon import wait_for


class Writer:
    """Runs one write at a time. A write's error is raised by the next call here."""

    def __init__(self) -> None:
        self._write: Future[None] | None = None
        self._is_cancelled = threading.Event()

    def start(self, write: Callable[[], None]) -> None:
        self.finish()
        self._is_cancelled.clear()
        pool = ThreadPoolExecutor(1, "distdispatch-save")
        self._write = pool.submit(write)
        pool.shutdown(wait=False)

    def check(self) -> None:
        if self._write is not None and self._write.done():
            self.finish()

    def finish(self) -> None:
        """Waits for the write. An interrupt gives it up, which leaves no file behind."""
        write, self._write = self._write, None
        if write is None:
            return
        try:
            wait_for(write)
        except BaseException:
            self._is_cancelled.set()
            wait_for(write)
            raise
        write.result()

    def until_cancelled(self, arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for array in arrays:
            if self._is_cancelled.is_set():
                raise CancelledError
            yield array
