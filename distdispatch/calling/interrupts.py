"""Lets Ctrl-C reach an entry that runs as plain Python.

Python raises KeyboardInterrupt on the main thread only, and not while that is inside TensorFlow.
An entry runs on a thread of TensorFlow's. So another thread makes the call, and the main thread
waits for it and passes the interrupt on.
"""

import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

_Result = TypeVar("_Result")
# The system may hand a signal to another thread, which does not wake a waiting main thread.
_POLL_SECONDS = 0.1
_SECONDS_TO_UNWIND = 1.0


class Relay:
    """Passes the interrupt of one call on to the threads that run its entry."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: set[int] = set()
        self._is_interrupted = False

    def call(self, job: Callable[[], _Result]) -> _Result:
        """Runs `job` on another thread. Only the main thread may call this."""
        caller = _idle_callers.pop() if _idle_callers else _Caller()
        outcome: Future[_Result] = Future()
        try:
            caller.jobs.put((job, outcome))
            while not wait([outcome], _POLL_SECONDS).done:
                pass
        except BaseException:
            self._interrupt()
            # An entry that is blocked in a system call is left behind, and ends when that does.
            wait([outcome], _SECONDS_TO_UNWIND)
            raise
        return outcome.result()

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


class _Caller:
    """A thread that is kept between calls, because TensorFlow sets up each new one at a cost."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="distdispatch-calls", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._run(*self.jobs.get())

    def _run(self, job: Callable[[], _Result], outcome: Future[_Result]) -> None:
        try:
            result = job()
        except BaseException as error:
            _idle_callers.append(self)
            outcome.set_exception(error)
        else:
            _idle_callers.append(self)
            outcome.set_result(result)


_idle_callers: list[_Caller] = []
