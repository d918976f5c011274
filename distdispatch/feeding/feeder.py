"""Batches from Python threads."""

import inspect
import itertools
import logging
import math
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any

from distdispatch.checks import whole_number
from distdispatch.feeding.producers import END, Producers
from distdispatch.feeding.rows import Slices
from distdispatch.feeding.stacking import Item, stack

_logger = logging.getLogger("distdispatch")
_GRACE_SECONDS = 2.0
_BATCHES_THAT_KERAS_KEEPS = 2


class Feeder:
    """Fills a bounded queue from Python threads and hands out items or batches.

    The threads start on `with`, or at the first item. A loop goes on where the last one broke off,
    and starts again once a source that can be read twice has ended.

    Args:
        source: An iterable, whose order is kept, or a function without arguments that every
            thread calls until it raises StopIteration.
        map_fn: Applied to each item, in the threads.
        threads: How many threads produce.
        capacity: The most items that wait or are in the making.
        batch_size: How many items to stack into a batch; `None` hands out single items.
        drop_remainder: Whether to leave out a smaller final batch.

    Raises:
        TypeError: `source` is neither an iterable nor a function, or `map_fn` is no function.
        Exception: While iterating, whatever the source or `map_fn` raised. Every item before the
            one that failed is given first, or with `batch_size` every whole batch.

    >>> with dd.Feeder(range(5), map_fn=lambda n: n * n, threads=2, batch_size=2) as feeder:
    ...     [batch.tolist() for batch in feeder]
    [[0, 1], [4, 9], [16]]
    """

    def __init__(
        self,
        source: Iterable[Item] | Callable[[], Item],
        *,
        map_fn: Callable[[Item], Item] | None = None,
        threads: int = 1,
        capacity: int = 64,
        batch_size: int | None = None,
        drop_remainder: bool = False,
    ) -> None:
        if not _is_iterable(source) and not callable(source):
            raise TypeError(f"source must be an iterable or a function; got {source!r}.")
        if inspect.isgeneratorfunction(source):
            raise TypeError("source is a generator function. Call it: Feeder(source()).")
        if map_fn is not None and not callable(map_fn):
            raise TypeError(f"map_fn must be a function of one item; got {map_fn!r}.")
        self._source: Any = source
        self._map_fn = map_fn
        self._threads = whole_number("threads", threads, least=1)
        self._capacity = whole_number("capacity", capacity, least=1)
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._drop_remainder = drop_remainder
        # Rows of arrays need no stacking: the threads index whole batches.
        self._whole_batches = isinstance(source, Slices) and not map_fn and bool(batch_size)
        self._lock = threading.RLock()
        self._current: Producers | None = None
        self._passes: list[Producers] = []
        self._stopped = False
        self._waited = 0.0
        weakref.finalize(self, _stop_all, self._passes)

    @property
    def queued(self) -> int:
        """The items that are ready. Near 0 during training means that the input is too slow."""
        unit = self._batch_size if self._whole_batches and self._batch_size else 1
        return unit * sum(run.queued for run in self._passes if not run.stopped)

    @property
    def wait_seconds(self) -> float:
        """How long consumers have waited for items, in all."""
        return self._waited

    def request_stop(self) -> None:
        """Ends the iteration, and the threads once they have finished their item."""
        with self._lock:
            self._stopped = True
            _stop_all(self._passes)

    def should_stop(self) -> bool:
        """Whether a stop was requested or a thread has failed. Slow producers can poll it."""
        return self._stopped or any(run.failed for run in self._passes)

    def join(self, timeout: float | None = None) -> None:
        """Waits for the threads to end.

        Args:
            timeout: The most seconds to wait; `None` waits for ever.

        Raises:
            TimeoutError: Some still run after `timeout` seconds. The message says where they are.
            Exception: A thread's error that no consumer has seen.
        """
        if stuck := self._wait_for_threads(timeout):
            remedy = "" if self.should_stop() else " Call request_stop() first."
            raise TimeoutError(f"After {timeout} s, {stuck}.{remedy}")

    def __enter__(self) -> "Feeder":
        self._current_pass()
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.request_stop()
        if stuck := self._wait_for_threads(_GRACE_SECONDS, raise_errors=error is None):
            _logger.warning("The Feeder has stopped, but %s.", stuck)

    def __iter__(self) -> Iterator[Item]:
        caller = sys._getframe(1)
        is_for_keras = caller.f_globals.get("__name__", "").endswith(".generator_data_adapter")
        if is_for_keras and is_restartable(self) and length_of(self) != math.inf:
            # Keras's fit keeps the first batches, and puts them before the rest in each epoch.
            is_peeking = caller.f_code.co_name == "peek_and_restore"
            return read_from(self, 0 if is_peeking else _BATCHES_THAT_KERAS_KEEPS)
        with self._lock:
            if self._current and self._current.finished and is_restartable(self):
                self._current = None
        return self._batches(self._current_pass())

    def __next__(self) -> Item:
        return next(self._batches(self._current_pass()))

    def __repr__(self) -> str:
        return f"<Feeder: {self.queued} of {self._capacity} queued, waited {self._waited:.3f} s>"

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            # Keras's fit takes no iterable but a generator, and finds those with isinstance.
            return types.GeneratorType

    def _current_pass(self) -> Producers:
        with self._lock:
            self._current = self._current or self._start_pass(0)
            return self._current

    def _start_pass(self, first_item: int) -> Producers:
        source, map_fn, capacity = self._source, self._map_fn, self._capacity
        fetch, transform = source, map_fn
        if isinstance(source, Slices):
            size = self._batch_size if self._whole_batches else None
            indices = source.indices(first_item, size)
            if size and self._drop_remainder:
                indices = (batch for batch in indices if len(batch) == size)
            fetch, capacity = indices.__next__, max(capacity // (size or 1), 1)
            transform = source.take if map_fn is None else lambda i: map_fn(source.take(i))
        elif _is_iterable(source):
            fetch = itertools.islice(source, first_item, None).__next__
        with self._lock:
            threads = 0 if self._stopped else self._threads
            ordered = _is_iterable(source)
            run = Producers(fetch, transform, ordered=ordered, threads=threads, capacity=capacity)
            self._passes[:] = [*filter(_is_needed, self._passes), run]
        return run

    def _batches(self, run: Producers) -> Iterator[Item]:
        size = None if self._whole_batches else self._batch_size
        while True:
            began = time.perf_counter()
            items: list[Item] = []
            while len(items) < (size or 1) and (item := run.get()) is not END:
                items.append(item)
            self._waited += time.perf_counter() - began
            partial = len(items) < (size or 1)
            if not items or (partial and (self._drop_remainder or run.stopped)):
                return
            yield stack(items) if size else items[0]

    def _wait_for_threads(self, timeout: float | None, raise_errors: bool = True) -> str:
        deadline = None if timeout is None else time.monotonic() + timeout
        passes = list(self._passes)
        stuck = [place for run in passes for place in run.join(deadline)]
        for run in passes if raise_errors else ():
            run.raise_unseen_error()
        return "; ".join(stuck)


def is_restartable(source: object) -> bool:
    """Whether a new loop over `source` starts from its beginning."""
    if isinstance(source, Feeder):
        return not source._stopped and is_restartable(source._source)
    return _is_iterable(source) and not isinstance(source, Iterator)


def is_seekable(source: object) -> bool:
    """Whether `read_from` can start at any batch without reading the earlier ones."""
    inner = source._source if isinstance(source, Feeder) else source
    return isinstance(inner, (Slices, list, tuple))


def outline(source: object) -> str:
    """The settings that decide which rows each batch of `source` holds."""
    if isinstance(source, Feeder):
        batching = f"batches of {source._batch_size}, drop_remainder={source._drop_remainder}"
        return f"{outline(source._source)} in {batching}"
    return source.outline if isinstance(source, Slices) else "items"


def has_order(source: object) -> bool:
    """False for a Feeder whose threads call a function."""
    return not isinstance(source, Feeder) or _is_iterable(source._source)


def length_of(source: object) -> float | None:
    """How much one loop over `source` yields: an int, `math.inf`, or None if it does not say."""
    if isinstance(source, Slices):
        return source.length
    if not isinstance(source, Feeder):
        try:
            return len(source) if isinstance(source, Sized) else None
        except TypeError:
            return None
    items = length_of(source._source) if has_order(source) else None
    if items is None or items == math.inf:
        return items
    rounded = math.floor if source._drop_remainder else math.ceil
    return rounded(items / (source._batch_size or 1))


def read_from(source: Iterable[Item], start: int) -> Iterator[Item]:
    """Yields what `source` yields from its `start`-th batch on, without disturbing other loops."""
    if isinstance(source, Slices):
        yield from map(source.take, source.indices(start, None))
    elif isinstance(source, Feeder) and is_restartable(source):
        with source._lock:
            run = source._current
            if start or run is None or run.taken:
                run = source._start_pass(start * (source._batch_size or 1))
            else:
                source._current = None  # Takes over the threads that `with` started.
        try:
            yield from source._batches(run)
        finally:
            run.stop()
    else:
        yield from itertools.islice(source, start, None)


def _is_iterable(source: object) -> bool:
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def _is_needed(run: Producers) -> bool:
    return run.alive or not (run.stopped or run.finished)


def _stop_all(passes: list[Producers]) -> None:
    for run in passes:
        run.stop()
