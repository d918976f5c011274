"""Every variable that a run has at one moment, with the records that a checkpoint keeps of them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import layer_places
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices import batches, scopes
from distdispatch.run_format import Manifest, Record
from distdispatch.step import optimizers
from distdispatch.step.tasks import Task, unique
from distdispatch.training.saving.keys import keys_of, kind_of

Variable: TypeAlias = "tf.Variable | keras.Variable"


class Inventory:
    """Lists variables itself: `tf.train.Checkpoint` silently misses some of a Keras model's.

    Attributes:
        variables: The variables, in the order of `records`.
        models: Each model's weights by layer.
        optimized: The keys of the variables that each entry's optimizers were built for. An
            optimizer that entries share belongs to the first of them.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        seeds: keras.random.SeedGenerator | None = None,
        earlier_optimizers: Mapping[str, keras.Optimizer] | None = None,
        captured: Iterable[tuple[str, Variable]] = (),
    ) -> None:
        """Lists each variable once, under the first role that it has.

        Args:
            tasks: The entries.
            seeds: The run's own generator. Without it, the models' weights alone are listed.
            earlier_optimizers: Those that the entries have had, each under a lasting name.
            captured: The variables that the entries' code reads, each with the code's name for it.
        """
        self.variables: list[tf.Variable] = []
        self.records: list[Record] = []
        self.models: list[Manifest] = []
        self._indices: dict[int, int] = {}
        self._layers: list[keras.Layer] = []
        for task in tasks:
            for holder in task.holders:
                if isinstance(holder, keras.Layer):
                    self._add_model(holder, task.name)
            for variable in (v for holder in task.holders for v in scopes.variables_of(holder)):
                if variable.name != "seed_generator_state":
                    self._add(variable, "model", task.name)
                elif seeds is not None:
                    self._add(variable, "seed", task.name)
        optimized = {}
        if seeds is not None:
            optimized = {task.name: self._add_optimizers(task) for task in tasks}
            self._add(seeds.state, "seed", None)
        for label, optimizer in (earlier_optimizers or {}).items():
            self._add_optimizer(optimizer, "idle_optimizer", label)
        for name, variable in captured:
            if scopes.storage(variable).shape.is_fully_defined():
                self._add(variable, "captured", None, name)
        for record, key in zip(self.records, keys_of(self.records, self.models), strict=True):
            record["key"] = key
        self.optimized = {
            entry: [self.records[index]["key"] for index in indices]
            for entry, indices in optimized.items()
        }

    def index_of(self, variable: Variable) -> int | None:
        return self._indices.get(id(scopes.storage(variable)))

    def values(self) -> list[np.ndarray]:
        """Returns a copy of each value on the host, which later steps do not change."""
        return list(map(read, self.variables))

    def assign(self, values: Iterable[tuple[int, np.ndarray]]) -> None:
        """Takes (index, value) pairs."""
        assigned = set()
        for index, value in values:
            write(self.variables[index], value)
            assigned.add(index)
        # Layers such as Normalization keep a copy of their weights.
        for layer in unique(self._layers):
            if hasattr(layer, "finalize_state") and assigned & {*map(self.index_of, layer.weights)}:
                layer.finalize_state()

    def _add_model(self, model: keras.Layer, entry: str) -> None:
        self._layers += [layer for _, layer in layer_places.walk(model)]
        scales = layer_places.lora_scales(model)
        weights = []
        for variable, chain, position in layer_places.places(model):
            name = "/".join([*(name for name, _ in chain), variable.name])
            index = self._add(variable, "model", entry, name)
            weights.append({"variable": index, "layers": chain, "position": position})
            if id(variable) in scales:
                weights[-1]["lora_scale"] = scales[id(variable)]
        self.models.append({"entry": entry, "name": model.name, "weights": weights})

    def _add_optimizers(self, task: Task) -> list[int]:
        """Returns the indices of the variables that the optimizers were built for."""
        optimized: list[int | None] = []
        for optimizer in filter(None, task.optimizers):
            for member in optimizers_compat.family(optimizer):
                if self.index_of(member.variables[0]) is None:
                    optimized += map(self.index_of, optimizers_compat.optimized_variables(member))
                    self._add_optimizer(member, "optimizer", task.name)
        return [index for index in dict.fromkeys(optimized) if index is not None]

    def _add_optimizer(self, optimizer: keras.Optimizer, role: str, owner: str) -> None:
        first = len(self.records)
        for variable in optimizers.state_of(optimizer):
            self._add(variable, role, owner)
        for record in self.records[first:]:
            record["kind"] = kind_of(type(optimizer))

    def _add(
        self, variable: Variable, role: str, entry: str | None, name: str | None = None
    ) -> int:
        stored = scopes.storage(variable)
        if id(stored) not in self._indices:
            self._indices[id(stored)] = len(self.variables)
            self.variables.append(stored)
            self.records.append(
                {
                    "name": name or getattr(variable, "path", variable.name.partition(":")[0]),
                    "role": role,
                    "entry": entry,
                    "shape": stored.shape.as_list(),
                    "dtype": stored.dtype.name,
                    "trained": role == "model" and bool(variable.trainable),
                }
            )
        return self._indices[id(stored)]


def read(variable: tf.Variable) -> np.ndarray:
    return view(variable).copy()


def view(variable: tf.Variable) -> np.ndarray:
    """Returns the value on the host, where it may share the variable's memory."""
    first = scopes.copies(variable)[0]
    with tf.device(first.device):
        return np.asarray(first.read_value(), variable.dtype.as_numpy_dtype)


def copied(values: Iterable[np.ndarray], spare: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields copies, in the `spare` arrays where those fit: new memory is far slower to fill."""
    for value, room in zip(values, itertools.chain(spare, itertools.repeat(None)), strict=False):
        if room is None or (room.shape, room.dtype) != (value.shape, value.dtype):
            room = np.empty(value.shape, value.dtype)
        np.copyto(room, value)
        yield room


def write(variable: tf.Variable, value: np.ndarray | float) -> None:
    with batches.on_host():
        tensor = tf.convert_to_tensor(value, variable.dtype)
    for copy in scopes.copies(variable):
        with tf.device(copy.device):
            copy.assign(tensor, read_value=False)


def checked(records: Sequence[Record], values: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the values.

    Raises:
        FloatingPointError: One has diverged.
    """
    for record, value in zip(records, values, strict=True):
        is_odd = "float" in record["dtype"] and not np.isfinite(value).all()
        # A mask may hold -inf, and a variable that the code only refers to may hold anything.
        if is_odd and record["role"] != "captured" and (record["trained"] or np.isnan(value).any()):
            raise FloatingPointError(
                f"Variable {record['name']!r} of entry {record['entry']!r} is not finite. "
                "No checkpoint is replaced. Try a lower learning rate or gradient clipping."
            )
        yield value


def in_words(record: Record | None) -> str:
    if record is None:
        return "no such variable"
    return (
        f"{record['role']} variable {record['name']!r} of entry {record['entry']!r} "
        f"({record['dtype']}, shape {tuple(record['shape'])})"
    )


def layout(record: Record) -> tuple[list[int], str]:
    return record["shape"], record["dtype"]
