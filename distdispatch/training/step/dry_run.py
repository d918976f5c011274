"""What an entry does to its state, found by a trace that never runs."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.devices import randomness, scopes
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.tracing import Trace
from distdispatch.training.step import loss_weights
from distdispatch.training.step.tasks import Task


@dataclasses.dataclass(frozen=True)
class Survey:
    """The findings.

    Attributes:
        scalars: The names of the scalars that a step reports, "loss" first.
        statistics: The float variables that the forward pass writes, as BatchNormalization does.
        has_divisors: Whether a loss divides by something other than the rows, as under a mask.
        draws_global_seeds: Whether it calls `keras.random` without a seed.
        draws_unsaved: Whether it uses a random op whose state no checkpoint can hold.
    """

    scalars: list[str]
    statistics: list[Any]
    has_divisors: bool = False
    draws_global_seeds: bool = True
    draws_unsaved: bool = False


def survey(task: Task, signature: Any, training: bool, replicas: Replicas, seeds: Any) -> Survey:
    """Also builds, in the strategy's scope, whatever Keras builds lazily: layers and metrics."""
    divisors: list[tf.Tensor] = []
    scalars: list[str] = []

    def measure(batch: Any) -> None:
        with keras_compat.global_seeds_from(seeds):
            scalars[:] = task.measure(batch, training)

    if task.runs_own_step(training):
        Trace(lambda batch: replicas.run(lambda _: measure(batch)) and None, (signature,))
        fixed = [v for v in task.variables if not scopes.storage(v).trainable]
        return Survey(scalars, list(filter(_is_float, fixed)))
    with (
        replicas.strategy.scope(),
        dry_run() as written,
        keras_compat.loss_reductions_through(loss_weights.collecting(divisors)),
    ):
        graph = Trace(measure, (signature,)).concrete.graph

    return Survey(
        scalars,
        [v for v in task.variables if id(v) in written and _is_float(v) and not v.trainable],
        has_divisors=bool(divisors),
        draws_global_seeds=id(seeds.state) in written,
        draws_unsaved=any(randomness.is_stateful_random(op.type) for op in graph.get_operations()),
    )


@contextlib.contextmanager
def dry_run() -> Iterator[set[int]]:
    """Drops every write to a Keras variable, and yields the ids of those that were written."""
    written: set[int] = set()
    scope = keras.StatelessScope()
    scope.add_update = lambda update: written.add(id(update[0]))
    with scope, keras.SymbolicScope():
        yield written


def _is_float(variable: Any) -> bool:
    return bool(tf.as_dtype(variable.dtype).is_floating)
