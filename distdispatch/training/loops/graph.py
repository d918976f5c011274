"""Consecutive steps inside the graph, for a few entries that all read from tf.data."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from distdispatch.devices.replicas import Replicas, replicas_met
from distdispatch.engines import switch
from distdispatch.engines.tracing import Trace
from distdispatch.policies.picker import Picker
from distdispatch.training.data.dataset_stream import states_shapes
from distdispatch.training.loops import cpu_switch
from distdispatch.training.loops.span import Entry, Span

# An ordinary switch visits the dead ops of every branch, so past a few the host is faster.
_MOST_BRANCHES = {False: 4, True: 12}
_MOST_STEPS_PER_CALL = 1024


class GraphLoop:
    """Takes a span's picks as a tensor, and reads, switches and trains inside the graph."""

    def __init__(self, entries: Mapping[int, Entry], picker: Picker, replicas: Replicas) -> None:
        self._replicas = replicas
        self._entries: Mapping[int, Any] = entries
        self._picker = picker
        self._stopping = tf.Variable(False, trainable=False)
        self._trace: Trace | None = None
        self._sizes = {entry.stream: entry.stream.remaining() for entry in entries.values()}

    @staticmethod
    def can_run(entries: Mapping[int, Entry], replicas: Replicas, jit_compile: bool) -> bool:
        return (
            not replicas.in_cluster
            and len(entries) <= _MOST_BRANCHES[jit_compile]
            and all(
                states_shapes(e.stream) and e.stream.remaining() is not None
                for e in entries.values()
            )
        )

    def set_stopping(self, stopping: bool) -> None:
        with tf.init_scope():  # A signal can arrive while a callback is tracing.
            self._stopping.assign(stopping)

    def run(self, span: Span) -> None:
        self._trace = self._trace or self._build()
        wanted = self._picker.picks(span.start, min(span.stop - span.start, _MOST_STEPS_PER_CALL))
        picks = wanted[: self._steps_with_data(wanted)]
        failure = None
        try:
            with self._replicas.one_thread_at_a_time():
                self._trace.run_flat([tf.constant(picks)])
        except tf.errors.OpError as error:
            failure = error
        # The outputs are in a variable, so the finished steps are known even after an error.
        for index, output in zip(picks.tolist(), self._outputs.numpy(), strict=False):
            entry = self._entries[index]
            if output[0] < 0:
                break
            entry.stream.taken += 1
            span.in_flight = True
            span.add(index, output, entry.step.task.name)
        done = len(span.picks)
        if failure:
            span.in_flight = True
            self._explain(failure, picks[done:])
        if done < len(picks):
            span.was_stopped = True
        elif done < len(wanted):
            span.exhausted = int(wanted[done])

    def _steps_with_data(self, picks: np.ndarray) -> int:
        if all(size == math.inf for size in self._sizes.values()):
            return len(picks)
        left: dict[Any, Any] = {stream: stream.remaining() for stream in self._sizes}
        for count, index in enumerate(picks.tolist()):
            stream = self._entries[index].stream
            if left[stream] <= 0:
                return count
            left[stream] -= 1
        return len(picks)

    def _explain(self, error: Exception, unfinished: np.ndarray) -> None:
        entry = self._entries[int(unfinished[0])]
        if isinstance(error, tf.errors.OutOfRangeError):
            entry.stream.ended()
        entry.step.blame(error)
        raise error

    def _build(self) -> Trace:
        width = 0
        for entry in self._entries.values():
            with entry.step.blamed():
                width = max(width, 1 + len(entry.step.prepare(entry.stream.signature).scalars))
            entry.stream.open()
        self._outputs = tf.Variable(tf.zeros([_MOST_STEPS_PER_CALL, width]), trainable=False)
        if cpu_switch.may_branch(self._entries):
            try:
                trace = self._loop(
                    lambda pick: cpu_switch.step(pick, self._entries, self._replicas, self._padded)
                )
                # Placing fails if an entry uses, say, a lookup table on another device.
                trace.run_flat([tf.zeros([0], tf.int32)])
                return trace
            except tf.errors.InvalidArgumentError:
                pass
            except RuntimeError as error:
                if not replicas_met(error):
                    raise
        return self._loop(self._step_across_devices)

    def _step_across_devices(self, pick: tf.Tensor) -> tf.Tensor:
        def branch(entry: Any) -> tf.Tensor:
            with entry.step.blamed():
                batch = entry.stream.next_in_graph()
                return self._padded(entry.step.build(batch, in_switch=len(self._entries) > 1))

        cases = {i: functools.partial(branch, entry) for i, entry in self._entries.items()}
        return switch.switch(pick, cases)

    def _padded(self, output: tf.Tensor) -> tf.Tensor:
        missing = self._outputs.shape[1] - output.shape[0]
        return tf.pad(output, [[0, missing]]) if missing else output

    def _loop(self, step: Callable[[tf.Tensor], tf.Tensor]) -> Trace:
        def loop(picks: tf.Tensor) -> None:
            def advance(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                output = step(picks[done])
                self._outputs.scatter_update(tf.IndexedSlices(output, done))
                return done + 1, tf.math.is_finite(output[1])

            def goes_on(done: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
                return (done < steps) & finite & ~self._stopping

            self._outputs.assign(-tf.ones(self._outputs.shape))
            steps = tf.size(picks)
            tf.while_loop(goes_on, advance, [0, True], parallel_iterations=1)

        return Trace(loop, (tf.TensorSpec([None], tf.int32),))
