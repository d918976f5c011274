"""Finds a Keras callback's state: the plain attributes that training has changed."""

import contextlib
from collections.abc import Collection, Sequence

import numpy as np


class Attributes:
    """Settings that never change are left out, so that a restarted program may give others."""

    def __init__(self, owner: object, ignored: Collection[str]) -> None:
        self._owner, self._ignored = owner, ignored
        self._changed: set[str] = set()
        self._first = self._plain()

    def save(self) -> tuple[dict[str, object], list[np.ndarray]]:
        """Returns JSON, and the arrays that it refers to."""
        for name, (text, arrays) in self._plain().items():
            first_text, first_arrays = self._first.get(name, ("", []))
            if text != first_text or list(map(id, arrays)) != list(map(id, first_arrays)):
                self._changed.add(name)
        state, arrays = {}, []
        for name in sorted(self._changed):
            with contextlib.suppress(TypeError, KeyError):
                state[name] = _encoded(vars(self._owner)[name], arrays)
        return state, arrays

    def restore(self, state: dict[str, object], arrays: Sequence[np.ndarray]) -> None:
        for name, encoded in state.items():
            self._changed.add(name)
            value, present = _decoded(encoded, arrays), vars(self._owner).get(name)
            # The program may hold the same list or dict, to read it afterwards.
            if isinstance(present, list) and isinstance(value, list):
                present[:] = value
            elif isinstance(present, dict) and isinstance(value, dict):
                present.clear()
                present.update(value)
            else:
                vars(self._owner)[name] = value

    def _plain(self) -> dict[str, tuple[str, list[np.ndarray]]]:
        plain = {}
        for name, value in vars(self._owner).items():
            if name not in self._ignored:
                arrays: list[np.ndarray] = []
                with contextlib.suppress(TypeError, RecursionError):
                    plain[name] = repr(_encoded(value, arrays)), arrays
        return plain


def _encoded(value: object, arrays: list[np.ndarray]) -> object:
    """Raises TypeError for what is not data, such as a file or a model."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMm" and not value.dtype.names:
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, dict):
        return {"dict": [_encoded(list(pair), arrays) for pair in value.items()]}
    if type(value) is list:
        return [_encoded(part, arrays) for part in value]
    if type(value) is tuple or type(value) is set:
        return {type(value).__name__: _encoded(list(value), arrays)}
    raise TypeError(type(value))


def _decoded(value: object, arrays: Sequence[np.ndarray]) -> object:
    if isinstance(value, list):
        return [_decoded(part, arrays) for part in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "array":
        return arrays[content]
    return {"dict": dict, "tuple": tuple, "set": set}[kind](_decoded(content, arrays))
