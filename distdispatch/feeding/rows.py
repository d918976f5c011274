"""The rows of arrays, in an order that is a function of the seed and the position."""

import math
from collections.abc import Iterator

import numpy as np
import optree

from distdispatch.checks import checked_seed, whole_number
from distdispatch.feeding.stacking import Item, Rows, as_rows, flatten, is_list, is_sparse, name_of
from distdispatch.policies import draws


def slices(
    arrays: Item, *, epochs: int | None = None, shuffle: bool = False, seed: int = 0
) -> "Slices":
    """Returns the rows of a nest of arrays, as an iterable.

    Args:
        arrays: An array, or tuples and dicts of them. The outermost list is structure too, and
            lists further in are arrays. Arrays are not copied, and may be SciPy's sparse ones.
        epochs: How often to go through the rows; `None` is for ever.
        shuffle: Whether each epoch has an order of its own.
        seed: Decides those orders.

    Raises:
        ValueError: There are no rows, or the arrays differ in length.

    >>> rows = dd.slices({"x": np.arange(3), "name": ["a", "b", "c"]}, epochs=1)
    >>> [(int(row["x"]), str(row["name"])) for row in rows]
    [(0, 'a'), (1, 'b'), (2, 'c')]
    """
    if epochs is not None:
        epochs = whole_number("epochs", epochs, least=1)
    leaves, structure = flatten(tuple(arrays) if isinstance(arrays, list) else arrays, is_list)
    names = [name_of("arrays", path) for path in structure.paths()]
    tables = list(map(_as_table, leaves, names))
    lengths = [table.shape[0] for table in tables]
    if not any(lengths):
        raise ValueError("slices() got no rows. Pass at least one array that is not empty.")
    if len(set(lengths)) > 1:
        found = ", ".join(f"{name} has {rows}" for name, rows in zip(names, lengths, strict=True))
        raise ValueError(f"The arrays must have equally many rows, but {found}.")
    return Slices(tables, structure, epochs, checked_seed(seed) if shuffle else None)


def _as_table(leaf: object, name: str) -> Rows:
    if is_sparse(leaf):
        return leaf.tocsr()  # The only sparse format whose rows are quick to index.
    array = as_rows(leaf, name) if isinstance(leaf, list) else np.asarray(leaf)
    if not array.ndim:
        raise ValueError(
            f"{name} is a single value, which has no rows. The outermost list is structure: "
            "for one array, write slices(np.array([1, 2, 3]))."
        )
    return array


class Slices:
    """What `slices` returns. It can be read again, and from any position."""

    def __init__(
        self, tables: list[Rows], structure: optree.PyTreeSpec, epochs: int | None, seed: int | None
    ) -> None:
        self._tables = tables
        self._structure = structure
        self._rows: int = tables[0].shape[0]
        self._seed = seed
        self.length = math.inf if epochs is None else self._rows * epochs
        self.outline = f"{self._rows} rows, seed {seed}"

    def __iter__(self) -> Iterator[Item]:
        return map(self.take, self.indices(0, None))

    def indices(self, start: int, batch_size: int | None) -> Iterator[np.ndarray]:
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

    def take(self, index: np.ndarray) -> Item:
        """Returns one row, or a batch of rows."""
        return self._structure.unflatten([table[index] for table in self._tables])

    def _orders(self, start: int) -> Iterator[np.ndarray]:
        epoch, skipped = divmod(start, self._rows)
        while epoch * self._rows < self.length:
            if self._seed is None:
                yield np.arange(skipped, self._rows)
            else:
                yield draws.permutation(self._seed, epoch, self._rows)[skipped:]
            epoch, skipped = epoch + 1, 0
