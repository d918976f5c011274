"""Finds a Keras callback's state: the plain attributes that training has changed."""

import collections
import contextlib
import json
import zlib
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from distdispatch.devices.batches import on_host

_CONTAINERS = (list, tuple, set, dict, collections.deque)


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

    @contextlib.contextmanager
    def refusing_lost_changes(self) -> Iterator[None]:
        """Raises TypeError if the block resizes a container that a checkpoint cannot keep."""
        before = self._sizes()
        yield
        for name, _ in sorted(self._sizes().items() - before.items()):
            try:
                _encoded(vars(self._owner)[name])
            except TypeError as error:
                raise TypeError(
                    f"{type(self._owner).__name__} collects values in its attribute {name!r} that "
                    f"a checkpoint cannot keep: {error}. Collect numbers, strings or arrays, or "
                    "define get_state() and set_state(state) to say what a resumed run needs."
                ) from None

    def _sizes(self) -> dict[str, int]:
        own = ((n, value) for n, value in vars(self._owner).items() if n not in self._ignored)
        return {name: len(value) for name, value in own if isinstance(value, _CONTAINERS)}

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
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        return {"tensor": _encoded(np.asarray(value))}
    if type(value) is collections.deque:
        return {"deque": [_encoded(list(value)), value.maxlen]}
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
    if kind == "tensor":
        with on_host():
            return tf.constant(_decoded(content))
    if kind == "deque":
        return collections.deque(map(_decoded, content[0]), content[1])
    return {"dict": dict, "tuple": tuple, "set": set}[kind](_decoded(content))
