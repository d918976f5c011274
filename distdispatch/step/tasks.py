"""Compiled models and Objectives, in the one form that the training step takes."""

import abc
import contextlib
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import layer_places, versions
from distdispatch.compat import losses as losses_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch
from distdispatch.step import per_row
from distdispatch.step.objective import Holder, Objective
from distdispatch.step.watched import Watched

Variable: TypeAlias = keras.Variable  # Or a tf.Variable, which an Objective may train as well.
_Thing = TypeVar("_Thing")


class Mode(enum.Enum):
    """What a step is for. The value is the method that a model may override for it."""

    TRAIN = "train_step"
    TEST = "test_step"
    PREDICT = "predict_step"


@dataclasses.dataclass(frozen=True)
class Output:
    """An entry's forward pass, as on one device.

    Attributes:
        objective: The scalar to differentiate, or None if the entry has updated itself.
        scalars: "loss" and the other values to report.
    """

    objective: tf.Tensor | None = None
    scalars: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    predictions: Batch = ()


class Task(abc.ABC):
    """An entry to train.

    Attributes:
        holders: The models, variables and generators that the entry needs restored.
        outside: The variables that its traces use and no checkpoint holds.
    """

    def __init__(self, name: str, trains: Iterable[Holder], uses: Iterable[Holder] = ()) -> None:
        self.name = name
        self._trains = list(trains)
        self.holders = [*self._trains, *uses]
        self.outside = Watched()

    @property
    @abc.abstractmethod
    def optimizer(self) -> keras.Optimizer: ...

    @abc.abstractmethod
    def forward(self, batch: Batch, mode: Mode) -> Output:
        """Traces the forward pass, and updates `metrics`."""

    def scores(self, outputs: Batch) -> dict[str, float]:
        """Returns the metrics that need an evaluation's `Output.predictions` all at once."""
        return {}

    def runs_own_step(self, mode: Mode = Mode.TRAIN) -> bool:
        """Whether `forward` calls a method that the model overrides, such as `train_step`."""
        return False

    @property
    def updates_unseen(self) -> bool:
        """Whether it has an own `train_step` that is not declared to run on shards."""
        return self.runs_own_step() and not per_row.is_declared(self.holders[0])

    @property
    def metrics(self) -> list[keras.Metric]:
        """The metrics that keep state from step to step."""
        return []

    @property
    def trackers(self) -> list[keras.Metric]:
        """All the metrics of its models, those of the losses included."""
        return [m for holder in self.holders for m in getattr(holder, "metrics", ())]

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

    def declared(self) -> list[str]:
        """The names of its parts that are declared `per_row`."""
        parts = (part for part in self._declarable() if per_row.is_declared(part))
        return [str(getattr(part, "name", getattr(part, "__name__", part))) for part in parts]

    def _declarable(self) -> list[object]:
        return [*self.layers]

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

    @property
    def optimizer(self) -> keras.Optimizer:
        return self._objective.optimizer

    def forward(self, batch: Batch, mode: Mode) -> Output:
        if mode is Mode.PREDICT:
            if self._objective.predict_fn is None:
                raise ValueError(
                    f"Entry {self.name!r} is an Objective, which only has a loss. Give it a "
                    "predict_fn, such as its model."
                )
            return Output(predictions=self._call(self._objective.predict_fn, batch, mode))
        result = self._call(self._objective.loss_fn, batch, mode)
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if values.get("loss") is None:
            raise ValueError(
                f"The loss_fn of entry {self.name!r} returned no loss. Return one loss per "
                'example, or a dict with that under "loss".'
            )
        if self._objective.score_fn is not None and "outputs" not in values:
            raise ValueError(
                f'Entry {self.name!r} has a score_fn, so its loss_fn must return "outputs" for it.'
            )
        outputs = () if self._objective.score_fn is None else values.pop("outputs")
        loss = tf.convert_to_tensor(values.pop("loss"))
        wide = tf.float64 if loss.dtype == tf.float64 else tf.float32
        mean = tf.reduce_mean(tf.cast(loss, wide))
        others = {key: tf.reduce_mean(tf.cast(value, wide)) for key, value in values.items()}
        return Output(mean, {"loss": mean, **others}, outputs if mode is Mode.TEST else ())

    def scores(self, outputs: Batch) -> dict[str, float]:
        found = self._objective.score_fn(outputs) if self._objective.score_fn else {}
        return {name: float(value) for name, value in found.items()}

    def _declarable(self) -> list[object]:
        return [*self.layers, self._objective.loss_fn]

    def _call(self, function: Callable[..., Batch], batch: Batch, mode: Mode) -> Batch:
        settings = {"training": mode is Mode.TRAIN} if _takes_training(function) else {}
        call = tf_compat.with_autograph(function)
        call = per_row.on_shards(call) if per_row.is_declared(function) else call
        with per_row.marking(self.layers):
            return call(batch, **settings)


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

    def runs_own_step(self, mode: Mode = Mode.TRAIN) -> bool:
        model, method = self.model, mode.value
        is_overridden = getattr(type(model), method) is not getattr(keras.Model, method)
        return is_overridden or method in vars(model)

    def forward(self, batch: Batch, mode: Mode) -> Output:
        model = self.model
        with self._declarations():
            if self.runs_own_step(mode):
                return self._own_step(batch, mode)
            x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
            prediction = keras_compat.forward(model, x, mode is Mode.TRAIN)
            if mode is Mode.PREDICT:
                return Output(predictions=prediction)
            arguments = (x, y, prediction, weights)
            loss, parts = losses_compat.loss_with_parts(model, arguments, mode is Mode.TRAIN)
            model.compute_metrics(*arguments)
        scalars = {name: _reduced(tf.reduce_mean, v) for name, v in {"loss": loss, **parts}.items()}
        return Output(_reduced(tf.reduce_sum, loss), scalars)

    def _declarable(self) -> list[object]:
        wrappers = [*losses_compat.compiled_losses(self.model), *with_inner_metrics(self.metrics)]
        return [*self.layers, *wrappers, *map(losses_compat.wrapped_function, wrappers)]

    @contextlib.contextmanager
    def _declarations(self) -> Iterator[None]:
        """Marks what is per row, also among the losses and metrics that Keras is yet to build."""

        def mark(find: Callable[[], Iterable[object]], stack: contextlib.ExitStack) -> None:
            stack.enter_context(per_row.marking(find()))

        losses, metrics = keras_compat.compiled_loss_and_metrics(self.model)
        mark_losses = functools.partial(mark, lambda: losses_compat.compiled_losses(self.model))
        mark_metrics = functools.partial(mark, lambda: with_inner_metrics(self.metrics))
        with (
            per_row.marking(self.layers),
            losses_compat.once_built(losses, mark_losses),
            losses_compat.once_built(metrics, mark_metrics),
        ):
            yield

    def _own_step(self, batch: Batch, mode: Mode) -> Output:
        is_declared = per_row.is_declared(self.model)
        method = tf_compat.with_autograph(getattr(self.model, mode.value))
        method = per_row.on_shards(method) if is_declared else method
        if mode is Mode.PREDICT:
            return Output(predictions=method(batch))
        stateful = {id(metric) for metric in self.metrics}
        for tracker in self.model.metrics:
            if id(tracker) not in stateful:
                tracker.reset_state()  # So that the step reports this batch's loss.
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                members = list(optimizers_compat.family(optimizer))
                stack.enter_context(optimizers_compat.on_one_device(members))
                if is_declared:
                    apply = per_row.on_shards(_averaging_gradients(optimizer.apply), is_on=False)
                    stack.enter_context(keras_compat.with_methods(optimizer, {"apply": apply}))
            logs = method(batch)
        logs = dict(logs) if isinstance(logs, Mapping) else {}
        scalars = {k: tf.cast(v, tf.float32) for k, v in logs.items() if tf.is_tensor(v)}
        scalars = {key: value for key, value in scalars.items() if value.shape.rank == 0}
        losses = [value for key, value in scalars.items() if "loss" in key]
        if not losses:
            raise ValueError(
                f"The {mode.value} of entry {self.name!r} reports no loss. Return a dict with the "
                'batch\'s mean loss under "loss".'
            )
        total = scalars["total_loss"] if "total_loss" in scalars else tf.add_n(losses)
        return Output(None, {"loss": total, **scalars})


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


