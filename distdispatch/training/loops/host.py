"""Consecutive steps, driven from Python."""

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from distdispatch.data.dataset_stream import states_shapes
from distdispatch.data.stream import Cancelled, ShardedStream
from distdispatch.devices.batches import Batch, on_host
from distdispatch.devices.cluster.messages import Exchange, fingerprint
from distdispatch.engines.py_function import PyFunctionEngine
from distdispatch.engines.sums import Sums
from distdispatch.engines.tracing import Trace
from distdispatch.policies.picker import Picker
from distdispatch.step.launcher import Ready
from distdispatch.step.several import SeveralPicks
from distdispatch.training.loops.span import Entry, Span

# In place of the entry whose source has ended: all have a batch, or a wait for one was given up.
_NONE_ENDED, _GAVE_UP = -2, -1


class HostLoop:
    """Picks, reads the batches and calls the traced stages, all in Python.

    On GPUs a step's outcome is read while the next step is fetched, copied and launched.

    Args:
        engine: Carries each step through a py_function. Without one, all entries are traced first.
        several: Runs the steps that have more than one pick.
    """

    def __init__(
        self,
        entries: Mapping[int, Entry],
        picker: Picker,
        exchange: Exchange,
        sums: Sums,
        engine: PyFunctionEngine | None,
        several: SeveralPicks | None,
    ) -> None:
        self._entries, self._picker, self._exchange = entries, picker, exchange
        self._sums, self._replicas = sums, sums.replicas
        self._engine, self._several = engine, several
        self._stopping = False
        self._needs_tracing = engine is None
        self._reads_ahead = any(entry.stream.may_block for entry in entries.values())
        self._reader = ThreadPoolExecutor(1, "distdispatch-outcomes")
        self._unread: collections.deque[tuple[int, Callable[[], np.ndarray]]] = collections.deque()
        self._fingerprints: dict[str, int] = {}

    def set_stopping(self, stopping: bool) -> None:
        self._stopping = stopping

    def run(self, span: Span) -> None:
        advance = functools.partial(self._advance, span)

        def advance_on_host() -> bool:
            with on_host():  # On a py_function's thread, ops without a device land on GPU:0.
                return advance()

        try:
            if self._needs_tracing:
                with contextlib.suppress(Cancelled):  # The first step then stops the span.
                    self._trace_all()
            if self._engine:
                self._engine.repeat(advance_on_host if self._replicas.on_gpus else advance)
            else:
                with on_host():
                    while advance():
                        pass
        except Exception as error:
            self._exchange.blame_peers(error)
            raise
        finally:
            self._finish(span, leave=0)
        # On a cluster, the first batch of each source in this span.
        self._exchange.require_same_batches(self._fingerprints)
        self._fingerprints.clear()

    def _advance(self, span: Span) -> bool:
        in_cluster = self._replicas.in_cluster
        if self._stopping and not in_cluster:
            span.was_stopped = True
            return False
        number = span.step + len(self._unread)
        picks = self._picker.picks_at(number)
        batches: list[Batch] = []
        try:
            ended = self._fetch(picks, batches)
            if in_cluster:
                ended = self._agree(span, number, picks, batches, ended)
            ready = list(map(self._ready, picks, batches)) if ended == _NONE_ENDED else None
        except BaseException:
            self._put_back(picks, batches)
            raise
        if ready is None:
            self._put_back(picks, batches)
            span.was_stopped |= ended == _GAVE_UP
            span.exhausted = None if span.was_stopped else ended
            return False
        is_last = number + 1 == span.stop or span.was_stopped
        if self._reads_ahead and not is_last:
            self._request(self._picker.picks_at(number + 1))
        self._launch(span, number, picks, ready)
        return not is_last

    def _fetch(self, picks: Sequence[int], batches: list[Batch]) -> int:
        """Adds a batch for each pick, up to the entry that has none, which it returns."""
        for pick in picks:
            entry = self._entries[pick]
            read = entry.stream.next_flat if states_shapes(entry.stream) else entry.stream.next
            try:
                batch = read(self._is_stopping)
            except Cancelled:
                return _GAVE_UP
            except Exception as error:
                error.add_note(f"Raised in entry {entry.step.task.name!r}.")
                raise
            if batch is None:
                return pick
            batches.append(batch)
        return _NONE_ENDED

    def _ready(self, pick: int, batch: Batch) -> Ready:
        entry = self._entries[pick]
        try:
            if states_shapes(entry.stream):
                return entry.launcher.ready_flat(batch, entry.stream.signature)
            return entry.launcher.ready(batch)
        except Exception as error:
            entry.step.blame(error)
            raise

    def _launch(self, span: Span, number: int, picks: list[int], ready: Sequence[Ready]) -> None:
        span.is_sound = False
        if self._several:
            steps = [self._entries[pick].step for pick in picks]
            combined = self._several.run(number, steps, ready)
            span.is_sound = True
            span.add(picks, *combined)
            return
        step = self._entries[picks[0]].step
        try:
            (outcome,) = step.run(*ready[0])
        except Exception as error:
            self._exchange.blame_peers(error)
            step.blame(error)
            raise
        span.is_sound = True
        if self._replicas.on_gpus:
            # A read waits for all that was launched before it, so it is asked for at once.
            self._unread.append((picks[0], self._reader.submit(outcome.numpy).result))
            self._finish(span, leave=1)
        else:
            span.add(picks, [outcome.numpy()])

    def _finish(self, span: Span, leave: int) -> None:
        """Adds launched steps to the span, but for the last `leave`."""
        try:
            while len(self._unread) > leave:
                pick, read = self._unread.popleft()
                span.add([pick], [read()])
        except BaseException:
            span.is_sound = False
            self._unread.clear()
            raise

    def _request(self, picks: Sequence[int]) -> None:
        streams = collections.Counter(self._entries[pick].stream for pick in picks)
        for stream, count in streams.items():
            stream.request(count)

    def _put_back(self, picks: Sequence[int], batches: Sequence[Batch]) -> None:
        for pick, batch in reversed(list(zip(picks, batches, strict=False))):
            self._entries[pick].stream.put_back(batch)

    def _is_stopping(self) -> bool:
        return self._stopping

    def _agree(
        self, span: Span, number: int, picks: Sequence[int], batches: Sequence[Batch], ended: int
    ) -> int:
        """Tells the other workers what this one is about to do. Returns `ended` for them all."""
        for pick, batch in zip(picks, batches, strict=False):
            stream = self._entries[pick].stream
            if stream.label not in self._fingerprints and not isinstance(stream, ShardedStream):
                self._fingerprints[stream.label] = fingerprint(batch)
        checksum = zlib.crc32(np.array(picks, np.int32).tobytes()) >> 1
        mine = tf.constant([self._stopping, ended, checksum], tf.int32)
        stops, ends, checksums = self._everyones(mine).numpy().T
        if (checksums != checksum).any():
            names = ", ".join(repr(self._picker.names[pick]) for pick in picks)
            raise RuntimeError(
                f"The workers picked different entries at step {number}; this one picked "
                f"{names}. A policy must depend on its arguments alone."
            )
        span.was_stopped = bool(stops.any())
        if ends.max() != _NONE_ENDED:
            self._fingerprints.clear()  # The workers may have read different numbers of batches.
        return int(ends.max())

    @functools.cached_property
    def _everyones(self) -> Trace:
        copies = len(self._replicas.ids)
        return Trace(lambda row: self._sums.table([row] * copies), (tf.TensorSpec([3], tf.int32),))

    def _trace_all(self) -> None:
        for entry in self._entries.values():
            with entry.step.blamed():
                if (signature := entry.stream.peek_signature(self._is_stopping)) is not None:
                    entry.launcher.trace(signature, is_stated=states_shapes(entry.stream))
        self._needs_tracing = False
