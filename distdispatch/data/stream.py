"""A place in a source of batches: it can be advanced, saved and restored."""

import abc
import collections
import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from distdispatch.data.reading import Read, ReadingThread
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch, LocalBatches, Specs
from distdispatch.engines.tracing import specs_of

_logger = logging.getLogger("distdispatch")
SKIPS = "is read again from its start on resume, which is exact only if it repeats its batches"
_POLL_SECONDS = 0.05
# A source that is only slow finishes its step, and a second Ctrl-C still finds `train` running.
_GRACE_SECONDS = 1.0

Source: TypeAlias = tf.data.Dataset | keras.utils.PyDataset | Iterable[Batch]
State: TypeAlias = dict[str, Any]  # JSON
IsCancelled: TypeAlias = Callable[[], bool]


class Cancelled(Exception):
    """The caller gave up waiting for a batch. A later `next` hands that batch out."""


class Stream(abc.ABC):
    """Batches as tensors on the host, for one consumer at a time.

    Attributes:
        label: Names the source in messages.
        repeats: Whether the source starts again when it ends.
        may_block: Whether the source runs Python code, which may wait for ever. Only `next` can
            give up such a wait; a read in a graph cannot.
        signature: The specs of every batch, where the source states them.
        taken: The batches handed out so far, less those that were put back.
    """

    signature: Specs = None

    def __init__(self, label: str, repeats: bool, may_block: bool) -> None:
        self.label = label
        self.may_block = may_block
        self.repeats = repeats
        self.taken = 0

    @property
    @abc.abstractmethod
    def length(self) -> float | None:
        """The batches in one pass: an int, `math.inf` if it never ends, or None if unknown."""

    @property
    @abc.abstractmethod
    def has_waiting(self) -> bool:
        """Whether batches are held on the host: requested, peeked at or put back."""

    @abc.abstractmethod
    def request(self, count: int = 1) -> None:
        """Starts reading the next `count` batches, if the source runs Python code."""

    @abc.abstractmethod
    def next(self, cancelled: IsCancelled | None = None) -> Batch:
        """Returns the next batch, or None at the end.

        Raises:
            Cancelled: `cancelled()` turned true, and the source stayed busy for a second more.
        """

    @abc.abstractmethod
    def put_back(self, batch: Batch) -> None:
        """Takes back the batch that was handed out last, flat or not."""

    @abc.abstractmethod
    def peek_signature(self, cancelled: IsCancelled | None = None) -> Specs:
        """Returns the specs of a batch without taking it, or None at the end."""

    @abc.abstractmethod
    def caveat(self) -> str | None:
        """Says why a resume may not be exact, if it may not."""

    @abc.abstractmethod
    def save(self) -> tuple[State, bytes | None]:
        """Returns the place after `taken` batches. Never waits for the source."""

    @abc.abstractmethod
    def restore(self, state: State, position: bytes | None) -> None:
        """Goes to a saved place."""

    def remaining(self) -> float | None:
        """How many batches are sure to come, or None if only reading can tell."""
        return None

    def shuffles(self) -> list[tf.data.Dataset]:
        """The tf.data shuffles whose epochs it shares with any other reader of its source."""
        return []


