"""Finds a Keras callback's state: the plain attributes that training has changed."""

import contextlib
import json
import zlib
from collections.abc import Collection

import numpy as np


class Attributes:
    """Settings that never change are left out, so that a restarted program may give others."""

    def __init__(self, owner: object, ignored: Collection[str]) -> None:
        self._owner, self._ignored = owner, ignored
        self._changed: set[str] = set()
        self._first = self._fingerprints()

    def get_state(self) -> dict[str, object]:
        """Returns JSON with arrays in it."""
        self._changed.update(
            n for n, now in self._fingerprints().items() if now != self._first.get(n)
        )
        state = {}
        for name in sorted(self._changed):
            with contextlib.suppress(TypeError, KeyError):
                state[name] = _encoded(vars(self._owner)[name])
        return state

    def set_state(self, state: dict[str, object]) -> None:
        for name, encoded in state.items():
            self._changed.add(name)
            value, present = _decoded(encoded), vars(self._owner).get(name)
            # The program may hold the same list or dict, to read it afterwards.
            if isinstance(present, list) and isinstance(value, list):
                present[:] = value
            elif isinstance(present, dict) and isinstance(value, dict):
                present.clear()
                present.update(value)
            else:
                vars(self._owner)[name] = value

    def _fingerprints(self) -> dict[str, str]:
        """Describes each plain attribute that is not yet known to change."""
        found = {}
        for name, value in vars(self._owner).items():
            if name not in self._ignored and name not in self._changed:
                with contextlib.suppress(TypeError, RecursionError):
                    found[name] = json.dumps(_encoded(value), default=_checksum)
        return found


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _encoded(value: object) -> object:
    """Raises TypeError for what is not data, such as a file or a model."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSUMm" and not value.dtype.names:
        return {"array": value}
    if isinstance(value, dict):
        return {"dict": [_encoded(list(pair)) for pair in value.items()]}
    if type(value) is list:
        return [_encoded(part) for part in value]
    if type(value) is tuple or type(value) is set:
        return {type(value).__name__: _encoded(list(value))}
    raise TypeError(type(value))


def _decoded(value: object) -> object:
    if isinstance(value, list):
        return [_decoded(part) for part in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "array":
        return content
    return {"dict": dict, "tuple": tuple, "set": set}[kind](_decoded(content))
