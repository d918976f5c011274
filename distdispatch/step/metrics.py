"""An entry's metrics over a loop."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import keras as keras_compat
from distdispatch.devices.batches import on_host
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.sums import Sums
from distdispatch.engines.tracing import Trace
from distdispatch.step.tasks import unique

Value: TypeAlias = "float | list[Value]"


class MetricStore:
    """Holds the state of Keras metrics for one entry, since entries may share metric objects.

    Attributes:
        stand_ins: Each variable of the metrics, with the one that this entry uses in its place.
    """

    def __init__(self, metrics: Sequence[keras.Metric], sums: Sums) -> None:
        self._metrics = metrics
        self._sums, self._replicas = sums, sums.replicas
        self._originals = unique(variable for metric in metrics for variable in metric.variables)
        with graphs.at_top_level(self._replicas.strategy), on_host():
            zeros = [tf.zeros(original.shape, original.dtype) for original in self._originals]
        with graphs.at_top_level(self._replicas.strategy), self._replicas.on(0):
            self.variables = [
                tf.Variable(
                    zero,
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=original.value.aggregation,
                )
                for original, zero in zip(self._originals, zeros, strict=True)
            ]
            self.stand_ins = [
                (original.value, own)
                for original, own in zip(self._originals, self.variables, strict=True)
            ]
        with graphs.at_top_level():
            self.forget()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the metrics use this store, for one trace."""
        with keras_compat.stored_in(zip(self._originals, self.variables, strict=True)):
            yield

    def take(self) -> tuple[dict[str, Value], list[np.ndarray]]:
        """Returns the results and the state, and resets. On a cluster, every worker calls it."""
        if not self.variables:
            return {}, []
        with on_host():
            results = {name: value.numpy().tolist() for name, value in self._reader().items()}
        with self._replicas.on(0):
            state = [np.array(self._replicas.component(v, 0).numpy()) for v in self.variables]
        self.forget()
        return results, state

    def results_of(self, state: Sequence[np.ndarray]) -> dict[str, Value]:
        """Returns the results that a state stands for. The store must be empty."""
        with self._replicas.on(0):
            for variable, value in zip(self.variables, state, strict=True):
                self._replicas.component(variable, 0).assign(value)
        with on_host():
            results = self._local_reader()
        self.forget()
        return {name: value.numpy().tolist() for name, value in results.items()}

    def forget(self) -> None:
        if self.variables:
            with on_host():
                self._resetter()

    @functools.cached_property
    def _resetter(self) -> Trace:
        def reset(slot: int) -> None:
            with self.in_use():
                for metric in self._metrics:
                    metric.reset_state()

        resets = Replicated.of(self._replicas, reset, [])
        return Trace(lambda: resets.on_all([()] * len(self._replicas.ids))[0], ())

    @functools.cached_property
    def _local_reader(self) -> Trace:
        results = Replicated.of(self._replicas, self._results, [])

        def read() -> dict[str, tf.Tensor]:
            with self._replicas.on(0):
                return dict(results.on(0))

        return Trace(read, ())

    @functools.cached_property
    def _reader(self) -> Trace:
        results = Replicated.of(self._replicas, self._results, [])

        def read() -> dict[str, tf.Tensor]:
            states = []
            for slot in range(len(self._replicas.ids)):
                with self._replicas.on(slot):
                    states.append([self._term(variable, slot) for variable in self.variables])
            totals = self._sums.total(states)[0]
            with self._replicas.on(0):
                for variable, total in zip(self.variables, totals, strict=True):
                    self._replicas.component(variable, 0).assign(total)
                return dict(results.on(0))

        return Trace(read, ())

    def _term(self, variable: tf.Variable, slot: int) -> tf.Tensor:
        """Returns what a replica's copy adds to the variable's value over all replicas."""
        value = tf.identity(self._replicas.component(variable, slot))
        if variable.aggregation == tf.VariableAggregation.SUM:
            return value
        if variable.aggregation == tf.VariableAggregation.MEAN:
            return value / self._replicas.count
        return tf.zeros_like(value) if self._replicas.ids[slot] else value

    def _results(self, slot: int) -> dict[str, tf.Tensor]:
        results: dict[str, tf.Tensor] = {}
        with self.in_use():
            for metric in self._metrics:
                result = metric.result()
                results.update(result if isinstance(result, Mapping) else {metric.name: result})
            return {name: tf.identity(value) for name, value in results.items()}
