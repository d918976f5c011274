"""Nests of tuples and dicts, and how items are stacked into a batch."""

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
    leaves, structures = zip(*(optree.tree_flatten(item, _is_array) for item in items), strict=True)
    first = structures[0]
    if any(map(_is_container, leaves[0])) or any(other != first for other in structures):
        plain = [_with_plain_containers(item, _is_array) for item in items]
        leaves, structures = zip(*(optree.tree_flatten(p, _is_array) for p in plain), strict=True)
        first = structures[0]
        for number, other in enumerate(structures):
            _require_same(first, other, "item", number)
    columns = zip(zip(*leaves, strict=True), first.paths(), strict=True)
    arrays = [as_rows(column, name_of("item", path)) for column, path in columns]
    return first.traverse(arrays, lambda node: tuple(node) if type(node) is list else node)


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


def flatten_arrays(nest: Item) -> tuple[list[object], optree.PyTreeSpec]:
    """Returns the leaves of a nest in which every list is an array, and its structure."""
    plain = _with_plain_containers(nest, _is_list)
    return optree.tree_flatten(plain, _is_list)


def _with_plain_containers(nest: Item, is_leaf: Callable[[object], bool]) -> Item:
    def opened(leaf: object) -> Item:
        if not _is_container(leaf):
            return leaf
        plain = dict(leaf) if isinstance(leaf, Mapping) else tuple(leaf)
        return _with_plain_containers(plain, is_leaf)

    leaves, structure = optree.tree_flatten(nest, is_leaf)
    return structure.traverse(leaves, _plain_node, opened)


def _plain_node(node: object) -> object:
    if isinstance(node, Mapping):
        return dict(node)
    return tuple(node) if isinstance(node, list) else node


def _is_container(leaf: object) -> TypeGuard[Mapping[object, object] | tuple[object, ...]]:
    """optree takes containers of other classes, such as a tokenizer's output, for leaves."""
    return isinstance(leaf, Mapping | tuple)


def _require_same(
    first: optree.PyTreeSpec, other: optree.PyTreeSpec, name: str, number: int
) -> None:
    if first == other:
        return
    if _outline(first) != _outline(other):
        raise ValueError(
            f"Cannot stack a batch: {name} is {_outline(first)} in its first item and "
            f"{_outline(other)} in item {number}. Give every item the same structure."
        )
    for key, *parts in zip(first.entries(), first.children(), other.children(), strict=True):
        _require_same(parts[0], parts[1], name_of(name, [key]), number)


def _outline(structure: optree.PyTreeSpec) -> str:
    if structure.type is dict:
        return f"a dict of {sorted(map(str, structure.entries()))}"
    if structure.type is type(None):
        return "None"
    return "a value" if structure.is_leaf() else f"a sequence of {structure.num_children}"


def _kind(array: np.ndarray) -> str:
    return {"U": "text", "S": "bytes", "O": "objects"}.get(array.dtype.kind, "numbers")


def _is_list(value: object) -> bool:
    return isinstance(value, list | collections.deque)


def _is_array(value: object) -> bool:
    """Whether a list holds only numbers, only strings or only such lists."""
    if not isinstance(value, list):
        return isinstance(value, collections.deque)
    if all(isinstance(element, list) for element in value):
        return all(map(_is_array, value))
    return any(all(isinstance(e, kind) for e in value) for kind in (numbers.Number, str, bytes))