class SourceStream(Stream):
    """Reads one source, and holds the batches that are read but not handed out."""

    def __init__(self, label: str, repeats: bool, may_block: bool) -> None:
        super().__init__(label, repeats, may_block)
        self._subject = f"A batch of {label[0].lower()}{label[1:]}"
        self._waiting: collections.deque[Batch | Read[Batch]] = collections.deque()
        self._thread: ReadingThread | None = None

    @abc.abstractmethod
    def _read(self) -> Batch:
        """Returns the source's next batch, or None at its end."""

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def request(self, count: int = 1) -> None:
        while self.may_block and len(self._waiting) < count:
            self._start_read()

    def next(self, cancelled: IsCancelled | None = None) -> Batch:
        return self._take(cancelled)

    def put_back(self, batch: Batch) -> None:
        self._waiting.appendleft(batch)
        self.taken -= 1

    def peek_signature(self, cancelled: IsCancelled | None = None) -> Specs:
        if self.signature is not None:
            return self.signature
        batch = self.next(cancelled)
        if batch is None:
            return None
        self.put_back(batch)
        return specs_of(batch)

    def _is_slow(self) -> bool:
        """Whether the next read may take so long that a caller would give it up."""
        return self.may_block

    def _start_read(self) -> None:
        self._thread = self._thread or ReadingThread()
        self._waiting.append(self._thread.start(self._read))

    def _take(self, cancelled: IsCancelled | None) -> Batch:
        if cancelled is not None and not self._waiting and self._is_slow():
            self._start_read()
        batch = self._first_waiting(cancelled) if self._waiting else self._read()
        if batch is not None:
            self.taken += 1
        return batch

    def _first_waiting(self, cancelled: IsCancelled | None) -> Batch:
        first = self._waiting[0]
        if not isinstance(first, Read):
            return self._waiting.popleft()
        deadline = math.inf
        while not first.done.wait(_POLL_SECONDS):
            if cancelled is not None and cancelled():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() >= deadline:
                raise Cancelled(f"{self.label} has not given its next batch yet.")
        self._waiting.popleft()
        return first.result()

    def _batches_ahead(self) -> int | None:
        """How far the source is past `taken`, or None while a read has not given a batch."""
        reads = [read for read in self._waiting if isinstance(read, Read)]
        return len(self._waiting) if all(read.has_value for read in reads) else None

    def _forget_waiting(self) -> None:
        for read in self._waiting:
            if isinstance(read, Read):
                read.done.wait()  # The reading thread must let go of the source first.
        self._waiting.clear()

    def _report_change(self) -> None:
        _logger.warning("%s has changed, so it is skipped forward by count.", self.label)

    def _empty(self) -> ValueError:
        return ValueError(f"{self.label} is empty. Give it at least one batch.")

    def _cannot_restart(self) -> ValueError:
        return ValueError(
            f"{self.label} has ended and cannot be restarted. Pass a dataset, a list or another "
            'source that can be read again, or set when_exhausted to "drop" or "stop".'
        )


class ShardedStream(Stream):
    """This worker's own shard of the data. A batch of it holds one batch for each local replica."""

    def __init__(self, inner: Stream, local_replicas: int) -> None:
        super().__init__(inner.label, inner.repeats, inner.may_block)
        self._inner = inner
        self._local_replicas = local_replicas
        self._filler: Batch = None

    @property
    def length(self) -> float | None:
        length = self._inner.length
        if length is None or length == math.inf:
            return length
        return math.ceil(length / self._local_replicas)

    @property
    def has_waiting(self) -> bool:
        return self._inner.has_waiting

    def request(self, count: int = 1) -> None:
        self._inner.request(count * self._local_replicas)

    def next(self, cancelled: IsCancelled | None = None) -> LocalBatches | None:
        parts: list[Batch] = []
        try:
            while len(parts) < self._local_replicas:
                if (part := self._inner.next(cancelled)) is None:
                    break
                parts.append(part)
        except BaseException:
            self._put_back_parts(parts)
            raise
        if not parts:
            return None
        self._filler = parts[0]
        self.taken += 1
        if len(parts) < self._local_replicas:
            parts += self.nothing()[len(parts) :]
        return LocalBatches(parts)

    def put_back(self, batch: Batch) -> None:
        self.taken -= 1
        # The last batch of a shard may have been filled up with empty parts.
        real = self._inner.taken - self.taken * self._local_replicas
        self._put_back_parts(list(batch[:real]))

    def nothing(self) -> LocalBatches:
        """Empty batches, with which a worker that has finished keeps the others company."""
        with batches.on_host():
            return LocalBatches([batches.without_rows(self._filler)] * self._local_replicas)

    def peek_signature(self, cancelled: IsCancelled | None = None) -> LocalBatches | None:
        signature = self._inner.peek_signature(cancelled)
        return None if signature is None else LocalBatches([signature] * self._local_replicas)

    def caveat(self) -> str | None:
        return self._inner.caveat()

    def shuffles(self) -> list[tf.data.Dataset]:
        return self._inner.shuffles()

    def save(self) -> tuple[State, bytes | None]:
        return self._inner.save()

    def restore(self, state: State, position: bytes | None) -> None:
        self._inner.restore(state, position)
        self.taken = math.ceil(self._inner.taken / self._local_replicas)

    def _put_back_parts(self, parts: list[Batch]) -> None:
        for part in reversed(parts):
            self._inner.put_back(part)
