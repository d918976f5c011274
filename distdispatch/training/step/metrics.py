"""An entry's metrics over a loop."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.engines.tracing import Trace
from distdispatch.training.step.tasks import unique


class MetricStore:
    """Holds the state of Keras metrics for one entry, since entries may share metric objects."""

    def __init__(self, metrics: Sequence[Any], strategy: tf.distribute.Strategy) -> None:
        self._metrics = metrics
        self._strategy = strategy
        self._reader: Trace | None = None
        self._originals = unique(variable for metric in metrics for variable in metric.variables)
        with strategy.scope():
            self.variables = [
                tf.Variable(
                    tf.zeros(original.shape, original.dtype),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=original.value.aggregation,
                )
                for original in self._originals
            ]
        if self.variables:
            with self.in_use(), strategy.scope():
                self._reset()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the metrics use this store, for one trace."""
        with keras_compat.stored_in(zip(self._originals, self.variables, strict=True)):
            yield

    def take(self) -> dict[str, Any]:
        """Returns the results and starts afresh. On a cluster, every worker must call it."""
        if not self.variables:
            return {}
        self._reader = self._reader or Trace(self._read_and_reset, ())
        return {name: value.numpy().tolist() for name, value in self._reader().items()}

    def _read_and_reset(self) -> dict[str, tf.Tensor]:
        results: dict[str, Any] = {}
        with self.in_use(), self._strategy.scope():
            for metric in self._metrics:
                result = metric.result()
                results.update(result if isinstance(result, Mapping) else {metric.name: result})
            results = {name: tf.identity(value) for name, value in results.items()}
            self._reset()
        return results

    def _reset(self) -> None:
        for metric in self._metrics:
            metric.reset_state()


def mean_scalars(names: Sequence[str], outputs: Sequence[np.ndarray]) -> dict[str, float]:
    """Averages step outputs, each `[rows, *scalars]`, over their examples."""
    table = np.array(outputs, np.float64)[:, : 1 + len(names)]
    means = table[:, 0] @ table[:, 1:] / max(table[:, 0].sum(), 1)
    return dict(zip(names, means.tolist(), strict=True))
