"""One model's training in a generation: Keras's own, made stoppable and safe beside serving."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.compat.py_datasets import OpenShapes
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch
from distdispatch.feeding.stacking import Item
from distdispatch.group.member import Member

Data: TypeAlias = tuple[Item, ...] | Iterable[Item] | tf.data.Dataset | keras.utils.PyDataset
History: TypeAlias = dict[str, list[float]]
Logs: TypeAlias = dict[str, tf.Tensor]
_Step: TypeAlias = Callable[[Batch], Logs]
_Steps: TypeAlias = Callable[[Iterator[Batch]], Logs]
# Steps per call into the graph, where no callback needs single steps. Fewer calls mean less time in
# Python, where the models' threads wait for each other.
_FUSED_STEPS = 32


class StoppedError(Exception):
    """Another model has failed, or the group is closing."""


class Fitter:
    """Trains one model, and keeps its traced steps from one generation to the next."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._model = member.model
        self._functions: dict[int, tuple[_Steps, _Steps]] = {}
        self._optimizer = member.model.optimizer
        self._stop = threading.Event()

    def fit(self, source: Data, options: Mapping[str, Any], stop: threading.Event) -> History:
        self._stop, model = stop, self._model
        own_steps = model.steps_per_execution
        options = {"verbose": 0, **options}
        is_watched = any(
            options.get(key)
            for key in ("callbacks", "steps_per_epoch", "verbose", "validation_steps")
        )
        can_fuse = is_arrays(source) and not is_watched and own_steps == 1 and not model.run_eagerly
        # On a GPU, Keras's loop in the graph reads its conditions back from the device each step.
        steps = _FUSED_STEPS if can_fuse and self._member.device.startswith("CPU") else own_steps
        # Several steps in one call would see the open shapes, and not each batch's own.
        if isinstance(held_out := options.get("validation_data"), keras.utils.PyDataset):
            options["validation_data"], steps = OpenShapes(held_out), 1
        if isinstance(source, keras.utils.PyDataset):
            weights, shuffle = options.get("class_weight"), options.get("shuffle", True)
            source, steps = OpenShapes(source, weights, shuffle), 1
        try:
            with tf.device(self._member.device):
                self._install(steps)
                if is_arrays(source):
                    x, y, weights = keras.utils.unpack_x_y_sample_weight(source)
                    given = {} if weights is None else {"sample_weight": weights}
                    return dict(model.fit(x, y, **given, **options).history)
                if isinstance(source, tf.data.Dataset | OpenShapes):
                    return dict(model.fit(source, **options).history)
                return self._fit_batches(source, **options)
        finally:
            model.steps_per_execution = own_steps
            model.train_function = model.test_function = None

    def forget_traces(self) -> None:
        self._functions.clear()

    def _install(self, steps: int) -> None:
        model = self._model
        model.steps_per_execution = steps
        if self._optimizer is not model.optimizer:  # It was compiled again.
            self._optimizer = model.optimizer
            self.forget_traces()
        if steps not in self._functions:
            guarded = {
                name: self._guarded(getattr(model, name)) for name in ("train_step", "test_step")
            }
            with keras_compat.with_methods(model, guarded):
                model.make_train_function(force=True)
                model.make_test_function(force=True)
            self._functions[steps] = model.train_function, model.test_function
        model.train_function, model.test_function = map(self._stoppable, self._functions[steps])

    def _guarded(self, step: _Step) -> _Step:
        member = self._member
        converted = step if self._model.run_eagerly else tf_compat.with_autograph(step)

        @tf.autograph.experimental.do_not_convert
        def guarded(batch: Batch) -> Logs:
            with member.tracing:
                member.build(keras.utils.unpack_x_y_sample_weight(batch)[0])
                return converted(batch)

        return guarded

    def _stoppable(self, function: _Steps) -> _Steps:
        def stoppable(iterator: Iterator[Batch]) -> Logs:
            if self._stop.is_set():
                raise StoppedError
            if self._model.steps_per_execution == 1:
                # Keras 3.15 would read inside the graph, where a batch's own shape is unknown.
                iterator = iter([next(iterator)])
            return function(iterator)

        return stoppable

    def _fit_batches(
        self,
        source: Iterable[Item],
        *,
        epochs: int = 1,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        callbacks: list[keras.callbacks.Callback] | None = None,
        validation_data: Data | None = None,
        class_weight: Mapping[int, float] | None = None,
        shuffle: bool = True,
        verbose: int | str = 0,
    ) -> History:
        """Trains as `fit` does. `fit` itself drops the batches it read ahead, and hides errors."""
        model = self._model
        settings = {"verbose": verbose, "epochs": epochs, "steps": steps_per_epoch}
        hooks = keras.callbacks.CallbackList(
            callbacks, add_history=True, add_progbar=bool(verbose), model=model, **settings
        )
        model.stop_training, logs = False, {}
        hooks.on_train_begin()
        endless = self._passes(source)
        for epoch in range(initial_epoch, epochs):
            model.reset_metrics()
            hooks.on_epoch_begin(epoch)
            taken = (
                itertools.islice(endless, steps_per_epoch)
                if steps_per_epoch
                else self._one_pass(source)
            )
            for step, batch in enumerate(taken):
                hooks.on_train_batch_begin(step)
                tensors = batches.as_tensors(batch, f"A batch of model {self._member.name!r}")
                x, y, weights = keras.utils.unpack_x_y_sample_weight(tensors)
                # Metrics cover the epoch, as they do in `fit`.
                with keras_compat.with_methods(model, {"reset_metrics": lambda: None}):
                    logs = model.train_on_batch(x, y, weights, class_weight, return_dict=True)
                hooks.on_train_batch_end(step, logs)
                if model.stop_training:
                    break
            if validation_data is not None:
                x, y, weights = keras.utils.unpack_x_y_sample_weight(
                    validation_data if is_arrays(validation_data) else (validation_data,)
                )
                results = model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True)
                logs = {**logs, **{f"val_{key}": value for key, value in results.items()}}
            hooks.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        hooks.on_train_end(logs)
        return dict(model.history.history)

    def _passes(self, source: Iterable[Item]) -> Iterator[Item]:
        while True:
            yield from self._one_pass(source)

    def _one_pass(self, source: Iterable[Item]) -> Iterator[Item]:
        is_empty = True
        for batch in source:
            is_empty = False
            yield batch
        if is_empty:
            raise ValueError("Its source is empty, or has ended and cannot be read again.")


def is_arrays(source: Data) -> bool:
    return isinstance(source, tuple)
