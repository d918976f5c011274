"""The first stage of a step: one replica's share of the loss, and its gradients."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import losses as losses_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices import randomness, scopes
from distdispatch.devices.batches import Batch
from distdispatch.devices.replicas import Replicas
from distdispatch.engines import meetings
from distdispatch.step import loss_weights, optimizers, own_step
from distdispatch.step.packing import Packing
from distdispatch.step.tasks import Measurement, Task, Variable


class Gradients(NamedTuple):
    """One replica's terms, or their sums over the replicas.

    Attributes:
        scalars: The values to report, as a vector.
        packs: The dense gradients, packed.
        rows: The values and the indices of each sparse gradient.
    """

    scalars: tf.Tensor
    packs: list[tf.Tensor]
    rows: list[tuple[tf.Tensor, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the tensors of a `Gradients` stand for."""

    scalars: list[str]
    dense: list[Variable]
    sparse: list[Variable]
    packing: Packing
    measurement: Measurement


@dataclasses.dataclass(frozen=True)
class ShardPass:
    """An entry's forward and backward pass, as one replica's code.

    Attributes:
        seeds: For the draws that name no generator.
        may_be_empty: Whether a shard can have no rows.
        packs: Whether to pack the gradients. Otherwise each is dense and stands alone.
        joins: Whether a compiled loss gets the whole batch. None leaves that to the entry.
    """

    task: Task
    replicas: Replicas
    seeds: keras.random.SeedGenerator
    training: bool
    may_be_empty: bool
    packs: bool = True
    joins: bool | None = None

    @contextlib.contextmanager
    def being_traced(self) -> Iterator[None]:
        """A scope around its traces, entered once for all replicas."""
        with (
            self.task.being_traced(self.replicas.strategy, self.training),
            own_step.summing_gradients(self.task, self.replicas),
        ):
            yield

    def __call__(self, slot: int, shard: Batch, fraction: tf.Tensor) -> tuple[Gradients, Layout]:
        if slot == 0 or not isinstance(meetings.current(), meetings.LiveMeetings):
            randomness.reseed_graph(self.task.name, self.replicas.ids[0])
        has_rows = fraction > 0 if self.may_be_empty else None
        with keras_compat.global_seeds_from(self.seeds), own_step.shard_with(has_rows):
            if self.training and not self.task.runs_own_step():
                measured, pairs = self._differentiate(shard, fraction)
            else:
                measured, pairs = self.measure(shard, fraction), []
        sparse = [(v, g) for v, g in pairs if self.packs and isinstance(g, tf.IndexedSlices)]
        dense = [(v, _dense(g, v)) for v, g in pairs if not any(g is s for _, s in sparse)]
        tensors = [gradient for _, gradient in dense]
        owners = [id(optimizers.mover_of(self.task.optimizer, v)) for v, _ in dense]
        packing = Packing(tensors, owners if self.packs else range(len(dense)))
        scalars = tf.stack([tf.cast(value, tf.float32) for value in measured.scalars.values()])
        guard = functools.partial(own_step.zero_unless, has_rows)
        gradients = Gradients(
            guard(self._weighed(scalars, fraction)),
            list(map(guard, packing.pack(tensors))),
            [(guard(gradient.values), gradient.indices) for _, gradient in sparse],
        )
        moved_whole, moved_by_row = ([variable for variable, _ in some] for some in (dense, sparse))
        layout = Layout(list(measured.scalars), moved_whole, moved_by_row, packing, measured)
        return gradients, layout

    def measure(self, shard: Batch, fraction: tf.Tensor) -> Measurement:
        """The forward pass alone."""
        meeting = meetings.current()
        assert meeting is not None
        # Replicas that take turns in one graph must not meet halfway through a Keras loss.
        joins = isinstance(meeting, meetings.LiveMeetings) or None
        measure = functools.partial(
            self.task.measure, shard, self.training, meeting, joins if self.joins is None else False
        )
        if self.task.runs_own_step(self.training):
            return measure()
        with losses_compat.reductions_through(loss_weights.weighing(meeting, fraction)):
            return measure()

    def _differentiate(
        self, shard: Batch, fraction: tf.Tensor
    ) -> tuple[Measurement, Sequence[tuple[Variable, tf.Tensor]]]:
        variables, optimizer = self.task.trainable, self.task.optimizer
        with tf.GradientTape() as tape:
            measured = self.measure(shard, fraction)
            loss = optimizer.scale_loss(self._weighed(measured.objective, fraction))
        gradients = tape.gradient(loss, list(map(scopes.storage, variables)))
        pairs = [(v, g) for v, g in zip(variables, gradients, strict=True) if g is not None]
        if not pairs:
            raise ValueError(
                f"The loss of entry {self.task.name!r} depends on none of the variables that it "
                "trains. Check `trains`, frozen layers and steps without a gradient."
            )
        one = tf.ones([])
        if (scale := optimizer.scale_loss(one)) is not one:
            pairs = [(v, _unscaled(gradient, v, scale)) for v, gradient in pairs]
        return measured, pairs

    def _weighed(self, value: tf.Tensor, fraction: tf.Tensor) -> tf.Tensor:
        return value * tf.cast(fraction, value.dtype) if self.replicas.count > 1 else value


def _dense(gradient: tf.Tensor, variable: Variable) -> tf.Tensor:
    gradient = tf.convert_to_tensor(gradient)
    gradient.set_shape(variable.shape)
    return gradient


def _unscaled(gradient: tf.Tensor, variable: Variable, scale: tf.Tensor) -> tf.Tensor:
    if optimizers_compat.takes_its_gradient(variable):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        values = _unscaled(gradient.values, variable, scale)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    # A scale can exceed float16's range, and its inverse cannot.
    return gradient * tf.cast(1 / scale, gradient.dtype)
