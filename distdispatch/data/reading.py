"""Reads on a thread of their own, so that nobody has to wait for a source that is blocked."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Read(Generic[T]):
    """A call that has been handed to a `ReadingThread`."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self.has_value = False
        self._error: BaseException | None = None
        self.done = threading.Event()

    def run(self) -> None:
        try:
            self._value = self._function()
            self.has_value = self._value is not None
        except BaseException as error:
            self._error = error
        self.done.set()

    def result(self) -> T:
        """Returns what the finished call returned, or raises what it raised."""
        if self._error is not None:
            raise self._error
        return self._value


class ReadingThread:
    """Runs calls in order. Unlike an executor's, its thread does not hold up the program's exit."""

    def __init__(self) -> None:
        self._reads: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._reads,), name="reader", daemon=True).start()
        weakref.finalize(self, self._reads.put, None)

    def start(self, function: Callable[[], T]) -> Read[T]:
        read = Read(function)
        self._reads.put(read)
        return read


def _serve(reads: "queue.SimpleQueue[Read | None]") -> None:
    while (read := reads.get()) is not None:
        read.run()
        del read  # It refers to its stream, which could then never be freed.
