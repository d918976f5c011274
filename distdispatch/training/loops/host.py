"""Consecutive steps, driven from Python."""

import collections
import contextlib
import functools
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from distdispatch.data.dataset_stream import states_shapes
from distdispatch.data.stream import Cancelled, IsCancelled, ShardedStream
from distdispatch.devices.batches import Batch, on_host
from distdispatch.devices.cluster.messages import Exchange, fingerprint
from distdispatch.engines.py_function import PyFunctionEngine
from distdispatch.policies.picker import Picker
from distdispatch.step.context import Context
from distdispatch.step.entry import Variant, Work
from distdispatch.step.memory import OutOfMemoryError
from distdispatch.step.step import Result, Step
from distdispatch.training.loops.profiling import named_step
from distdispatch.training.loops.span import Source, Span
from distdispatch.training.loops.timing import StepClock

# In place of the entry whose source has ended: all have a batch, or a wait for one was given up.
_NONE_ENDED, _GAVE_UP = -2, -1


class HostLoop:
    """Picks, reads the batches and runs the step, all from Python.

    Under the default engine each step runs inside a py_function. Under the graph engine all entries
    are traced first. On GPUs a step's outcome is read while the next step is fetched and launched.
    """

    def __init__(
        self,
        sources: Mapping[int, Source],
        step: Step,
        picker: Picker,
        exchange: Exchange,
        context: Context,
    ) -> None:
        self._sources, self._step, self._picker, self._exchange = sources, step, picker, exchange
        self._collectives, self._replicas = context.collectives, context.replicas
        self._needs_tracing = context.options.engine == "graph"
        self._engine = None if self._needs_tracing else PyFunctionEngine(len(self._replicas.ids))
        self._stopping = False
        self._reads_ahead = any(source.stream.may_block for source in sources.values())
        self._reader = ThreadPoolExecutor(1, "distdispatch-outcomes")
        self._unread: collections.deque[Callable[[], None]] = collections.deque()
        self._fingerprints: dict[str, int] = {}
        self._clock = StepClock()
        self._have_run: set[Variant] = set()

    def set_stopping(self, stopping: bool) -> None:
        self._stopping = stopping

    def run(self, span: Span) -> None:
        advance = functools.partial(
            self._advance_named if span.is_profiled else self._advance, span
        )
        self._clock = StepClock()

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

    def _advance_named(self, span: Span) -> bool:
        number = span.step + len(self._unread)
        with named_step([span.names[pick] for pick in self._picker.picks_at(number)], number):
            return self._advance(span)

    def _advance(self, span: Span) -> bool:
        """Does one step, and returns whether another is to follow."""
        in_cluster = self._replicas.in_cluster
        if self._stopping and not in_cluster:
            span.was_stopped = True
            return False
        number = span.step + len(self._unread)
        picks = self._picker.picks_at(number)
        batches: list[Batch] = []
        launch, reads = None, [time.perf_counter()]
        try:
            ended = self._read(picks, batches, reads)
            if in_cluster:
                ended = self._agree(span, number, picks, batches, ended)
            if ended == _NONE_ENDED:
                works = list(map(self._work, picks, batches))
                launch = self._step.prepare(works, number)
        finally:
            if launch is None:
                self._put_back(picks, batches)
        if launch is None:
            span.was_stopped |= ended == _GAVE_UP
            span.exhausted = None if span.was_stopped else ended
            return False
        is_last = number + 1 == span.stop or span.was_stopped
        if self._reads_ahead and not is_last:
            self._request(self._picker.picks_at(number + 1))
        span.is_sound = False
        try:
            result = launch()
        except OutOfMemoryError as error:
            if error.is_undone:
                self._put_back(picks, batches)
                span.is_sound = True
            raise
        span.is_sound = True
        known = len(self._have_run)
        self._have_run.update([work.variant for work in works])
        self._add(span, picks, result, reads, is_timed=len(self._have_run) == known)
        return not is_last

    def _read(self, picks: Sequence[int], batches: list[Batch], reads: list[float]) -> int:
        """Adds each pick's batch and when it came, up to the entry with none, which it returns."""
        for pick in picks:
            stream = self._sources[pick].stream
            read = stream.next_flat if states_shapes(stream) else stream.next
            try:
                batch = self._from_source(pick, read)
            except Cancelled:
                return _GAVE_UP
            if batch is None:
                return pick
            batches.append(batch)
            reads.append(time.perf_counter())
        return _NONE_ENDED

    def _from_source(self, pick: int, read: Callable[[IsCancelled], Batch]) -> Batch:
        try:
            return read(self._is_stopping)
        except Exception as error:
            error.add_note(f"Raised in entry {self._sources[pick].entry.task.name!r}.")
            raise

    def _work(self, pick: int, batch: Batch) -> Work:
        entry, stream = self._sources[pick]
        return entry.work(batch, stream.signature)

    def _add(
        self, span: Span, picks: Sequence[int], result: Result, reads: list[float], is_timed: bool
    ) -> None:
        def add(outcomes: list[np.ndarray], end: float) -> None:
            timings = self._clock.timings(picks, reads, end)
            span.add(picks, outcomes, result.gram)
            if is_timed:
                span.timings += timings

        if not self._replicas.on_gpus:
            add(*_read_all(result.tensors))
            return
        # A read waits for all that was launched before it, so it is asked for at once.
        outcomes = self._reader.submit(_read_all, result.tensors)
        self._unread.append(lambda: add(*outcomes.result()))
        self._finish(span, leave=1)

    def _finish(self, span: Span, leave: int) -> None:
        """Adds launched steps to the span, but for the last `leave`."""
        try:
            while len(self._unread) > leave:
                self._unread.popleft()()
        except BaseException:
            span.is_sound = False
            self._unread.clear()
            raise

    def _request(self, picks: Sequence[int]) -> None:
        streams = collections.Counter(self._sources[pick].stream for pick in picks)
        for stream, count in streams.items():
            stream.request(count)

    def _put_back(self, picks: Sequence[int], batches: Sequence[Batch]) -> None:
        for pick, batch in reversed(list(zip(picks, batches, strict=False))):
            self._sources[pick].stream.put_back(batch)

    def _is_stopping(self) -> bool:
        return self._stopping

    def _agree(
        self, span: Span, number: int, picks: Sequence[int], batches: Sequence[Batch], ended: int
    ) -> int:
        """Tells the other workers what this one is about to do. Returns `ended` for them all."""
        for pick, batch in zip(picks, batches, strict=False):
            stream = self._sources[pick].stream
            if stream.label not in self._fingerprints and not isinstance(stream, ShardedStream):
                self._fingerprints[stream.label] = fingerprint(batch)
        checksum = zlib.crc32(np.array(picks, np.int32).tobytes()) >> 1
        mine = [int(self._stopping), ended, checksum]
        stops, ends, checksums = np.array(
            self._collectives.table([mine] * len(self._replicas.ids))
        ).T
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

    def _trace_all(self) -> None:
        for pick, (entry, stream) in self._sources.items():
            if states_shapes(stream):
                entry.stated(stream.signature)
            elif (signature := self._from_source(pick, stream.peek_signature)) is not None:
                entry.expect(signature)
        self._needs_tracing = False


def _read_all(tensors: Sequence[tf.Tensor]) -> tuple[list[np.ndarray], float]:
    """Returns the values, and when they had come."""
    return [tensor.numpy() for tensor in tensors], time.perf_counter()
