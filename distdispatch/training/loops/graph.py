"""Consecutive steps inside the graph, for a few entries that all read from tf.data."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

import numpy as np
import tensorflow as tf

from distdispatch.data.dataset_stream import DatasetStream, states_shapes
from distdispatch.devices.batches import on_host
from distdispatch.engines import switch
from distdispatch.engines.tracing import Trace, tensors_in
from distdispatch.policies.picker import Picker
from distdispatch.step import outcome
from distdispatch.step.context import Context
from distdispatch.step.entry import Work
from distdispatch.step.memory import OutOfMemoryError
from distdispatch.step.step import Step
from distdispatch.training.loops.profiling import named_step
from distdispatch.training.loops.span import Loop, Source, Span
from distdispatch.training.loops.timing import Timing

# A switch visits every branch, if only to skip it, so past so many the host is faster.
_MOST_BRANCHES = 12
_MOST_STEPS_PER_CALL = 1024
_SECONDS_PER_CALL = 0.2  # The progress bar learns of steps only when a call returns.

_Ran = tuple[tf.Tensor, tf.Tensor]  # A step's outcome, and when its batch had come.


class GraphLoop:
    """Takes a span's picks as a tensor, and reads, switches and trains inside the graph.

    Args:
        host: Runs the steps that this loop declines.
    """

    def __init__(
        self, sources: Mapping[int, Source], step: Step, picker: Picker, host: Loop
    ) -> None:
        self._step, self._picker, self._host = step, picker, host
        self._entries = {index: entry for index, (entry, _) in sources.items()}
        self._streams = {i: stream for i, (_, stream) in sources.items() if states_shapes(stream)}
        self._all_repeat = all(stream.remaining() == math.inf for stream in self._streams.values())
        self._updates = {i: not entry.task.runs_own_step() for i, entry in self._entries.items()}
        self._untried = set(sources)
        self._steps_per_call = 1
        self._has_clock = True
        with on_host():
            self._stopping = tf.Variable(False, trainable=False)
            self._done = tf.Variable(0, trainable=False)
            # When each step began, had its batch, and ended.
            moments = tf.zeros([_MOST_STEPS_PER_CALL, 3], tf.float64)
            self._moments = tf.Variable(moments, trainable=False)

    @staticmethod
    def can_run(sources: Mapping[int, Source], context: Context) -> bool:
        """A read inside the graph cannot be given up, so no source may run Python code."""
        streams = [stream for _, stream in sources.values()]
        return (
            context.options.engine == "graph"
            and context.options.picks_per_step == 1
            and not context.replicas.in_cluster
            and len(sources) <= _MOST_BRANCHES
            and not any(entry.micro_batch for entry, _ in sources.values())
            and all(states_shapes(s) and not s.may_block for s in streams)
            and all(stream.remaining() is not None for stream in streams)
        )

    def set_stopping(self, stopping: bool) -> None:
        self._host.set_stopping(stopping)
        with tf.init_scope(), on_host():  # A signal can arrive while a callback is tracing.
            self._stopping.assign(stopping)

    def run(self, span: Span) -> None:
        if any(stream.has_waiting for stream in self._streams.values()):
            return self._host.run(span)
        self._check_clock()
        is_new = "_loop" not in vars(self)
        trace, outcomes = self._loop
        most = 1 if span.is_profiled else self._steps_per_call  # Only a call can have a name.
        wanted = self._picker.picks(span.start, min(span.stop - span.start, most))
        # An entry's first step may not fit. It begins a call, so that it can be undone.
        wanted = wanted[: next((i for i, p in enumerate(wanted) if i and p in self._untried), None)]
        picks = wanted[: self._steps_with_data(wanted)]
        first = [self._work(int(wanted[0]))]
        with on_host():
            before = self._step.snapshots(first)
        failure, began = None, time.perf_counter()
        span.is_sound = False
        name = named_step([span.names[wanted[0]]], span.start) if span.is_profiled else None
        with on_host(), name or contextlib.nullcontext():
            try:
                trace.run_flat([tf.constant(picks)])
            except tf.errors.OpError as error:
                failure = error
            # The results are in variables, so the finished steps are known even after an error.
            done, finished = int(self._done.numpy()), outcomes.numpy()
        span.is_sound = failure is None
        seconds = time.perf_counter() - began
        is_new |= wanted[0] in self._untried
        span.timings += self._timings(picks[:done].tolist(), seconds, is_new)
        pace = done * _SECONDS_PER_CALL / seconds
        self._steps_per_call = int(np.clip(pace, 1, _MOST_STEPS_PER_CALL))
        self._step.count(sum(self._updates[pick] for pick in picks[:done].tolist()))
        for pick, result in zip(picks[:done].tolist(), finished, strict=False):
            self._streams[pick].taken += 1
            self._untried.discard(pick)
            span.add([pick], [result])
        if isinstance(failure, tf.errors.ResourceExhaustedError):
            works = [self._work(pick := int(picks[done]))]
            with on_host():
                span.is_sound = self._step.undo(works, {} if done else before)
            self.rewind([self._streams[pick]])
            raise OutOfMemoryError(works, span.is_sound) from failure
        if failure:
            self._explain(failure, int(picks[min(done, len(picks) - 1)]))
        if done < len(picks):
            span.was_stopped = True
        elif done < len(wanted):
            span.exhausted = int(wanted[done])

    def rewind(self, streams: Iterable[DatasetStream] | None = None) -> None:
        """Reads these streams again from where they stand. By default, those that hold batches."""
        for stream in streams or [s for s in self._streams.values() if s.has_waiting]:
            stream.rewind()
            vars(self).pop("_loop", None)  # It reads from the iterator that has been dropped.

    def _check_clock(self) -> None:
        """Under op determinism, which may be enabled at any time, no op may tell the time."""
        if self._has_clock:
            try:
                with on_host():
                    tf.timestamp()
            except tf.errors.FailedPreconditionError:
                self._has_clock = False
                vars(self).pop("_loop", None)

    def _now(self, after: object) -> tf.Tensor:
        with tf.control_dependencies(tensors_in(after)):
            return tf.timestamp() if self._has_clock else tf.zeros([], tf.float64)

    def _timings(self, picks: list[int], seconds: float, is_new: bool) -> list[Timing]:
        """Takes the steps of a call that took `seconds`. `is_new` leaves out the first."""
        if not self._has_clock:
            return [] if is_new else [(pick, seconds / len(picks), None) for pick in picks]
        with on_host():
            # The clock is the calendar's, which may be set back.
            waits, steps = np.diff(self._moments.numpy()[: len(picks)]).clip(0).T.tolist()
        return list(zip(picks, steps, waits, strict=True))[is_new:]

    def _work(self, pick: int) -> Work:
        """Stands for a pick whose batch is read inside the graph."""
        specs = self._streams[pick].signature
        return Work(self._entries[pick].stated(specs), specs, is_largest=pick in self._untried)

    def _steps_with_data(self, picks: np.ndarray) -> int:
        if self._all_repeat:
            return len(picks)
        left = {stream: stream.remaining() or 0 for stream in self._streams.values()}
        for count, stream in enumerate(map(self._streams.__getitem__, picks.tolist())):
            if left[stream] <= 0:
                return count
            left[stream] -= 1
        return len(picks)

    def _explain(self, error: Exception, pick: int) -> NoReturn:
        if isinstance(error, tf.errors.OutOfRangeError):
            self._streams[pick].ended()
        self._entries[pick].blame(error)
        raise error

    @functools.cached_property
    def _loop(self) -> tuple[Trace, tf.Variable]:
        variants = {i: self._entries[i].stated(s.signature) for i, s in self._streams.items()}
        width = max(outcome.width(one.program.layout.scalars) for one in variants.values())
        with on_host():
            outcomes = tf.Variable(tf.zeros([_MOST_STEPS_PER_CALL, width]), trainable=False)
        for stream in self._streams.values():
            stream.open()

        def branch(index: int) -> _Ran:
            with on_host():
                batch = self._streams[index].next_in_graph()
                has_batch = self._now(after=batch)
                result = self._step.call_in_graph(Work(variants[index], batch))
                return tf.pad(result, [[0, width - result.shape[0]]]), has_batch

        def step(pick: tf.Tensor) -> _Ran:
            return switch.switch(pick, {i: functools.partial(branch, i) for i in variants})

        loop = functools.partial(self._repeat, step, outcomes)
        return Trace(loop, (tf.TensorSpec([None], tf.int32),)), outcomes

    def _repeat(
        self, step: Callable[[tf.Tensor], _Ran], outcomes: tf.Variable, picks: tf.Tensor
    ) -> None:
        def advance(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            began = self._now(after=done)
            with tf.control_dependencies([began]):
                result, has_batch = step(picks[done])
            if self._has_clock:
                moments = tf.stack([began, has_batch, self._now(after=result)])
                self._moments.scatter_update(tf.IndexedSlices(moments, done))
            outcomes.scatter_update(tf.IndexedSlices(result, done))
            with tf.control_dependencies([result]):
                self._done.assign(done + 1, read_value=False)
            return done + 1, tf.math.is_finite(outcome.loss_of(result))

        def goes_on(done: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
            return (done < steps) & finite & ~self._stopping

        with on_host():
            self._done.assign(0, read_value=False)
            steps = tf.size(picks)
            tf.while_loop(goes_on, advance, [0, True], parallel_iterations=1)