def with_inner_metrics(metrics: Iterable[keras.Metric]) -> list[keras.Metric]:
    """Returns these metrics and all that they hold, at any depth."""
    return unique(
        one
        for metric in metrics
        for one in (metric, *with_inner_metrics(keras_compat.inner_metrics(metric)))
    )


def _averaging_gradients(apply: Callable[..., None]) -> Callable[..., None]:
    """Returns `apply` for an own step on a shard: the shards' gradients are averaged first."""

    def averaging(grads: Sequence[tf.Tensor | None], *args: object, **kwargs: object) -> None:
        dense = [None if one is None else tf.convert_to_tensor(one) for one in grads]
        apply(per_row.whole_batch(dense), *args, **kwargs)

    return averaging


def _reduced(reduce: Callable[[tf.Tensor], tf.Tensor], loss: tf.Tensor) -> tf.Tensor:
    loss = tf.convert_to_tensor(loss)
    return loss if loss.shape.rank == 0 else reduce(loss)


def _takes_training(function: Callable[..., object]) -> bool:
    """Whether `training` is a parameter that is still free: a partial that fixes it means that."""
    if isinstance(function, keras.Layer):
        return False  # It does not train unless it is told to.
    if "training" in getattr(function, "keywords", {}):
        return False
    try:
        return "training" in list(inspect.signature(function).parameters)[1:]
    except ValueError:  # Built-in functions may have no signature.
        return False
