"""Threads that fill a bounded queue, and keep the source's order."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

from distdispatch.feeding.stacking import Item

END = object()


class Producers:
    """One pass over a source. The threads hold no reference to their Feeder, so it can be freed.

    Args:
        fetch: Returns the next item, or raises StopIteration.
        transform: Applied to each item, in parallel.
        ordered: Whether threads call `fetch` one at a time, which gives the items an order.
        threads: How many threads to start.
        capacity: The most items that wait or are being made.
    """

    def __init__(
        self,
        fetch: Callable[[], Item],
        transform: Callable[[Item], Item] | None,
        *,
        ordered: bool,
        threads: int,
        capacity: int,
    ) -> None:
        self._fetch = fetch
        self._transform = transform
        self._fetch_lock = threading.Lock() if ordered else None
        lock = threading.RLock()  # The garbage collector may call stop() while it is held.
        self._has_room = threading.Condition(lock)
        self._has_item = threading.Condition(lock)
        self._room = capacity
        self._ready: dict[int, Item] = {}
        self._tickets = 0
        self._running = threads
        self._source_ended = False
        self._error: BaseException | None = None
        self._failed_ticket = 0
        self._error_was_raised = False
        self.taken = 0
        self.stopped = False
        self.finished = False
        self._threads = [
            threading.Thread(target=self._run, name=f"feeder-{number}", daemon=True)
            for number in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def queued(self) -> int:
        return len(self._ready)

    @property
    def failed(self) -> bool:
        return self._error is not None

    @property
    def alive(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def get(self) -> Item:
        """Returns the next item, or END. Raises a thread's error, after the items before it."""
        with self._has_item:
            while not self.stopped:
                if self.taken in self._ready:
                    self.taken += 1
                    self._room += 1
                    self._has_room.notify()
                    return self._ready.pop(self.taken - 1)
                is_due = self._error is not None and self._failed_ticket <= self.taken
                if is_due or not self._running:
                    break
                self._has_item.wait()
            if self._error is not None:
                self._error_was_raised = True
                raise self._error
            self.finished = not self.stopped
            return END

    def stop(self) -> None:
        with self._has_item:
            self.stopped = True
            self._wake_everyone()

    def join(self, deadline: float | None) -> list[str]:
        """Waits for the threads, and returns where each one that is still running is."""
        others = [t for t in self._threads if t is not threading.current_thread()]
        for thread in others:
            thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        frames = sys._current_frames()
        stuck = []
        for thread in others:
            if thread.is_alive() and thread.ident in frames:
                stack = traceback.extract_stack(frames[thread.ident])
                theirs = [f for f in stack if f.filename not in (__file__, threading.__file__)]
                places = [f"{f.name} ({f.filename}:{f.lineno})" for f in theirs]
                stuck.append(
                    f"{thread.name} is in {' > '.join(places) or 'a wait for another thread'}"
                )
        return stuck

    def raise_unseen_error(self) -> None:
        if self._error is not None and not self._error_was_raised:
            self._error_was_raised = True
            raise self._error

    def _run(self) -> None:
        try:
            while self._reserve() and self._produce():
                pass
        finally:
            with self._has_item:
                self._running -= 1
                self._wake_everyone()

    def _reserve(self) -> bool:
        """Reserves room in the queue first, so that items being made count against its capacity."""
        with self._has_room:
            while not (self.stopped or self.failed or self._source_ended):
                if self._room:
                    self._room -= 1
                    return True
                self._has_room.wait()
            return False

    def _produce(self) -> bool:
        """Makes one item, and returns whether there may be more."""
        ticket = None
        try:
            if self._fetch_lock is None:
                item = self._fetch()
            else:
                with self._fetch_lock:
                    ticket, self._tickets = self._tickets, self._tickets + 1
                    item = self._fetch_unless_ended()
            item = self._transformed(item)
        except StopIteration:
            with self._has_room:
                self._room += 1
            return False
        except BaseException as error:
            self._fail(error, ticket or 0)  # Unordered items have no ticket: fail at once.
            return False
        with self._has_item:
            if ticket is None:
                ticket, self._tickets = self._tickets, self._tickets + 1
            self._ready[ticket] = item
            self._has_item.notify_all()
        return True

    def _fetch_unless_ended(self) -> Item:
        if self.stopped or self._source_ended:
            raise StopIteration
        try:
            return self._fetch()
        except BaseException:
            self._source_ended = True
            raise

    def _transformed(self, item: Item) -> Item:
        try:
            return item if self._transform is None else self._transform(item)
        except StopIteration as error:
            raise RuntimeError("map_fn raised StopIteration; only a source may.") from error

    def _fail(self, error: BaseException, ticket: int) -> None:
        """Keeps the error of the earliest item, whichever thread failed first."""
        with self._has_item:
            if self._error is None or ticket < self._failed_ticket:
                self._error, self._failed_ticket = error, ticket

    def _wake_everyone(self) -> None:
        self._has_room.notify_all()
        self._has_item.notify_all()
