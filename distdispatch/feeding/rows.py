"""The rows of arrays, in an order that is a function of the seed and the position."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from distdispatch.checks import checked_seed, whole_number
from distdispatch.feeding.nests import as_array, map_leaves
from distdispatch.policies import draws


def slices(
    arrays: Any, *, epochs: int | None = None, shuffle: bool = False, seed: int = 0
) -> "Slices":
    """Returns the rows of a nest of arrays, as an iterable.

    Args:
        arrays: An array, or tuples and dicts of them. The outermost list is structure too, and
            lists further in are arrays. Arrays are not copied.
        epochs: How often to go through the rows; `None` is for ever.
        shuffle: Whether each epoch has an order of its own.
        seed: Decides those orders.
    """
    if epochs is not None:
        epochs = whole_number("epochs", epochs, least=1)
    lengths: dict[str, int] = {}
    nest = _as_arrays(tuple(arrays) if isinstance(arrays, list) else arrays, "arrays", lengths)
    if not any(lengths.values()):
        raise ValueError("slices() got no rows. Pass at least one array that is not empty.")
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{path} has {rows}" for path, rows in lengths.items())
        raise ValueError(f"The arrays must have equally many rows, but {found}.")
    return Slices(nest, max(lengths.values()), epochs, checked_seed(seed) if shuffle else None)


def _as_arrays(nest: Any, path: str, lengths: dict[str, int]) -> Any:
    if isinstance(nest, Mapping):
        return {key: _as_arrays(part, f"{path}[{key!r}]", lengths) for key, part in nest.items()}
    if isinstance(nest, tuple):
        parts = [_as_arrays(part, f"{path}[{i}]", lengths) for i, part in enumerate(nest)]
        return type(nest)(*parts) if hasattr(nest, "_fields") else tuple(parts)
    if nest is None:
        return None
    array = as_array(nest, path) if isinstance(nest, list) else np.asarray(nest)
    if not array.ndim:
        raise ValueError(
            f"{path} is a single value, which has no rows. The outermost list is structure: "
            "for one array, write slices(np.array([1, 2, 3]))."
        )
    lengths[path] = len(array)
    return array


class Slices:
    """What `slices` returns. It can be read again, and from any position."""

    def __init__(self, arrays: Any, rows: int, epochs: int | None, seed: int | None) -> None:
        self._arrays = arrays
        self._rows = rows
        self.length = math.inf if epochs is None else rows * epochs
        self._seed = seed

    def __iter__(self) -> Iterator[Any]:
        return map(self.take, self.indices(0, None))

    def indices(self, start: int, batch_size: int | None) -> Iterator[Any]:
        """Yields row numbers from position `start`: one at a time, or as arrays."""
        pending = np.empty(0, np.int64)
        for order in self._orders(start):
            if batch_size is None:
                yield from order
                continue
            pending = np.concatenate([pending, order])
            while len(pending) >= batch_size:
                yield pending[:batch_size]
                pending = pending[batch_size:]
        if len(pending):
            yield pending

    def take(self, index: Any) -> Any:
        """Returns one row, or a batch of rows."""
        return map_leaves(lambda _, array: array[index], self._arrays)

    def _orders(self, start: int) -> Iterator[np.ndarray]:
        epoch, skipped = divmod(start, self._rows)
        while epoch * self._rows < self.length:
            if self._seed is None:
                yield np.arange(skipped, self._rows)
            else:
                yield draws.permutation(self._seed, epoch, self._rows)[skipped:]
            epoch, skipped = epoch + 1, 0
