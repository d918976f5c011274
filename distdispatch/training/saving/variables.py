"""Every variable of a run, in a fixed order, with the records that a checkpoint keeps of them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import layer_places
from distdispatch.devices import scopes
from distdispatch.training.step import optimizers
from distdispatch.training.step.tasks import Task

_AUTOMATIC_NUMBER = re.compile(r"_\d+(?=/|_|$)")


class Inventory:
    """Lists variables itself: `tf.train.Checkpoint` silently misses some of a Keras model's."""

    def __init__(self, tasks: Sequence[Task], seeds: keras.random.SeedGenerator) -> None:
        self._variables: list[tf.Variable] = []
        self._indices: dict[int, int] = {}
        self.records: list[dict[str, Any]] = []
        self.models: list[dict[str, Any]] = []
        described = set()
        for task in tasks:
            for holder in task.holders:
                if isinstance(holder, keras.Layer) and id(holder) not in described:
                    described.add(id(holder))
                    self._describe(holder, task.name)
            for variable in task.variables:
                is_seed = variable.name == "seed_generator_state"
                self._add(variable, "seed" if is_seed else "model", task.name)
        for task in tasks:
            for optimizer in task.optimizers:
                if id(optimizer) not in described:
                    described.add(id(optimizer))
                    for variable in optimizers.variables_of(optimizer):
                        self._add(variable, "optimizer", task.name)
        self._add(seeds.state, "seed", None)

    def arrays(self) -> Iterator[np.ndarray]:
        """Yields each value, and raises rather than hand out a diverged one."""
        for variable, record in zip(self._variables, self.records, strict=True):
            array = np.asarray(scopes.copies(variable)[0].numpy(), variable.dtype.as_numpy_dtype)
            odd = variable.dtype.is_floating and not np.isfinite(array).all()
            if odd and (variable.trainable or np.isnan(array).any()):  # A mask may hold -inf.
                raise FloatingPointError(
                    f"Variable {record['name']!r} of entry {record['entry']!r} is not finite. "
                    "No checkpoint is replaced. Try a lower learning rate or gradient clipping."
                )
            yield array

    def assign(self, arrays: Sequence[np.ndarray]) -> None:
        for variable, array in zip(self._variables, arrays, strict=True):
            for copy in scopes.copies(variable):
                copy.assign(array, read_value=False)

    def difference(self, saved: Sequence[dict[str, Any]]) -> str | None:
        """Says how the saved records differ from these, apart from Keras's automatic numbers."""
        for index in range(max(len(saved), len(self.records))):
            then, now = (r[index] if index < len(r) else None for r in (saved, self.records))
            if _identity(then) != _identity(now):
                return f"it has {_in_words(then)} where this run has {_in_words(now)}"
        return None

    def _describe(self, model: keras.Layer, entry: str) -> None:
        weights = []
        for variable, chain, position in layer_places.places(model):
            name = "/".join([*(name for name, _ in chain), variable.name])
            index = self._add(variable, "model", entry, name)
            weights.append({"variable": index, "layers": chain, "position": position})
        self.models.append({"entry": entry, "name": model.name, "weights": weights})

    def _add(self, variable: Any, role: str, entry: str | None, name: str | None = None) -> int:
        stored = scopes.storage(variable)
        if id(stored) not in self._indices:
            self._indices[id(stored)] = len(self._variables)
            self._variables.append(stored)
            self.records.append(
                {
                    "name": name or getattr(variable, "path", variable.name.partition(":")[0]),
                    "role": role,
                    "entry": entry,
                    "shape": stored.shape.as_list(),
                    "dtype": stored.dtype.name,
                }
            )
        return self._indices[id(stored)]


def _identity(record: dict[str, Any] | None) -> Any:
    if record is None:
        return None
    name = _AUTOMATIC_NUMBER.sub("", record["name"])
    # Keras derives other names from the scope that a layer happened to be built in.
    name = name if record["role"] == "model" else name.rpartition("_")[2]
    return name, record["role"], record["entry"], record["shape"], record["dtype"]


def _in_words(record: dict[str, Any] | None) -> str:
    if record is None:
        return "no further variable"
    return (
        f"{record['role']} variable {record['name']!r} of entry {record['entry']!r} "
        f"({record['dtype']}, shape {tuple(record['shape'])})"
    )
