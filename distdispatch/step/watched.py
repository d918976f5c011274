"""Tells whether variables that no checkpoint holds have changed, so that none is lost unseen."""

import zlib
from collections.abc import Iterable

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import scopes


class Watched:
    """Variables, each with a checksum of its value when it was first seen."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[tf.Variable, int]] = {}
        self._excused: set[int] = set()

    def excuse(self, variables: Iterable[scopes.Variable]) -> None:
        """Takes those that a checkpoint holds."""
        self._excused.update(map(_key, variables))

    def watch(self, variables: Iterable[tf.Variable]) -> None:
        known = self._seen.keys() | self._excused
        self._seen |= {_key(v): (v, _checksum(v)) for v in variables if _key(v) not in known}

    def changed(self) -> list[tf.Variable]:
        pairs = (pair for key, pair in self._seen.items() if key not in self._excused)
        return [variable for variable, before in pairs if _checksum(variable) != before]


def _key(variable: scopes.Variable) -> int:
    """A trace may name a mirrored variable or any of its copies."""
    copy = scopes.copies(variable)[0]
    mirrored = graphs.mirrored_variable(copy.handle)
    return id(copy if mirrored is None else scopes.copies(mirrored)[0])


def _checksum(variable: tf.Variable) -> int:
    value = scopes.read(variable)
    return zlib.crc32(repr(value.tolist()).encode() if value.dtype == object else value.tobytes())
