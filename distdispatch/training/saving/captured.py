"""Finds the variables that an entry's code reads and that none of its models holds.

An example is a loss's weight that a callback anneals. They are found without a trace, since a
checkpoint is restored before any entry is traced: the search follows the closures, globals and
attributes that the user's functions name.
"""

import collections
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import layer_places
from distdispatch.devices import scopes
from distdispatch.step.objective import Objective

_LIBRARIES = {"distdispatch", "keras", "numpy", "tensorflow", *sys.stdlib_module_names}
_HOLDERS = (tf.Variable, keras.Variable, keras.random.SeedGenerator, tf.random.Generator, tf.Module)
_CALLED_BY_KERAS = ("__call__", "call", "compute_loss", "train_step", "test_step")
_PLAIN = {bool, int, float, str, bytes, type(None)}

# A value, the name that it was found under, and the names that the code around it uses.
_Found = tuple[object, str, tuple[str, ...]]


def captured_variables(entries: Iterable[object]) -> Iterator[tuple[str, scopes.Variable]]:
    """Yields each variable that the entries can reach, with the name that their code has for it.

    The models' own variables are among them. The search goes by breadth, so that the longer paths
    which Keras adds at the first step change no name.
    """
    waiting: collections.deque[_Found] = collections.deque(
        (entry.loss_fn if isinstance(entry, Objective) else entry, "", ()) for entry in entries
    )
    seen: dict[tuple[int, tuple[str, ...]], object] = {}  # Holds them, so that no id is reused.
    while waiting:
        value, name, used = waiting.popleft()
        key = id(value), () if isinstance(value, types.FunctionType) else used
        if key not in seen:
            seen[key] = value
            if isinstance(value, (keras.Layer, *_HOLDERS)):
                yield from ((name, variable) for variable in scopes.variables_of(value))
            waiting.extend(
                part for part in _parts(value, name, used) if type(part[0]) not in _PLAIN
            )


def _parts(value: object, name: str, used: tuple[str, ...]) -> Iterator[_Found]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        yield from ((part, name, used) for part in parts)
    elif isinstance(value, types.FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, types.MethodType):
        yield value.__func__, name, ()
        yield value.__self__, name, _names_used(value.__func__)
    elif isinstance(value, functools.partial):
        yield value.func, name, ()
        yield (value.args, value.keywords), name, _names_used(value.func)
    elif isinstance(value, tf.types.experimental.PolymorphicFunction):
        yield value.python_function, name, ()
    else:
        yield from _attributes(value, used)


def _parts_of_function(function: types.FunctionType) -> Iterator[_Found]:
    used = _names_used(function)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents, name, used
    yield (function.__defaults__, function.__kwdefaults__), "default", used
    yield from ((function.__globals__[n], n, used) for n in used if n in function.__globals__)


def _attributes(owner: object, used: tuple[str, ...]) -> Iterator[_Found]:
    names = list(used)
    if isinstance(owner, keras.Layer):
        yield from ((layer, layer.name, ()) for _, layer in layer_places.walk(owner))
    if isinstance(owner, keras.Model) and owner.compiled:
        yield keras_compat.compiled_parts(owner), "loss", ()
    if isinstance(owner, keras.Loss | keras.layers.Lambda):
        names += vars(owner)  # They wrap the user's functions, and hold `loss_weights`.
    elif isinstance(owner, keras.Metric | keras.Optimizer) or not _may_hold_users_values(owner):
        return
    for name in (*names, *_CALLED_BY_KERAS):
        value = inspect.getattr_static(owner, name, None)  # Runs none of the user's code.
        if isinstance(value, property):
            value = value.fget
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            value = value.python_function
        if not isinstance(value, types.FunctionType):
            yield value, name, used
        elif _is_users(value.__module__):
            yield value, name, ()
            yield owner, name, _names_used(value)  # It may be a method.


def _may_hold_users_values(owner: object) -> bool:
    if isinstance(owner, keras.Layer | types.SimpleNamespace):
        return True
    if isinstance(owner, types.ModuleType):
        return _is_users(owner.__name__)
    return _is_users((owner if isinstance(owner, type) else type(owner)).__module__)


def _names_used(function: object) -> tuple[str, ...]:
    """Returns the globals and attributes that a function of the user's names."""

    def names_in(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from names_in(constant)

    if not (isinstance(function, types.FunctionType) and _is_users(function.__module__)):
        return ()
    return tuple(dict.fromkeys(names_in(function.__code__)))


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES
