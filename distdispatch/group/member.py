"""One model of a group: its device, snapshots of its state, and calls on a snapshot."""

import contextlib
import functools
import threading
from collections.abc import Callable, MutableMapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import layer_places
from distdispatch.compat import layers as layers_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch
from distdispatch.engines.tracing import Traces
from distdispatch.feeding.stacking import Item
from distdispatch.weights.formats.detect import open_weights

# Values by variable id. Tensors never change, so a snapshot can be read while training goes on.
Snapshot = dict[int, tf.Tensor]
Store = MutableMapping[str, np.ndarray]


class Member:
    """A model and its device.

    Attributes:
        tracing: Held around Python calls of the model, which keep state on its layers.
    """

    def __init__(self, name: str, model: keras.Model, device: str) -> None:
        self.name = name
        self.model = model
        self.device = device
        self.tracing = threading.RLock()
        # Initial values, for the variables that were made after a snapshot was taken.
        self._initial: Snapshot = {}
        self._served: list[keras.Variable] = []
        self._traces = Traces(self._forward)
        self._is_built = False
        if all(layer.built for _, layer in layer_places.walk(model)):
            with tf.device(device):
                self._adopt_variables()

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self.model.variables, *(v for o in self._optimizers for v in o.variables)]

    @property
    def _optimizers(self) -> list[keras.Optimizer]:
        return [o for o in list(vars(self.model).values()) if isinstance(o, keras.Optimizer)]

    def build(self, x: Batch) -> None:
        """Makes a subclassed model's variables, outside any graph and before any is changed."""
        with self.tracing, tf.init_scope(), tf.device(self.device):
            if self._is_built:
                return
            if type(self.model).call is not keras.Model.call:
                self.model(tf.nest.map_structure(_symbolic, x))
            self._adopt_variables()

    def snapshot(self) -> Snapshot:
        with tf.device(self.device):
            return {id(variable): tf.identity(variable.value) for variable in self.variables}

    def checked_snapshot(self) -> Snapshot:
        """Returns a snapshot, or raises if a weight is NaN or infinite."""
        snapshot = self.snapshot()
        for variable in self.model.trainable_variables:
            if not np.isfinite(snapshot[id(variable)].numpy()).all():
                raise FloatingPointError(
                    f"Training made {variable.path!r} NaN or infinite. Check the data, and try a "
                    "lower learning rate."
                )
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        with tf.device(self.device):
            for variable, value in self._values(snapshot, self.variables):
                variable.assign(value)

    def predict(self, snapshot: Snapshot, x: Item) -> Item:
        batch = batches.as_tensors(x, f"The input of model {self.name!r}")
        if not self._is_built:
            self.build(batch)
        with tf.device(self.device):
            values = tuple(value for _, value in self._values(snapshot, self._served))
            outputs = self._traces(batch, values)
        return tf.nest.map_structure(lambda output: output.numpy(), outputs)

    def save(self, snapshot: Snapshot, path: Path) -> None:
        self._require_built()
        saver = threading.current_thread()

        def from_snapshot(save_own: Callable[[Store], None], store: Store) -> None:
            with scope if threading.current_thread() is saver else contextlib.nullcontext():
                save_own(store)

        # The scope cannot be around all of save_weights, which makes variables of its own.
        with self.tracing, tf.device(self.device), contextlib.ExitStack() as stack:
            scope = keras.StatelessScope(self._values(snapshot, self.variables))
            inner = [
                o for outer in self._optimizers for o in optimizers_compat.inner_optimizers(outer)
            ]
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
        with self.tracing, tf.device(self.device):
            if extra := layers - set(layers_compat.saved_layout(self.model)[0]):
                raise ValueError(
                    f"{path} holds layers that the model lacks, such as {min(extra)!r}."
                )
            self.model.load_weights(path)

    def refresh_after_load(self) -> bool:
        """Returns whether graphs must be traced again: Normalization copies weights into them."""
        keeping = [
            layer for _, layer in layer_places.walk(self.model) if hasattr(layer, "finalize_state")
        ]
        with tf.device(self.device):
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

    def _values(
        self, snapshot: Snapshot, variables: list[keras.Variable]
    ) -> list[tuple[keras.Variable, tf.Tensor]]:
        # An own train_step may have built an optimizer since. Its state started as zeros.
        found = [(v, snapshot.get(id(v), self._initial.get(id(v)))) for v in variables]
        return [(v, tf.zeros(v.shape, v.dtype) if value is None else value) for v, value in found]

    def _forward(self, x: Batch, values: tuple[tf.Tensor, ...]) -> Batch:
        # The scope makes this thread alone see other values in the variables.
        with self.tracing, keras.StatelessScope(list(zip(self._served, values, strict=True))):
            return tf_compat.with_autograph(keras_compat.forward)(self.model, x, False)

    def _require_built(self) -> None:
        if not self._is_built:
            raise ValueError(
                f"Model {self.name!r} is not built, so it has no weights yet. Call predict on a "
                "batch first."
            )


def _symbolic(tensor: tf.Tensor | tf.SparseTensor) -> keras.KerasTensor:
    is_sparse = isinstance(tensor, tf.SparseTensor)
    return keras.KerasTensor([None, *tensor.shape[1:]], tensor.dtype.name, sparse=is_sparse)
