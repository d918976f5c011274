"""One replica's half of a step: its share of the loss, the gradients and the statistics."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.devices import randomness, scopes
from distdispatch.devices.replicas import Replicas, Shards
from distdispatch.engines.tracing import compiled
from distdispatch.training.step import loss_weights
from distdispatch.training.step.dry_run import Survey, dry_run
from distdispatch.training.step.metrics import MetricStore
from distdispatch.training.step.packing import Packing
from distdispatch.training.step.tasks import Scalars, Task


@dataclasses.dataclass
class Contribution:
    """Traces the replicas' work on one batch, and knows the layout of what they return.

    Attributes:
        signals: Numbers to sum across a cluster along with the scalars.
        dense: After the trace, the variables whose gradients are packed.
        sparse: After the trace, the variables whose gradients are rows.
    """

    task: Task
    survey: Survey
    metrics: MetricStore
    seeds: keras.random.SeedGenerator
    replicas: Replicas
    shards: Shards
    training: bool
    jit_compile: bool
    signals: tf.Tensor | None
    dense: list[Any] = dataclasses.field(default_factory=list)
    sparse: list[Any] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._is_split = self.replicas.count > 1
        self._statistics = self.survey.statistics if self._is_split and self.training else []
        known = isinstance(self.shards.rows, int) and self.shards.rows >= self.replicas.count
        self._may_be_empty = self._is_split and not known

    def on_replica(self, slot: int) -> tuple[list[tf.Tensor], list[tuple[tf.Tensor, tf.Tensor]]]:
        """Returns the tensors to sum over replicas, and the (values, indices) to gather."""
        sums = iter(self._divisor_sums(slot))
        contribute = functools.partial(self._contribute, slot, lambda _: next(sums))
        result: tuple[Any, Any] = compiled(contribute) if self.jit_compile else contribute()
        return result

    def unpack(self, summed: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor], list[Any]]:
        """Returns the scalars, the dense gradients and each (statistic, change)."""
        scalars, *rest = self._packing.unpack(summed) if self._is_split else summed
        changes = zip(self._statistics, rest[len(self.dense) :], strict=True)
        return scalars, rest[: len(self.dense)], list(changes)

    def _contribute(self, slot: int, summed: Callable[[tf.Tensor], tf.Tensor]) -> tuple[Any, Any]:
        rows = self.shards.sizes[self.replicas.ids[slot]]
        statistics = [self._copy(variable, slot) for variable in self._statistics]
        before = [tf.identity(variable) for variable in statistics]
        with self._own_seeds(slot), self._metrics_kept_if_empty(slot, rows):
            scalars, gradients = self._differentiate(slot, self._fraction(rows), summed)
        changes = []
        for variable, old in zip(statistics, before, strict=True):
            changes.append((variable - old) * self._fraction(rows, old.dtype))
            variable.assign(old)
        means = tf.stack([tf.cast(scalars[name], tf.float32) for name in self.survey.scalars])
        means = self._zero_if_empty(means * self._fraction(rows), rows)
        report = tf.concat([[tf.cast(rows, tf.float32)], means], 0)
        if self.signals is not None:
            report = tf.concat([report, self.signals], 0)
        pairs = list(zip(self.task.trainable, gradients, strict=False))
        self.sparse = [v for v, g in pairs if isinstance(g, tf.IndexedSlices)]
        self.dense = [v for v, g in pairs if isinstance(g, tf.Tensor)]
        dense = [_shaped_like(g, v) for v, g in pairs if isinstance(g, tf.Tensor)]
        sparse = [(g.values, g.indices) for _, g in pairs if isinstance(g, tf.IndexedSlices)]
        if not self._is_split:
            return [report, *dense], sparse
        tensors = [report, *(self._zero_if_empty(t, rows) for t in (*dense, *changes))]
        self._packing = Packing(tensors)
        return self._packing.pack(tensors), sparse

    def _differentiate(
        self, slot: int, fraction: Any, summed: Callable[[tf.Tensor], tf.Tensor]
    ) -> tuple[Scalars, list[Any]]:
        batch = self.shards.parts[slot]
        if self.task.runs_own_step(self.training):
            return self.task.measure(batch, self.training), []
        hook = (
            loss_weights.weighing(self.replicas.count, fraction, summed) if self._is_split else None
        )
        if not self.training:
            with keras_compat.loss_reductions_through(hook):
                return self.task.measure(batch, False), []
        with tf.GradientTape() as tape, keras_compat.loss_reductions_through(hook):
            scalars = self.task.measure(batch, True)
            loss = scalars["loss"]
            if self._is_split:
                loss *= self._fraction(self.shards.sizes[self.replicas.ids[slot]], loss.dtype)
            loss = self.task.optimizer.scale_loss(loss)
        gradients = tape.gradient(loss, [scopes.storage(v) for v in self.task.trainable])
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"The loss of entry {self.task.name!r} depends on none of the variables that it "
                "trains. Check `trains`, frozen layers and steps without a gradient."
            )
        return scalars, gradients

    def _divisor_sums(self, slot: int) -> list[tf.Tensor]:
        """Finds the losses' divisors in a pass of their own, and sums them over the replicas.

        Replicas cannot meet within the real pass: XLA forbids it, and Keras keeps a pass's extra
        losses on the layers, where the next replica would overwrite them.
        """
        if not (self._is_split and self.survey.has_divisors):
            return []

        def find() -> tf.Tensor:
            found: list[tf.Tensor] = []
            hook = loss_weights.collecting(found)
            with (
                dry_run(),
                keras_compat.global_seeds_from(self.seeds),
                keras_compat.loss_reductions_through(hook),
            ):
                self.task.measure(self.shards.parts[slot], self.training)
            return tf.stack(found)

        def total(_: Any, values: Any) -> tf.Tensor:
            return self.replicas.total(self.replicas.strategy.experimental_local_results(values))

        # Pruning leaves the masks, and removes the layers' arithmetic.
        whole = tf.compat.v1.wrap_function(find, [])
        mine = whole.prune([], whole.graph.structured_outputs)()
        sums = tf.distribute.get_replica_context().merge_call(total, args=(mine,))
        return list(tf.unstack(sums, num=mine.shape[0]))

    @contextlib.contextmanager
    def _own_seeds(self, slot: int) -> Iterator[None]:
        extra = [self.seeds.state] if self.survey.draws_global_seeds else []
        states = randomness.seed_states([*self.task.variables, *extra])
        with (
            keras_compat.global_seeds_from(self.seeds),
            randomness.offset_seeds([self._copy(s, slot) for s in states], self.replicas.ids[slot]),
        ):
            yield

    @contextlib.contextmanager
    def _metrics_kept_if_empty(self, slot: int, rows: Any) -> Iterator[None]:
        guarded = self._may_be_empty and self.replicas.ids[slot]
        variables = [self._copy(v, slot) for v in self.metrics.variables] if guarded else []
        before = [tf.identity(variable) for variable in variables]
        yield
        for variable, old in zip(variables, before, strict=True):
            variable.assign(tf.where(rows > 0, variable, old))

    def _zero_if_empty(self, tensor: tf.Tensor, rows: Any) -> tf.Tensor:
        """Means over an empty shard are NaN, which a weight of 0 would not remove."""
        if not self._may_be_empty:
            return tensor
        return tf.where(rows > 0, tensor, tf.zeros([], tensor.dtype))

    def _fraction(self, rows: Any, dtype: tf.DType = tf.float32) -> tf.Tensor:
        wide = tf.float64 if dtype == tf.float64 else tf.float32
        fraction = tf.math.divide_no_nan(tf.cast(rows, wide), tf.cast(self.shards.rows, wide))
        return tf.cast(fraction, dtype)

    def _copy(self, variable: Any, slot: int) -> tf.Variable:
        return self.replicas.component(scopes.storage(variable), slot)


def _shaped_like(gradient: tf.Tensor, variable: Any) -> tf.Tensor:
    gradient.set_shape(variable.shape)
    return gradient
