"""Lets Ctrl-C and SIGTERM end a run between two steps."""

import contextlib
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, TypeVar

# The system may hand a signal to another thread, which does not wake a waiting main thread.
_POLL_SECONDS = 0.1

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


def wait_for(outcome: Future[T]) -> None:
    """Waits in a way that lets signal handlers run."""
    while not wait([outcome], _POLL_SECONDS).done:
        pass


class StepThread:
    """Runs jobs on another thread, for one caller at a time.

    Python handles signals only on the main thread, and not while that is inside TensorFlow. The
    other thread is also outside any scope or tape that the caller has open.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._holder: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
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
        self._jobs = queue.SimpleQueue()
        try:
            self.finish()
            name = "distdispatch-steps"
            threading.Thread(target=_serve, args=(self._jobs,), name=name, daemon=True).start()
            yield
        finally:
            self._jobs.put(None)
            self._holder = None
            self._turn.release()

    def run(self, job: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def settle() -> None:
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

        self._jobs.put(settle)
        self._last = outcome
        self.finish()
        return outcome.result()

    def finish(self) -> None:
        """Waits for the last job, which is still running after a second Ctrl-C."""
        if self._last is not None:
            wait_for(self._last)
            self._last = None


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    for job in iter(jobs.get, None):
        job()
