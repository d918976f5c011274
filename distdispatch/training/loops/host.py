"""Consecutive steps, driven from Python."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from distdispatch.devices.cluster.messages import Exchange, fingerprint
from distdispatch.engines.py_function import PyFunctionEngine
from distdispatch.policies.picker import Picker
from distdispatch.training.data.dataset_stream import states_shapes
from distdispatch.training.data.stream import ShardedStream, Stream
from distdispatch.training.loops.span import Entry, Span

# On a cluster each step also sums these two: whether to stop, and the pick.
_SIGNALS = tf.TensorSpec([2], tf.float32)


class HostLoop:
    """Picks, reads a batch and calls the entry's traced step, all in Python."""

    def __init__(
        self,
        entries: Mapping[int, Entry],
        picker: Picker,
        exchange: Exchange,
        engine: PyFunctionEngine | None,
    ) -> None:
        self._fingerprints: dict[str, int] = {}
        self._entries = entries
        self._picker = picker
        self._replicas = exchange.replicas
        self._engine = engine
        self._exchange = exchange
        self._signals = (_SIGNALS,) if self._replicas.in_cluster else ()
        self._stopping = False
        self._needs_tracing = engine is None

    def set_stopping(self, stopping: bool) -> None:
        self._stopping = stopping

    def run(self, span: Span) -> None:
        if self._needs_tracing:
            self._trace_all()
        advance = functools.partial(self._advance, span)
        if self._engine:
            self._engine.repeat(advance)
        else:
            while advance():
                pass
        # On a cluster, the first batch of each source in this span.
        self._exchange.require_same_batches(self._fingerprints)
        self._fingerprints.clear()

    def _advance(self, span: Span) -> bool:
        in_cluster = self._replicas.in_cluster
        if self._stopping and not in_cluster:
            span.was_stopped = True
            return False
        index = self._picker.pick(span.step)
        entry = self._entries[index]
        step, stream = entry.step, entry.stream
        try:
            batch = stream.next_flat() if states_shapes(stream) else stream.next()
            if self._has_ended(stream, batch):
                span.exhausted = index
                return False
            signals = [tf.constant([float(self._stopping), float(index)])] if in_cluster else []
            span.in_flight = True
            with self._replicas.one_thread_at_a_time():
                if states_shapes(stream):
                    trace = step.for_signature((stream.signature, *self._signals))
                    output = trace.run_flat([*batch, *signals])[0].numpy()
                else:
                    output = step.traces(batch, *signals).numpy()
        except Exception as error:
            self._exchange.blame_peers(error)
            step.blame(error)
            raise
        if in_cluster:
            self._check_picks(span, index, output[-1])
            span.was_stopped = bool(output[-2])
        span.add(index, output, step.task.name)
        return span.step < span.stop and not span.was_stopped

    def _has_ended(self, stream: Stream, batch: Any) -> bool:
        if not self._replicas.in_cluster:
            return batch is None
        if stream.label not in self._fingerprints and not isinstance(stream, ShardedStream):
            self._fingerprints[stream.label] = fingerprint(batch)
        return False if stream.repeats else any(self._exchange.share(batch is None))

    def _check_picks(self, span: Span, index: int, total: float) -> None:
        if total != index * self._replicas.count:
            raise RuntimeError(
                f"The workers picked different entries at step {span.step}; this one picked "
                f"{self._picker.names[index]!r}. A policy must depend on its arguments alone."
            )

    def _trace_all(self) -> None:
        for entry in self._entries.values():
            step, stream = entry.step, entry.stream
            with step.blamed():
                if states_shapes(stream):
                    step.for_signature((stream.signature, *self._signals))
                elif (signature := stream.peek_signature()) is not None:
                    step.traces.add(signature, *self._signals)
        self._needs_tracing = False
