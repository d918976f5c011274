"""A position in a source of batches, which can be advanced, saved and restored."""

import abc
import collections
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any, NotRequired, TypeAlias, TypedDict

import keras
import tensorflow as tf

from distdispatch.daemon import DaemonThread
from distdispatch.data.checksums import batch_checksum
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch, LocalBatches, Specs
from distdispatch.engines.tracing import specs_of

_logger = logging.getLogger("distdispatch")
_POLL_SECONDS = 0.05
# A source that is only slow finishes its step, and a second Ctrl-C still finds `train` running.
_GRACE_SECONDS = 1.0
_BATCHES_COMPARED = 8

Source: TypeAlias = tf.data.Dataset | keras.utils.PyDataset | Iterable[Batch]
IsCancelled: TypeAlias = Callable[[], bool]


class StreamState(TypedDict):
    """A position in a source. docs/formats.md explains the fields."""

    taken: int
    source: str
    checksums: list[int]
    epoch: NotRequired[int]
    offset: NotRequired[int]
    repeats: NotRequired[bool]
    first_epochs: NotRequired[list[int] | None]
    record: NotRequired[dict[str, Any]]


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
    def get_state(self) -> StreamState:
        """Returns the position after `taken` batches. Never waits for the source."""

    @abc.abstractmethod
    def set_state(self, state: StreamState) -> None:
        """Goes to a saved position, and warns if the source does not repeat its batches."""

    def remaining(self) -> float | None:
        """How many batches are sure to come, or None if only reading can tell."""
        return None


class SourceStream(Stream):
    """Reads one source, and holds the batches that are read but not handed out.

    Attributes:
        fingerprint: Changes with the source's kind, settings and length; not with its values.
    """

    fingerprint: str
    # How to make the source repeat its batches in another process, unless it is sure to.
    _remedy: str | None = None

    def __init__(self, label: str, repeats: bool, may_block: bool) -> None:
        super().__init__(label, repeats, may_block)
        self._subject = f"A batch of {label[0].lower()}{label[1:]}"
        self._waiting: collections.deque[Batch | Future[Batch]] = collections.deque()
        self._thread: DaemonThread | None = None
        # (batch's number, checksum). There are spare ones, since batches may be put back.
        self._checksums: collections.deque[tuple[int, int]] = collections.deque(maxlen=256)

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
        self._thread = self._thread or DaemonThread()
        self._waiting.append(self._thread.submit(self._read))

    def _take(self, cancelled: IsCancelled | None) -> Batch:
        if cancelled is not None and not self._waiting and self._is_slow():
            self._start_read()
        batch = self._first_waiting(cancelled) if self._waiting else self._read()
        if batch is not None:
            if self._remedy:
                self._checksums.append((self.taken, batch_checksum(batch)))
            self.taken += 1
        return batch

    def _first_waiting(self, cancelled: IsCancelled | None) -> Batch:
        first = self._waiting[0]
        if not isinstance(first, Future):
            return self._waiting.popleft()
        deadline = math.inf
        while not (first.done() or wait([first], _POLL_SECONDS).done):
            if cancelled is not None and cancelled():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if time.monotonic() >= deadline:
                raise Cancelled(f"{self.label} has not given its next batch yet.")
        self._waiting.popleft()
        assert self._thread is not None
        return self._thread.result(first)

    def _batches_ahead(self) -> int | None:
        """How far the source is past `taken`, or None while a read has not given a batch."""
        for read in self._reads():
            if not read.done() or read.exception() or read.result() is None:
                return None
        return len(self._waiting)

    def _forget_waiting(self) -> None:
        wait(self._reads())  # The reading thread must let go of the source first.
        self._waiting.clear()

    def _reads(self) -> list[Future[Batch]]:
        return [read for read in self._waiting if isinstance(read, Future)]

    def _last_checksums(self, most: int = _BATCHES_COMPARED) -> list[int]:
        """Returns those of the last batches taken, or none if a graph has read them."""
        known = dict(self._checksums)
        start, least = self.taken, self.taken - min(most, _BATCHES_COMPARED)
        while start > least and start - 1 in known:
            start -= 1
        return [known[number] for number in range(start, self.taken)]

    def _expect(self, checksums: list[int], taken: int) -> None:
        """Notes the saved checksums of the batches before number `taken`."""
        self._checksums.clear()
        self._checksums.extend(enumerate(checksums, taken - len(checksums)))
        if self._remedy and taken and not checksums:
            _logger.warning(
                "%s may give other batches than before the checkpoint, which has none to compare "
                "with. %s",
                self.label,
                self._remedy,
            )

    def _compare(self, replayed: Iterable[Batch], checksums: list[int]) -> None:
        if list(map(batch_checksum, replayed)) != checksums:
            _logger.warning(
                "%s gives other batches than before the checkpoint, so the run goes on with other "
                "batches than an unbroken one. %s",
                self.label,
                self._remedy,
            )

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

    def __init__(self, inner: SourceStream, local_replicas: int) -> None:
        super().__init__(inner.label, inner.repeats, inner.may_block)
        self.inner = inner
        self._local_replicas = local_replicas
        self._filler: Batch = None

    @property
    def length(self) -> float | None:
        length = self.inner.length
        if length is None or length == math.inf:
            return length
        return math.ceil(length / self._local_replicas)

    @property
    def has_waiting(self) -> bool:
        return self.inner.has_waiting

    def request(self, count: int = 1) -> None:
        self.inner.request(count * self._local_replicas)

    def next(self, cancelled: IsCancelled | None = None) -> LocalBatches | None:
        parts: list[Batch] = []
        try:
            while len(parts) < self._local_replicas:
                if (part := self.inner.next(cancelled)) is None:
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
        real = self.inner.taken - self.taken * self._local_replicas
        self._put_back_parts(list(batch[:real]))

    def nothing(self) -> LocalBatches:
        """Returns empty batches, so that a worker whose shard has ended can join collectives."""
        with batches.on_host():
            return LocalBatches([batches.without_rows(self._filler)] * self._local_replicas)

    def peek_signature(self, cancelled: IsCancelled | None = None) -> LocalBatches | None:
        signature = self.inner.peek_signature(cancelled)
        return None if signature is None else LocalBatches([signature] * self._local_replicas)

    def get_state(self) -> StreamState:
        return self.inner.get_state()

    def set_state(self, state: StreamState) -> None:
        self.inner.set_state(state)
        self.taken = math.ceil(self.inner.taken / self._local_replicas)

    def _put_back_parts(self, parts: list[Batch]) -> None:
        for part in reversed(parts):
            self.inner.put_back(part)
