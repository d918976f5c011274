"""Lets Ctrl-C and SIGTERM end a run between two steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any, TypeVar

from distdispatch.daemon import DaemonThread, wait_for

T = TypeVar("T")


@contextlib.contextmanager
def catching_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Reports the first Ctrl-C and every SIGTERM. A second Ctrl-C interrupts at once."""
    was_pressed = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal was_pressed
        if number == signal.SIGINT:
            if was_pressed:
                raise KeyboardInterrupt
            was_pressed = True
        on_signal(number)

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                before[number] = signal.signal(number, handle) or signal.SIG_DFL
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class StepThread:
    """Runs jobs on another thread, for one caller at a time.

    Python handles signals only on the main thread, and not while that is inside TensorFlow. The
    other thread is also outside any scope or tape that the caller has open.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._holder: threading.Thread | None = None
        self._thread: DaemonThread | None = None
        self._last: Future[Any] | None = None

    @property
    def is_held_elsewhere(self) -> bool:
        return self._holder not in (None, threading.current_thread())

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Starts the thread, once the job that an interrupted caller left behind has ended.

        Raises:
            RuntimeError: Another caller holds it.
        """
        if not self._turn.acquire(blocking=False):
            raise RuntimeError(
                "This Trainer is already training, on another thread or around this callback. "
                "Wait for that call of train to return, or end it with request_stop()."
            )
        self._holder = threading.current_thread()
        try:
            self.finish()
            self._thread = DaemonThread()
            yield
        finally:
            if self._thread is not None:
                self._thread.close()
            self._thread = self._holder = None
            self._turn.release()

    def run(self, job: Callable[[], T]) -> T:
        assert self._thread is not None, "Jobs run inside `held`."
        self._last = outcome = self._thread.submit(job)
        self.finish()
        return outcome.result()

    def finish(self) -> None:
        """Waits for the last job, which is still running after a second Ctrl-C."""
        if self._last is not None:
            wait_for(self._last)
            self._last = None
