"""Compiled models and Objectives, in the one form that the training step takes."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import layer_places, versions
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches, scopes
from distdispatch.training.objective import Objective

Scalars = dict[str, tf.Tensor]


class Task(abc.ABC):
    """An entry to train.

    Attributes:
        holders: The models, variables and generators that the entry needs restored.
    """

    def __init__(self, name: str, optimizer: Any, trains: Iterable[Any], uses: Iterable[Any] = ()):
        self.name = name
        self.optimizer = optimizer
        self._trains = list(trains)
        self.holders = [*self._trains, *uses]

    @abc.abstractmethod
    def measure(self, batch: Any, training: bool) -> Scalars:
        """Returns the shard's mean "loss" and other scalars, and updates `metrics`."""

    def runs_own_step(self, training: bool = True) -> bool:
        """Whether `measure` calls an overridden `train_step` or `test_step`."""
        return False

    @property
    def metrics(self) -> list[keras.Metric]:
        """The metrics that keep state from step to step."""
        return []

    @property
    def optimizers(self) -> list[Any]:
        return [self.optimizer]

    @property
    def variables(self) -> list[Any]:
        return unique(v for holder in self.holders for v in scopes.variables_of(holder))

    @property
    def trainable(self) -> list[Any]:
        return unique(v for part in self._trains for v in scopes.variables_of(part) if v.trainable)

    @property
    def is_built(self) -> bool:
        layers = [holder for holder in self.holders if isinstance(holder, keras.Layer)]
        return all(inner.built for layer in layers for _, inner in layer_places.walk(layer))


class ObjectiveTask(Task):
    def __init__(self, name: str, objective: Objective) -> None:
        super().__init__(name, objective.optimizer, objective.trains, objective.uses)
        for holder in self.holders:
            versions.refuse_keras_2(holder, f"A model of entry {name!r}")
            if not hasattr(holder, "variables") and not scopes.variables_of(holder):
                raise TypeError(
                    f"Entry {name!r} lists {holder!r}, which has no variables. `trains` and `uses` "
                    "take models, layers, variables and seed generators."
                )
        self._loss_fn = tf_compat.with_autograph(objective.loss_fn)

    def measure(self, batch: Any, training: bool) -> Scalars:
        result = self._loss_fn(batch)
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if values.get("loss") is None:
            raise ValueError(
                f"The loss_fn of entry {self.name!r} returned no loss. Return one loss per "
                'example, or a dict with that under "loss".'
            )
        loss, rows = tf.convert_to_tensor(values.pop("loss")), batches.count_rows(batch)
        fits = loss.shape[:1].is_compatible_with([rows if isinstance(rows, int) else None])
        if loss.shape.rank == 0 or not fits:
            raise ValueError(
                f"The loss_fn of entry {self.name!r} returned shape {loss.shape}. Return one loss "
                "per example: the Trainer takes the mean over all devices."
            )
        wide = tf.float64 if loss.dtype == tf.float64 else tf.float32
        others = {key: tf.reduce_mean(tf.cast(value, wide)) for key, value in values.items()}
        return {"loss": tf.reduce_mean(tf.cast(loss, wide)), **others}


class ModelTask(Task):
    def __init__(self, name: str, model: keras.Model) -> None:
        super().__init__(name, model.optimizer, [model])
        self.model = model

    @property
    def metrics(self) -> list[keras.Metric]:
        return [m for m in keras_compat.metrics_besides_losses(self.model) if m.name != "loss"]

    @property
    def optimizers(self) -> list[Any]:
        attributes = vars(self.model).values() if self.runs_own_step() else ()
        return unique(o for o in (self.optimizer, *attributes) if isinstance(o, keras.Optimizer))

    def measure(self, batch: Any, training: bool) -> Scalars:
        if self.runs_own_step(training):
            return self._own_step("train_step" if training else "test_step", batch)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        prediction = keras_compat.forward(self.model, x, training)
        arguments = (x, y, prediction, weights)
        loss, parts = keras_compat.loss_with_parts(self.model, *arguments, training=training)
        self.model.compute_metrics(*arguments)
        return {"loss": loss, **parts}

    def runs_own_step(self, training: bool = True) -> bool:
        return _overrides(self.model, "train_step" if training else "test_step")

    def _own_step(self, method: str, batch: Any) -> Scalars:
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
        return {"loss": tf.add_n(losses), **scalars}


def as_task(name: str, target: Any) -> Task:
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


def unique(things: Iterable[Any]) -> list[Any]:
    """Drops repeats by identity, since variables compare element by element."""
    return list({id(thing): thing for thing in things}.values())


def _overrides(model: keras.Model, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)
