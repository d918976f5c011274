"""Compiled models and Objectives, in the one form that the training step takes."""

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

import keras
import tensorflow as tf

from distdispatch.compat import graphs, layer_places, versions
from distdispatch.compat import keras as keras_compat
from distdispatch.compat import losses as losses_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches, scopes
from distdispatch.devices.batches import Batch
from distdispatch.engines.meetings import Meetings, can_join
from distdispatch.step import per_row
from distdispatch.step.objective import Holder, Objective

Variable: TypeAlias = keras.Variable  # Or a tf.Variable, which an Objective may train as well.
_Thing = TypeVar("_Thing")
WHOLE_LOSS = "the loss"


@dataclasses.dataclass(frozen=True)
class Measurement:
    """An entry's forward pass on one shard.

    Attributes:
        objective: The scalar to differentiate, or None if the entry has updated itself.
        scalars: "loss" and the other values to report, each a mean over the shard.
        rows: Tensors in which each row should depend on its own example alone.
        means: Scalars that should be means over the rows, by what a message calls them.
        mixes_batches: Whether a loss on the whole batch also reads something of the shard.
    """

    objective: tf.Tensor | None
    scalars: dict[str, tf.Tensor]
    rows: Sequence[tf.Tensor] = ()
    means: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    mixes_batches: bool = False


class Task(abc.ABC):
    """An entry to train.

    Attributes:
        holders: The models, variables and generators that the entry needs restored.
    """

    def __init__(self, name: str, trains: Iterable[Holder], uses: Iterable[Holder] = ()) -> None:
        self.name = name
        self._trains = list(trains)
        self.holders = [*self._trains, *uses]

    @property
    @abc.abstractmethod
    def optimizer(self) -> keras.Optimizer: ...

    @abc.abstractmethod
    def measure(
        self, batch: Batch, training: bool, meetings: Meetings, joins: bool | None
    ) -> Measurement:
        """Traces the forward pass, and updates `metrics`.

        `joins` says whether a compiled loss gets the whole batch. None leaves that to the entry.
        """

    @contextlib.contextmanager
    def being_traced(self, strategy: tf.distribute.Strategy, training: bool) -> Iterator[None]:
        """A scope around `measure`, entered once for all replicas."""
        yield

    def runs_own_step(self, training: bool = True) -> bool:
        """Whether `measure` calls an overridden `train_step` or `test_step`."""
        return False

    @property
    def metrics(self) -> list[keras.Metric]:
        """The metrics that keep state from step to step."""
        return []

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        return [self.optimizer]

    @property
    def variables(self) -> list[Variable]:
        return unique(v for holder in self.holders for v in scopes.variables_of(holder))

    @property
    def trainable(self) -> list[Variable]:
        return unique(v for part in self._trains for v in scopes.variables_of(part) if v.trainable)

    @property
    def layers(self) -> list[keras.Layer]:
        roots = [holder for holder in self.holders if isinstance(holder, keras.Layer)]
        return unique(layer for root in roots for _, layer in layer_places.walk(root))

    @property
    def is_built(self) -> bool:
        return all(layer.built for layer in self.layers)

    def compiled_with(self) -> list[object]:
        """The objects that `compile`, or a change to an Objective, replaces."""
        return [self.optimizer]


