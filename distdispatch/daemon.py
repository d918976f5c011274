"""A thread for work that may block for ever, and so must not hold up the program's exit."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import pebble

# The system may hand a signal to another thread, which does not wake a waiting main thread.
_POLL_SECONDS = 0.1

T = TypeVar("T")


class DaemonThread:
    """Runs jobs in order, and ends after the last once it is closed or forgotten.

    The standard library's executor would be joined at exit. Pebble's threads are daemons.
    """

    def __init__(self) -> None:
        self._pool = pool = pebble.ThreadPool(max_workers=1)
        # Stopping from inside needs no join, which would wait for a job that is blocked.
        self.close = weakref.finalize(self, pool.submit, pool.stop)
        self.close.atexit = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        # The pool holds on to its last job, and a job refers to the owner of this thread.
        jobs = [job]
        future: Future[T] = self._pool.submit(lambda: jobs.pop()())
        return future

    def result(self, future: Future[T]) -> T:
        """Waits for a job, and returns what it returned or raises what it raised."""
        wait_for(future)
        if future.exception() is not None:
            self._pool.submit(int)  # Makes the pool let go of the traceback, too.
        return future.result()


def wait_for(future: Future[Any]) -> None:
    """Waits in a way that lets signal handlers run."""
    while not future.done():
        wait([future], _POLL_SECONDS)
