"""Stacks items into a batch."""

import collections
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
import optree

if TYPE_CHECKING:
    from scipy.sparse import spmatrix

Item: TypeAlias = Any  # Whatever the user's source gives: usually a nest of arrays.
Rows: TypeAlias = "np.ndarray | spmatrix"


def is_sparse(value: object) -> TypeGuard["spmatrix"]:
    """Whether `value` is one of SciPy's sparse matrices or arrays. SciPy need not be installed."""
    return type(value).__module__.startswith("scipy.sparse")


def stack(items: Sequence[Item]) -> Item:
    """Returns the nest whose leaves hold the items' leaves along a new first axis.

    Lists become tuples, unless they hold only numbers or only strings: those are arrays.

    Raises:
        ValueError: The items differ in their structure, or in the shape or kind of a leaf.
    """
    leaves, structures = zip(*(flatten(item, _is_array) for item in items), strict=True)
    first = structures[0]
    for number, other in enumerate(structures):
        if other != first:
            raise ValueError(
                f"Cannot stack a batch: item 0 has the structure {first}, and item {number} has "
                f"{other}. Give every item the same structure."
            )
    columns = zip(zip(*leaves, strict=True), first.paths(), strict=True)
    return first.unflatten(as_rows(column, name_of("item", path)) for column, path in columns)


def as_rows(values: Sequence[object], name: str) -> Rows:
    """Returns one array with a row per value."""
    if all(isinstance(value, bytes) for value in values):
        return np.array(values, object)  # NumPy's own bytes type drops trailing zeros.
    if all(map(is_sparse, values)):
        import scipy.sparse

        return scipy.sparse.vstack([row.reshape(1, -1) for row in filter(is_sparse, values)], "csr")
    rows = [np.asarray(value) for value in values]
    for number, row in enumerate(rows):
        if row.shape != rows[0].shape or _kind(row) != _kind(rows[0]):
            raise ValueError(
                f"Cannot stack {name}: row 0 holds {_kind(rows[0])} of shape {rows[0].shape}, and "
                f"row {number} holds {_kind(row)} of shape {row.shape}. Pad or convert them first."
            )
    return np.stack(rows)


def name_of(root: str, path: Sequence[object]) -> str:
    """Names a leaf as Python would reach it, such as `item[0]['x']`."""
    return root + "".join(f"[{key!r}]" for key in path)


def flatten(nest: Item, is_array: Callable[[object], bool]) -> tuple[list[Item], optree.PyTreeSpec]:
    """Returns the leaves of `nest`, and its structure in plain dicts and tuples.

    optree alone would take a mapping of another class, such as a tokenizer's output, for a leaf.
    """

    def plain(node: Item) -> Item:
        if isinstance(node, Mapping):
            return {key: plain(part) for key, part in node.items()}
        if not isinstance(node, tuple | list) or is_array(node):
            return node
        parts = map(plain, node)
        return type(node)(*parts) if optree.is_namedtuple(node) else tuple(parts)

    return optree.tree_flatten(plain(nest), is_list)


def is_list(value: object) -> bool:
    return isinstance(value, list | collections.deque)


def _kind(array: np.ndarray) -> str:
    return {"U": "text", "S": "bytes", "O": "objects"}.get(array.dtype.kind, "numbers")


def _is_array(value: object) -> bool:
    """Whether a list holds only numbers, only strings or only such lists."""
    if not isinstance(value, list):
        return False
    if all(isinstance(element, list) for element in value):
        return all(map(_is_array, value))
    return any(all(isinstance(e, kind) for e in value) for kind in (numbers.Number, str, bytes))