class ObjectiveTask(Task):
    def __init__(self, name: str, objective: Objective) -> None:
        super().__init__(name, objective.trains, objective.uses)
        for holder in self.holders:
            versions.refuse_keras_2(holder, f"A model of entry {name!r}")
            if not hasattr(holder, "variables") and not scopes.variables_of(holder):
                raise TypeError(
                    f"Entry {name!r} lists {holder!r}, which has no variables. `trains` and `uses` "
                    "take models, layers, variables and seed generators."
                )
        self._objective = objective
        self._loss_fn = tf_compat.with_autograph(objective.loss_fn)
        self._takes_training = _takes_training(objective.loss_fn)

    @property
    def optimizer(self) -> keras.Optimizer:
        return self._objective.optimizer

    def measure(
        self, batch: Batch, training: bool, meetings: Meetings, joins: bool | None
    ) -> Measurement:
        result = self._loss_fn(batch, **({"training": training} if self._takes_training else {}))
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if values.get("loss") is None:
            raise ValueError(
                f"The loss_fn of entry {self.name!r} returned no loss. Return one loss per "
                'example, or a dict with that under "loss".'
            )
        loss, rows = tf.convert_to_tensor(values.pop("loss")), batches.count_rows(batch)
        fits = loss.shape[:1].is_compatible_with([rows if isinstance(rows, int) else None])
        if not meetings.has_joined and (loss.shape.rank == 0 or not fits):
            raise ValueError(
                f"The loss_fn of entry {self.name!r} returned shape {loss.shape}. Return one loss "
                "per example: the Trainer takes the mean over all devices. A loss that needs "
                "other examples gets them from dd.whole_batch, and may then be a scalar."
            )
        wide = tf.float64 if loss.dtype == tf.float64 else tf.float32
        mean = tf.reduce_mean(tf.cast(loss, wide))
        others = {key: tf.reduce_mean(tf.cast(value, wide)) for key, value in values.items()}
        return Measurement(mean, {"loss": mean, **others}, [loss])


