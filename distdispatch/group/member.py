"""One model of a group: its device, snapshots of its state, and calls on a snapshot."""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import layer_places
from distdispatch.compat import layers as layers_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches
from distdispatch.engines.tracing import Traces
from distdispatch.weights.formats.detect import open_weights

# Values by variable id. Tensors never change, so a snapshot can be read while training goes on.
Snapshot = dict[int, tf.Tensor]


class Member:
    """Attributes: `tracing` guards Python calls of the model, which keep state on its layers."""

    def __init__(self, name: str, model: keras.Model, device: str) -> None:
        self.name = name
        self.model = model
        self.device = device
        self.tracing = threading.RLock()
        # The values that variables had when they were made, for snapshots older than they are.
        self._initial: Snapshot = {}
        self._served: list[Any] = []
        self._traces = Traces(self._forward)
        self._is_built = False
        if all(layer.built for _, layer in layer_places.walk(model)):
            with tf.device(device):
                self._adopt_variables()

    @property
    def variables(self) -> list[Any]:
        return [*self.model.variables, *(v for o in self._optimizers for v in o.variables)]

    @property
    def _optimizers(self) -> list[Any]:
        return [o for o in list(vars(self.model).values()) if isinstance(o, keras.Optimizer)]

    def build(self, x: Any) -> None:
        """Makes a subclassed model's variables, outside any graph and before any is changed."""
        with self.tracing, tf.init_scope(), tf.device(self.device):
            if self._is_built:
                return
            if type(self.model).call is not keras.Model.call:
                inputs = tf.nest.map_structure(
                    lambda t: keras.KerasTensor([None, *t.shape[1:]], t.dtype.name), x
                )
                self.model(inputs)
            self._adopt_variables()

    def snapshot(self) -> Snapshot:
        with tf.device(self.device):
            return {id(variable): tf.identity(variable.value) for variable in self.variables}

    def finished(self) -> Snapshot:
        """Returns the trained state, unless it is unfit to serve."""
        snapshot = self.snapshot()
        for variable in self.model.trainable_variables:
            if not np.isfinite(snapshot[id(variable)].numpy()).all():
                raise FloatingPointError(
                    f"Training made {variable.path!r} NaN or infinite. Check the data, and try a "
                    "lower learning rate."
                )
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        for variable, value in self._values(snapshot, self.variables):
            variable.assign(value)

    def predict(self, snapshot: Snapshot, x: Any) -> Any:
        batch = batches.as_tensors(x, f"The input of model {self.name!r}")
        if not self._is_built:
            self.build(batch)
        values = tuple(value for _, value in self._values(snapshot, self._served))
        with tf.device(self.device):
            outputs = self._traces(batch, values)
        return tf.nest.map_structure(lambda output: output.numpy(), outputs)

    def save(self, snapshot: Snapshot, path: Path) -> None:
        self._require_built()
        saver = threading.current_thread()

        def from_snapshot(save_own: Callable[[Any], None], store: Any) -> None:
            with scope if threading.current_thread() is saver else contextlib.nullcontext():
                save_own(store)

        # The scope cannot be around all of save_weights, which makes variables of its own.
        with self.tracing, contextlib.ExitStack() as stack:
            scope = keras.StatelessScope(self._values(snapshot, self.variables))
            inner = [o for outer in self._optimizers for o in keras_compat.inner_optimizers(outer)]
            layers = {id(layer): layer for _, layer in layer_places.walk(self.model)}.values()
            for owner in (*layers, *self._optimizers, *inner):
                method = functools.partial(from_snapshot, owner.save_own_variables)
                stack.enter_context(
                    keras_compat.with_methods(owner, {"save_own_variables": method})
                )
            self.model.save_weights(path)

    def load(self, path: Path) -> None:
        self._require_built()
        with open_weights(path) as file:
            stored = {name for name, tensor in file.tensors.items() if not tensor.is_optimizer}
        # Keras would pass over layers that the model lacks.
        layers = {name.rpartition("vars/")[0].rstrip("/") for name in stored}
        if extra := layers - set(layers_compat.saved_layout(self.model)[0]):
            raise ValueError(f"{path} holds layers that the model lacks, such as {min(extra)!r}.")
        with self.tracing:
            self.model.load_weights(path)

    def refresh(self) -> bool:
        """Returns whether graphs are stale after a load: Normalization copies weights into them."""
        keeping = [
            layer for _, layer in layer_places.walk(self.model) if hasattr(layer, "finalize_state")
        ]
        for layer in keeping:
            layer.finalize_state()
        if keeping:
            self._traces = Traces(self._forward)
        return bool(keeping)

    def _adopt_variables(self) -> None:
        optimizer = self.model.optimizer
        has_usual_step = type(self.model).train_step is keras.Model.train_step
        if has_usual_step and not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        self._served = list(self.model.variables)
        self._initial = self.snapshot()
        self._is_built = True

    def _values(self, snapshot: Snapshot, variables: list[Any]) -> list[tuple[Any, Any]]:
        # What neither knows is the state of an optimizer that a train_step of its own has built.
        found = [(v, snapshot.get(id(v), self._initial.get(id(v)))) for v in variables]
        return [(v, tf.zeros(v.shape, v.dtype) if value is None else value) for v, value in found]

    def _forward(self, x: Any, values: tuple[tf.Tensor, ...]) -> Any:
        # The scope makes this thread alone see other values in the variables.
        with self.tracing, keras.StatelessScope(list(zip(self._served, values, strict=True))):
            return tf_compat.with_autograph(keras_compat.forward)(self.model, x, False)

    def _require_built(self) -> None:
        if not self._is_built:
            raise ValueError(
                f"Model {self.name!r} is not built, so it has no weights yet. Call predict on a "
                "batch first."
            )
