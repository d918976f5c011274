"""The training step of one entry: contribute on each replica, sum once, update each device."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from distdispatch.devices import batches, internals, randomness, scopes
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.tracing import (
    Trace,
    Traces,
    blame_entry,
    compiled,
    specs_of,
    tracing_lock,
    xla_error,
)
from distdispatch.training.contribution import Contribution
from distdispatch.training.metrics import MetricStore, mean_scalars
from distdispatch.training.optimizers import apply_on_device
from distdispatch.training.survey import Survey, survey
from distdispatch.training.tasks import Task

_logger = logging.getLogger("distdispatch")


class LocalBatches(tuple[Any, ...]):
    """A batch for each replica in this process, in place of a global batch."""


class Step:
    """Trains or evaluates an entry on a batch, and returns `[rows, *scalars, *signals]`."""

    def __init__(
        self,
        task: Task,
        replicas: Replicas,
        seeds: keras.random.SeedGenerator,
        *,
        training: bool,
        jit_compile: bool,
        is_saved: bool = False,
    ) -> None:
        self.task = task
        self.is_saved = is_saved
        self.jit_compile = jit_compile and not task.runs_own_step(training)
        self.traces = Traces(self.build)
        self.survey: Survey | None = None
        self._replicas = replicas
        self._seeds = seeds
        self._training = training
        self._metrics: MetricStore | None = None
        self._fixed_trace: Trace | None = None

    def for_signature(self, signature: tuple[Any, ...]) -> Trace:
        """Returns the trace for a source that states its shapes."""
        if self._fixed_trace is None:
            self._fixed_trace = Trace(self.build, signature)
        return self._fixed_trace

    def prepare(self, signature: Any) -> Survey:
        """Builds the entry's layers and metrics for batches of this signature."""
        signature = signature[0] if isinstance(signature, LocalBatches) else signature
        signature = batches.with_any_rows(signature)
        with tracing_lock, internals.outside_any_graph():
            found = survey(self.task, signature, self._training, self._replicas, self._seeds)
            if self._metrics is None:
                self._metrics = MetricStore(self.task.metrics, self._replicas.strategy)
        if self.survey and self.survey.scalars != found.scalars:
            raise ValueError(
                f"Entry {self.task.name!r} reports {found.scalars} for one kind of batch and "
                f"{self.survey.scalars} for another. Report the same names for all."
            )
        if found.draws_unsaved and self.is_saved and not self.survey:
            _logger.warning(
                "Entry %r draws from tf.random, whose state cannot be saved, so a resume will draw "
                "other numbers. Use keras.random, or tf.random.stateless_*.",
                self.task.name,
            )
        self.survey = found
        return found

    def build(self, batch: Any, signals: tf.Tensor | None = None) -> tf.Tensor:
        """Adds the step to the graph being traced."""
        task, replicas = self.task, self._replicas
        found = self._prepare_without_new_variables(specs_of(batch))
        assert self._metrics is not None
        randomness.reseed_graph(task.name, replicas.ids[0])
        shards = replicas.adopt(batch) if isinstance(batch, LocalBatches) else replicas.split(batch)
        work = Contribution(
            task,
            found,
            self._metrics,
            self._seeds,
            replicas,
            shards,
            self._training,
            self.jit_compile,
            signals,
        )
        with self._metrics.in_use():
            try:
                packed, sparse = zip(*replicas.run(work.on_replica), strict=True)
            except RuntimeError as error:
                if self.jit_compile and "merge_call" in str(error):
                    reason = "replicas meet in it, as with BatchNormalization(synchronized=True)."
                    raise xla_error(task.name, reason) from error
                raise
        summed = replicas.all_sum(packed)
        rows = [
            tuple(replicas.gather(part) for part in zip(*copies, strict=True))
            for copies in zip(*sparse, strict=True)
        ]
        reports = []
        for slot, device in enumerate(replicas.devices if self._training else replicas.devices[:1]):
            update = functools.partial(self._update, work, summed[slot], rows, slot)
            with tf.device(device):
                reports.append(
                    compiled(update) if self.jit_compile and self._training else update()
                )
        return reports[0]

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this entry on an exception."""
        try:
            yield
        except Exception as error:
            self.blame(error)
            raise

    def blame(self, error: Exception) -> None:
        blame_entry(error, self.task.name, self.jit_compile)

    def take_metrics(self, outputs: list[Any]) -> dict[str, Any]:
        """Returns the metrics of the steps that gave `outputs`, and starts afresh."""
        assert self.survey is not None and self._metrics is not None
        return {**mean_scalars(self.survey.scalars, outputs), **self._metrics.take()}

    def forget_metrics(self) -> None:
        """Clears what an interrupted loop has left."""
        if self._metrics is not None:
            self._metrics.take()

    def _update(self, work: Contribution, summed: list[Any], rows: list[Any], slot: int) -> Any:
        if self.jit_compile:  # Keras's ops cannot take a tensor of the enclosing graph.
            summed, rows = tf.nest.map_structure(tf.identity, (summed, rows))
        report, gradients, changes = work.unpack(summed)
        for variable, change in changes:
            self._replicas.component(scopes.storage(variable), slot).assign_add(change)
        gradients += [
            tf.IndexedSlices(values, indices, tf.constant(list(variable.shape), indices.dtype))
            for variable, (values, indices) in zip(work.sparse, rows, strict=True)
        ]
        if gradients:
            by_variable = dict(zip(map(id, work.dense + work.sparse), gradients, strict=True))
            variables = [v for v in self.task.trainable if id(v) in by_variable]
            gradients = [by_variable[id(variable)] for variable in variables]
            apply_on_device(self.task.optimizer, gradients, variables, self._replicas, slot)
        return report

    def _prepare_without_new_variables(self, signature: Any) -> Survey:
        known = len(self.task.variables)
        found = self.prepare(signature)
        if len(self.task.variables) != known:
            raise ValueError(
                f"Entry {self.task.name!r} made new variables in its first step, too late for "
                "optimizers and checkpoints. Call the model once before making the Trainer."
            )
        return found
