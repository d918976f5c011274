"""An entry's metrics over a loop."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import scopes
from distdispatch.devices.batches import on_host
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import Trace
from distdispatch.step.cut.partition import is_read_of, without_copies
from distdispatch.step.tasks import unique, with_inner_metrics

Value: TypeAlias = "float | list[Value]"
State: TypeAlias = list[np.ndarray]
# Each gives the state after two runs of steps, from the state after each and the initial one.
_JOINS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "AddV2": lambda first, second, initial: first + second - initial,
    "ConcatV2": lambda first, second, initial: np.concatenate([first, second[len(initial) :]]),
    "Maximum": lambda first, second, initial: np.maximum(first, second),
    "Minimum": lambda first, second, initial: np.minimum(first, second),
}


def variables_of(metrics: Iterable[keras.Metric]) -> list[tf.Variable]:
    """Returns the metrics' state, also what they keep in a plain `tf.Variable`."""
    found = []
    for metric in with_inner_metrics(metrics):
        plain = (
            v for v in tf.nest.flatten(list(vars(metric).values())) if isinstance(v, tf.Variable)
        )
        found += [*map(scopes.storage, metric.variables), *plain]
    return unique(found)


def joins_of(
    writes: Iterable[tf.Operation], variables: Mapping[str, tf.Variable]
) -> dict[int, str | None]:
    """Returns, by variable id, the op that joins a batch's value to the old one, if it is known.

    `variables` are the metrics' own, by the names of their handles.
    """
    joins: dict[int, str | None] = {}
    for op in writes:
        join = "AddV2" if op.type in ("AssignAddVariableOp", "AssignSubVariableOp") else None
        if op.type == "AssignVariableOp":
            value = without_copies(op.inputs[1]).op
            takes_old = any(is_read_of(tensor, op.inputs[0]) for tensor in value.inputs)
            join = value.type if takes_old and value.type in _JOINS else None
        for key in (id(variables[h.name]) for h in graphs.written_by(op) if h.name in variables):
            joins[key] = join if joins.get(key, join) == join else None
    return joins


class MetricStore:
    """Holds the state of Keras metrics for one entry, since entries may share metric objects.

    Every device has the whole batch's state.

    Attributes:
        stand_ins: Each variable of the metrics, with the one that this entry uses in its place.
        joins: From `joins_of`, for the passes that have been traced.
    """

    def __init__(self, metrics: Sequence[keras.Metric], replicas: Replicas) -> None:
        self._metrics, self._replicas = metrics, replicas
        self._originals = variables_of(metrics)
        self.joins: dict[int, str | None] = {}
        with graphs.at_top_level():
            self._reset_originals()
            self._initial = list(map(scopes.read, self._originals))
        with graphs.at_top_level(replicas.strategy), replicas.on(0):
            # A cluster would send an ordinary variable's first value to every worker.
            alone = tf.VariableSynchronization.ON_READ
            self.stand_ins = [
                (original, tf.Variable(value, False, shape=original.shape, synchronization=alone))
                for original, value in zip(self._originals, self._initial, strict=True)
            ]

    def take(self) -> tuple[dict[str, Value], State]:
        """Returns the results and the state behind them, and starts afresh."""
        state = [scopes.read(own) for _, own in self.stand_ins]
        results = self._results_of(state)
        self.forget()
        return results, state

    def joined(self, first: State, second: State) -> tuple[dict[str, "Value | None"], State]:
        """Returns the results and the state after the steps of both states.

        A result is None if its metric's states cannot be joined, as when it keeps them in Python.
        """
        joins = [self.joins.get(id(original), "AddV2") for original in self._originals]
        state = [
            np.asarray(_JOINS[join](*values) if join else values[1])
            for join, *values in zip(joins, first, second, self._initial, strict=True)
        ]
        lost = {id(v) for v, join in zip(self._originals, joins, strict=True) if join is None}
        unknown = tuple(
            metric.name
            for metric in with_inner_metrics(self._metrics)
            if not (own := variables_of([metric])) or lost & set(map(id, own))
        )
        results = self._results_of(state).items()
        return {name: None if name.endswith(unknown) else value for name, value in results}, state

    def fits(self, state: State) -> bool:
        """Whether a state can be of these metrics, and not of those of an earlier `compile`."""
        shapes = [original.shape for original in self._originals]
        return len(state) == len(shapes) and all(
            shape.is_compatible_with(np.shape(value))
            for shape, value in zip(shapes, state, strict=True)
        )

    def _results_of(self, state: State) -> dict[str, Value]:
        results: dict[str, Value] = {}
        with self._replicas.on(0), graphs.as_one_device():
            for original, value in zip(self._originals, state, strict=True):
                scopes.copies(original)[0].assign(value, read_value=False)
            for metric in self._metrics:
                result = metric.result()
                named = result if isinstance(result, Mapping) else {metric.name: result}
                results.update((name, np.asarray(value).tolist()) for name, value in named.items())
        self._reset_originals()
        return results

    def forget(self) -> None:
        if self.stand_ins:
            with on_host():
                self._resetter()

    def _reset_originals(self) -> None:
        with self._replicas.on(0), graphs.as_one_device():
            for metric in self._metrics:
                metric.reset_state()

    @functools.cached_property
    def _resetter(self) -> Trace:
        def reset() -> None:
            for (_, own), value in zip(self.stand_ins, self._initial, strict=True):
                scopes.copies(own)[0].assign(value, read_value=False)

        resets = Replicated.of(self._replicas, reset, [])
        return Trace(lambda: resets.on_all([()] * len(self._replicas.ids))[0], ())
