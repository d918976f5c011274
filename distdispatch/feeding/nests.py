"""Nests of tuples and dicts, and how items are stacked into a batch."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


def map_leaves(function: Callable[..., Any], *nests: Any, path: str = "item") -> Any:
    """Calls `function(path, *leaves)` across nests of one structure. Lists become tuples."""
    first = nests[0]
    for number, other in enumerate(nests):
        if _outline(other) != _outline(first):
            raise ValueError(
                f"Cannot stack a batch: {path} is {_outline(first)} in its first item and "
                f"{_outline(other)} in item {number}. Give every item the same structure."
            )
    if isinstance(first, Mapping):
        return {
            key: map_leaves(function, *(nest[key] for nest in nests), path=f"{path}[{key!r}]")
            for key in first
        }
    if _is_sequence(first):
        parts = [
            map_leaves(function, *column, path=f"{path}[{index}]")
            for index, column in enumerate(zip(*nests, strict=True))
        ]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return None if first is None else function(path, *nests)


def stack(items: Sequence[Any]) -> Any:
    """Returns the nest whose leaves hold the items' leaves along a new first axis."""
    return map_leaves(lambda path, *leaves: as_array(leaves, path), *items)


def as_array(values: Sequence[Any], path: str) -> np.ndarray:
    """Returns one array with a row per value."""
    if all(isinstance(value, bytes) for value in values):
        return np.array(values, object)  # NumPy's own bytes type drops trailing zeros.
    rows = [np.asarray(value) for value in values]
    for number, row in enumerate(rows):
        if row.shape != rows[0].shape or _kind(row) != _kind(rows[0]):
            raise ValueError(
                f"Cannot stack {path}: row 0 holds {_kind(rows[0])} of shape {rows[0].shape}, and "
                f"row {number} holds {_kind(row)} of shape {row.shape}. Pad or convert them first."
            )
    return np.stack(rows) if rows else np.empty(0)


def _kind(array: np.ndarray) -> str:
    return {"U": "text", "S": "bytes", "O": "objects"}.get(array.dtype.kind, "numbers")


def _outline(nest: Any) -> str:
    if isinstance(nest, Mapping):
        return f"a dict of {sorted(map(str, nest))}"
    if _is_sequence(nest):
        return f"a sequence of {len(nest)}"
    return "None" if nest is None else "a value"


def _is_sequence(nest: Any) -> bool:
    return isinstance(nest, tuple) or (isinstance(nest, list) and not _is_plain_list(nest))


def _is_plain_list(value: list[Any]) -> bool:
    """Whether a list holds only numbers, only strings or only such lists: then it is an array."""
    if all(isinstance(element, list) for element in value):
        return all(map(_is_plain_list, value))
    return any(all(isinstance(e, kind) for e in value) for kind in (numbers.Number, str, bytes))
