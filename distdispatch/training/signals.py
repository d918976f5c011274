"""Lets Ctrl-C and SIGTERM end a run between two steps."""

import contextlib
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

# The system may hand a signal to another thread, which does not wake a waiting main thread.
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def catching_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Reports the first Ctrl-C and every SIGTERM. A second Ctrl-C interrupts at once."""
    presses: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and presses:
            raise KeyboardInterrupt
        presses.extend([number] * (number == signal.SIGINT))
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


@contextlib.contextmanager
def step_thread() -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Yields a function that runs a job on another thread and waits for it.

    Python handles signals only on the main thread, and not while that is inside TensorFlow. The
    other thread is also outside any scope or tape that the caller has open.
    """
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        for job, outcome in iter(jobs.get, None):
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

    def run(job: Callable[[], Any]) -> Any:
        outcome: Future[Any] = Future()
        jobs.put((job, outcome))
        while not wait([outcome], _POLL_SECONDS).done:
            pass
        return outcome.result()

    threading.Thread(target=serve, name="distdispatch-steps", daemon=True).start()
    try:
        yield run
    finally:
        jobs.put(None)