class ModelTask(Task):
    def __init__(self, name: str, model: keras.Model) -> None:
        super().__init__(name, [model])
        self.model = model

    @property
    def optimizer(self) -> keras.Optimizer:
        return self.model.optimizer

    @property
    def metrics(self) -> list[keras.Metric]:
        return [m for m in keras_compat.metrics_besides_losses(self.model) if m.name != "loss"]

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        attributes = vars(self.model).values() if self.runs_own_step() else ()
        return unique(o for o in (self.optimizer, *attributes) if isinstance(o, keras.Optimizer))

    def compiled_with(self) -> list[object]:
        return [*self.optimizers, *keras_compat.compiled_parts(self.model)]

    def runs_own_step(self, training: bool = True) -> bool:
        return self._overrides("train_step" if training else "test_step")

    @contextlib.contextmanager
    def being_traced(self, strategy: tf.distribute.Strategy, training: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in keras_compat.compiled_parts(self.model):
                build = built_in_scope(strategy, part.build)  # type: ignore[attr-defined]
                stack.enter_context(keras_compat.with_methods(part, {"build": build}))
            if not self.runs_own_step(training):
                stack.enter_context(losses_compat.undivided_losses(self.model))
            yield

    def measure(
        self, batch: Batch, training: bool, meetings: Meetings, joins: bool | None
    ) -> Measurement:
        if self.runs_own_step(training):
            return self._own_step("train_step" if training else "test_step", batch)
        model = self.model
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        prediction = keras_compat.forward(model, x, training)
        arguments = (x, y, prediction, weights)
        outputs = [leaf for leaf in tf.nest.flatten(prediction) if isinstance(leaf, tf.Tensor)]
        added = losses_compat.added_losses(self.layers)
        means = {f"the add_loss of layer {layer.name!r}": tf.reduce_sum(v) for layer, v in added}
        is_per_row = self._has_per_row_loss(outputs)
        mixes = False
        # A loss that is written for several devices divides by their number, as the step does.
        if meetings.replicas.count > 1 and (not is_per_row if joins is None else joins):
            extra = model.losses if added else []
            whole = keras.tree.map_structure(lambda leaf: _joined(leaf, meetings), arguments)
            with (
                meetings.alone(),
                graphs.counting_one_replica(),
                losses_compat.keeping_losses(model, extra),
            ):
                loss, parts = losses_compat.loss_with_parts(model, whole, training)
            mixes = meetings.differs_by_replica([loss], but=[value for _, value in added])
        else:
            with graphs.counting_one_replica(is_per_row):
                loss, parts = losses_compat.loss_with_parts(model, arguments, training)
            if not is_per_row:
                means[WHOLE_LOSS] = tf.reduce_sum(loss)
        model.compute_metrics(*arguments)
        scalars = {name: _reduced(tf.reduce_mean, v) for name, v in {"loss": loss, **parts}.items()}
        return Measurement(_reduced(tf.reduce_sum, loss), scalars, outputs, means, mixes)

    def _has_per_row_loss(self, outputs: Sequence[tf.Tensor]) -> bool:
        if per_row.is_declared(self.model):
            return True
        # Losses work along the last axis, which in a vector is the batch's.
        has_vectors = any(output.shape.rank == 1 for output in outputs)
        is_own = self._overrides("compute_loss")
        return not (has_vectors or is_own) and per_row.has_per_row_losses(self.model)

    def _own_step(self, method: str, batch: Batch) -> Measurement:
        stateful = {id(metric) for metric in self.metrics}
        for tracker in self.model.metrics:
            if id(tracker) not in stateful:
                tracker.reset_state()  # So that the step reports this batch's loss.
        logs = tf_compat.with_autograph(getattr(self.model, method))(batch)
        logs = dict(logs) if isinstance(logs, Mapping) else {}
        scalars = {k: tf.cast(v, tf.float32) for k, v in logs.items() if tf.is_tensor(v)}
        scalars = {key: value for key, value in scalars.items() if value.shape.rank == 0}
        losses = [value for key, value in scalars.items() if "loss" in key]
        if not losses:
            raise ValueError(
                f"The {method} of entry {self.name!r} reports no loss. Return a dict with the "
                'batch\'s mean loss under "loss".'
            )
        total = scalars["total_loss"] if "total_loss" in scalars else tf.add_n(losses)
        return Measurement(None, {"loss": total, **scalars})

    def _overrides(self, method: str) -> bool:
        model = self.model
        return method in vars(model) or getattr(type(model), method) is not getattr(
            keras.Model, method
        )


def as_task(name: str, target: object) -> Task:
    """Returns the task of a registry's entry.

    Raises:
        TypeError: It is neither a Keras 3 model nor an Objective, or has no Keras optimizer.
        ValueError: It is a model that is not compiled.
    """
    versions.refuse_keras_2(target, f"Entry {name!r}")
    task: Task
    if isinstance(target, Objective):
        task = ObjectiveTask(name, target)
    elif not isinstance(target, keras.Model):
        raise TypeError(
            f"Entry {name!r} is a {type(target).__name__}, which cannot be trained. Register a "
            "compiled Keras model, or wrap a loss function in dd.Objective."
        )
    elif not target.compiled:
        raise ValueError(f"Entry {name!r} is not compiled. Call its compile() in the scope.")
    else:
        task = ModelTask(name, target)
    if not task.runs_own_step() and not isinstance(task.optimizer, keras.Optimizer):
        raise TypeError(
            f"Entry {name!r} needs a Keras 3 optimizer, such as keras.optimizers.Adam(); got "
            f"{task.optimizer!r}."
        )
    return task


def unique(things: Iterable[_Thing]) -> list[_Thing]:
    """Drops repeats by identity, since variables compare element by element."""
    return list({id(thing): thing for thing in things}.values())


def identities(things: Iterable[object]) -> tuple[Hashable, ...]:
    return tuple(map(id, things))


def built_in_scope(
    strategy: tf.distribute.Strategy, build: Callable[..., object]
) -> Callable[..., object]:
    """Returns `build` made to create its variables outside the trace that calls it.

    A `tf.function` in which variables are made is traced a second time.
    """

    def build_outside(*arguments: object) -> object:
        with graphs.at_top_level(strategy):
            return build(*arguments)

    return build_outside


def _joined(leaf: Batch, meetings: Meetings) -> Batch:
    if not can_join(leaf):
        return leaf
    whole = meetings.join(leaf)
    if (mask := keras_compat.mask_of(leaf)) is not None:
        keras_compat.set_mask(whole, meetings.join(mask))
    return whole


def _reduced(reduce: Callable[[tf.Tensor], tf.Tensor], loss: tf.Tensor) -> tf.Tensor:
    loss = tf.convert_to_tensor(loss)
    return loss if loss.shape.rank == 0 else reduce(loss)


def _takes_training(function: Callable[..., object]) -> bool:
    """Whether `training` is a parameter that is still free: a partial that fixes it means that."""
    if "training" in getattr(function, "keywords", {}):
        return False
    try:
        return "training" in list(inspect.signature(function).parameters)[1:]
    except ValueError:  # Built-in functions may have no signature.
        return False
