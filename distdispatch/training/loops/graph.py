"""Consecutive steps inside the graph, for a few entries that all read from tf.data."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

import numpy as np
import tensorflow as tf

from distdispatch.data.dataset_stream import states_shapes
from distdispatch.devices.batches import on_host
from distdispatch.engines import switch
from distdispatch.engines.sums import Sums
from distdispatch.engines.tracing import Trace
from distdispatch.policies.picker import Picker
from distdispatch.step import outcome, shards
from distdispatch.step.stages import Stages
from distdispatch.training.loops import cpu_switch
from distdispatch.training.loops.span import Entry, Loop, Span

# An ordinary switch visits the dead ops of every branch, so past a few the host is faster.
_MOST_BRANCHES = {False: 4, True: 12}
_MOST_STEPS_PER_CALL = 1024
_SECONDS_PER_CALL = 0.2  # The progress bar learns of steps only when a call returns.


class GraphLoop:
    """Takes a span's picks as a tensor, and reads, switches and trains inside the graph.

    Args:
        host: Runs the steps that this loop declines.
    """

    def __init__(
        self, entries: Mapping[int, Entry], picker: Picker, sums: Sums, host: Loop
    ) -> None:
        self._entries, self._picker, self._sums, self._host = entries, picker, sums, host
        self._streams = {i: e.stream for i, e in entries.items() if states_shapes(e.stream)}
        self._all_repeat = all(entry.stream.remaining() == math.inf for entry in entries.values())
        self._steps_per_call = 1
        with on_host():
            self._stopping = tf.Variable(False, trainable=False)
            self._done = tf.Variable(0, trainable=False)

    @staticmethod
    def can_run(entries: Mapping[int, Entry], sums: Sums, jit_compile: bool) -> bool:
        """A read inside the graph cannot be given up, so no source may run Python code."""
        streams = [entry.stream for entry in entries.values()]
        return (
            not sums.replicas.in_cluster
            and len(entries) <= _MOST_BRANCHES[jit_compile]
            and all(states_shapes(s) and not s.may_block for s in streams)
            and all(stream.remaining() is not None for stream in streams)
        )

    def set_stopping(self, stopping: bool) -> None:
        self._host.set_stopping(stopping)
        with tf.init_scope(), on_host():  # A signal can arrive while a callback is tracing.
            self._stopping.assign(stopping)

    def run(self, span: Span) -> None:
        is_waiting = any(stream.has_waiting for stream in self._streams.values())
        if is_waiting or any(stages.uses_strategy for stages in self._stages.values()):
            return self._host.run(span)
        trace, outcomes = self._loop
        wanted = self._picker.picks(span.start, min(span.stop - span.start, self._steps_per_call))
        picks = wanted[: self._steps_with_data(wanted)]
        failure, began = None, time.perf_counter()
        span.is_sound = False
        with on_host():
            try:
                trace.run_flat([tf.constant(picks)])
            except tf.errors.OpError as error:
                failure = error
            # The results are in variables, so the finished steps are known even after an error.
            done, finished = int(self._done.numpy()), outcomes.numpy()
        span.is_sound = failure is None
        pace = done * _SECONDS_PER_CALL / (time.perf_counter() - began)
        self._steps_per_call = int(np.clip(pace, 1, _MOST_STEPS_PER_CALL))
        for pick, result in zip(picks[:done].tolist(), finished, strict=False):
            self._streams[pick].taken += 1
            span.add([pick], [result])
        if failure:
            self._explain(failure, int(picks[min(done, len(picks) - 1)]))
        if done < len(picks):
            span.was_stopped = True
        elif done < len(wanted):
            span.exhausted = int(wanted[done])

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
        self._entries[pick].step.blame(error)
        raise error

    @functools.cached_property
    def _stages(self) -> dict[int, Stages]:
        stages = {}
        for index, entry in self._entries.items():
            with entry.step.announced(), entry.step.blamed():
                specs = shards.specs_for(entry.stream.signature, self._sums)
                stages[index] = entry.step.stages(specs)
        return stages

    @functools.cached_property
    def _loop(self) -> tuple[Trace, tf.Variable]:
        width = max(outcome.width(entry.step.scalars) for entry in self._entries.values())
        with on_host():
            outcomes = tf.Variable(tf.zeros([_MOST_STEPS_PER_CALL, width]), trainable=False)
        for stream in self._streams.values():
            stream.open()

        def padded(result: tf.Tensor) -> tf.Tensor:
            missing = width - result.shape[0]
            return tf.pad(result, [[0, missing]]) if missing else result

        def step(pick: tf.Tensor) -> tf.Tensor:
            if cpu_switch.may_branch(self._stages, self._sums.replicas):
                return cpu_switch.step(pick, self._streams, self._stages, self._sums, padded)
            cases = {i: functools.partial(self._branch, i, padded) for i in self._entries}
            return switch.switch(pick, cases)

        loop = functools.partial(self._repeat, step, outcomes)
        return Trace(loop, (tf.TensorSpec([None], tf.int32),)), outcomes

    def _branch(self, index: int, padded: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        step, stream = self._entries[index].step, self._streams[index]
        with on_host(), step.blamed():
            cut = shards.cut(stream.next_in_graph(), self._sums)
            return padded(step.build(cut, is_sharded=False, in_switch=len(self._entries) > 1))

    def _repeat(
        self, step: Callable[[tf.Tensor], tf.Tensor], outcomes: tf.Variable, picks: tf.Tensor
    ) -> None:
        def advance(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            result = step(picks[done])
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
