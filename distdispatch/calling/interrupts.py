"""Lets Ctrl-C reach an entry that runs as plain Python.

Python raises KeyboardInterrupt on the main thread only, and not while that is inside TensorFlow.
An entry runs on a thread of TensorFlow's. So another thread makes the call, and the main thread
waits for it and passes the interrupt on.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import TypeVar

from distdispatch.daemon import DaemonThread, wait_for

_Result = TypeVar("_Result")
_SECONDS_TO_UNWIND = 1.0

# Threads are kept between calls, because TensorFlow sets up each new one at a cost.
_idle_threads: list[DaemonThread] = []


class Relay:
    """Passes the interrupt of one call on to the threads that run its entry."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: set[int] = set()
        self._is_interrupted = False

    def call(self, job: Callable[[], _Result]) -> _Result:
        """Runs `job` on another thread. Only the main thread may call this."""
        thread = _idle_threads.pop() if _idle_threads else DaemonThread()
        outcome = None
        try:
            outcome = thread.submit(job)
            wait_for(outcome)
        except BaseException:
            self._interrupt()
            # An entry that is blocked in a system call is left behind, and ends when that does.
            if outcome is not None:
                wait([outcome], _SECONDS_TO_UNWIND)
            raise
        _idle_threads.append(thread)
        return thread.result(outcome)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Marks the user's code, in which KeyboardInterrupt may be raised."""
        thread = threading.get_ident()
        with self._lock:
            if self._is_interrupted:
                raise KeyboardInterrupt
            self._threads.add(thread)
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(thread)

    def _interrupt(self) -> None:
        with self._lock:
            self._is_interrupted = True
            for thread in self._threads:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
                )
