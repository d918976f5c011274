"""The training step of one entry: contribute on each replica, sum once, update each device."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches, randomness, scopes
from distdispatch.devices.batches import LocalBatches
from distdispatch.devices.replicas import Replicas, Shards, replicas_met
from distdispatch.engines.tracing import (
    Trace,
    Traces,
    blame_entry,
    compiled,
    specs_of,
    tracing_lock,
    xla_error,
)
from distdispatch.training.step.dry_run import Survey, survey
from distdispatch.training.step.gradients import Contribution
from distdispatch.training.step.metrics import MetricStore, mean_scalars
from distdispatch.training.step.optimizers import apply_on_device
from distdispatch.training.step.tasks import Task

_logger = logging.getLogger("distdispatch")
# On a CPU, XLA hands an update's parts to other threads, which costs more than a small one takes.
_FEWEST_COMPILED = 65_536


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
        self._surveyed: Any = None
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

    def prepare(self, signature: Any, *, may_build: bool = False) -> Survey:
        """Builds the entry's metrics for batches of this signature, and its layers if it may."""
        signature = signature[0] if isinstance(signature, LocalBatches) else signature
        signature = batches.with_any_rows(signature)
        if self.survey and signature == self._surveyed:
            return self.survey
        known = len(self.task.variables)
        with tracing_lock, tf_compat.outside_any_graph():
            found = survey(self.task, signature, self._training, self._replicas, self._seeds)
            if self._metrics is None:
                self._metrics = MetricStore(self.task.metrics, self._replicas.strategy)
        if len(self.task.variables) != known and not may_build:
            raise ValueError(
                f"Entry {self.task.name!r} made new variables in its first step, too late for "
                "optimizers and checkpoints. Call the model once before making the Trainer."
            )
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
        self.survey, self._surveyed = found, None if may_build else signature
        return found

    def build(
        self, batch: Any, signals: tf.Tensor | None = None, *, in_switch: bool = False
    ) -> tf.Tensor:
        """Adds the step to the graph being traced. `in_switch` means that it is often skipped."""
        replicas = self._replicas
        self.prepare(specs_of(batch))
        randomness.reseed_graph(self.task.name, replicas.ids[0])
        shards = replicas.adopt(batch) if isinstance(batch, LocalBatches) else replicas.split(batch)
        work = self._contribution(shards, signals)
        try:
            with work.metrics.in_use():
                packed, sparse = zip(*replicas.run(work.on_replica), strict=True)
        except RuntimeError as error:
            if self.jit_compile and replicas_met(error):
                reason = "replicas meet in it, as with BatchNormalization(synchronized=True)."
                raise xla_error(self.task.name, reason) from error
            raise
        summed, rows = replicas.all_sum(packed), self._gathered(sparse)
        reports = []
        for slot, device in enumerate(replicas.devices if self._training else replicas.devices[:1]):
            with tf.device(device):
                reports.append(self._update(work, [summed[slot]], rows, slot, in_switch))
        return reports[0]

    def contribute(self, batch: Any, slot: int) -> tuple[Contribution, Any]:
        """The first half of `build` on one replica. Returns also what it sends to the others."""
        randomness.reseed_graph(self.task.name, self._replicas.ids[slot])
        work = self._contribution(self._replicas.split(batch), None)
        with work.metrics.in_use():
            return work, work.on_replica(slot)

    def update(self, work: Contribution, received: list[Any], slot: int) -> tf.Tensor:
        """The second half on one device, from what every replica has sent."""
        packed, sparse = zip(*received, strict=True)
        return self._update(work, packed, self._gathered(sparse), slot, in_switch=False)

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

    def _contribution(self, shards: Shards, signals: tf.Tensor | None) -> Contribution:
        assert self.survey is not None and self._metrics is not None
        return Contribution(
            self.task,
            self.survey,
            self._metrics,
            self._seeds,
            self._replicas,
            shards,
            self._training,
            self.jit_compile,
            signals,
        )

    def _gathered(self, sparse: Sequence[Any]) -> list[Any]:
        """Joins the replicas' (values, indices) of each sparse gradient."""
        return [
            tuple(self._replicas.gather(part) for part in zip(*copies, strict=True))
            for copies in zip(*sparse, strict=True)
        ]

    def _update(
        self, work: Contribution, terms: Sequence[Any], rows: list[Any], slot: int, in_switch: bool
    ) -> Any:
        """Applies the sum of `terms`, each a list of packed tensors. XLA fuses the two."""
        trained = work.dense + work.sparse
        is_small = sum(math.prod(variable.shape) for variable in trained) < _FEWEST_COMPILED
        # In an ordinary switch even a small update is compiled, to be one op to skip.
        if not self.jit_compile or (is_small and scopes.are_on_cpu(trained) and not in_switch):
            return self._apply(work, terms, rows, slot)

        def apply() -> Any:
            # Keras's ops cannot take a tensor of the enclosing graph.
            own_terms, own_rows = tf.nest.map_structure(tf.identity, (terms, rows))
            return self._apply(work, own_terms, own_rows, slot)

        return compiled(apply)

    def _apply(self, work: Contribution, terms: Sequence[Any], rows: list[Any], slot: int) -> Any:
        summed = [tf.add_n(list(column)) for column in zip(*terms, strict=True)]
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
