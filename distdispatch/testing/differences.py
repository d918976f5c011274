"""Tells a real difference between two devices' steps from rounding."""

import dataclasses
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf

from distdispatch.devices import scopes
from distdispatch.step import optimizers
from distdispatch.step.tasks import Task, Variable, unique

_ROUNDINGS = 4


@dataclasses.dataclass(frozen=True)
class Watched:
    """A variable that an entry's step may change.

    Attributes:
        name: What a report calls it. An optimizer's state goes by the name of its weight.
        kind: Variables of one kind change by comparable amounts.
        decides: False for a weight whose optimizer state is compared in its place. Adam and its
            like turn the rounding in a tiny gradient into a whole step, and hide a wrong scale.
            Their state does neither.
    """

    variable: Variable
    name: str
    kind: str
    decides: bool = True


def watched(task: Task) -> list[Watched]:
    """Returns an entry's variables and its optimizers', in an order that each build repeats."""
    state = unique(v for optimizer in task.optimizers for v in optimizers.variables_of(optimizer))
    # Keras names a weight's state after the weight, as in dense_kernel_momentum.
    owners = {_name(v).replace("/", "_").replace(":", "_"): _name(v) for v in task.trainable}
    found, followed = [], set()
    for variable in state:
        stem = variable.name
        while stem and stem not in owners:
            stem = stem.rpartition("_")[0]
        slot = variable.name.removeprefix(stem)
        follows_gradients = slot != "_average"
        if stem and follows_gradients:
            followed.add(owners[stem])
        name = owners.get(stem, variable.path)
        found.append(Watched(variable, name, slot, decides=follows_gradients))
    for variable in task.variables:
        name, stored = _name(variable), scopes.storage(variable)
        if stored.synchronization != tf.VariableSynchronization.ON_READ:
            kind = "weights" if variable.trainable else "statistics"
            found.append(Watched(variable, name, kind, decides=name not in followed))
    return found


def tolerance(task: Task, rtol: float) -> float:
    """Returns `rtol`, or more for an entry that computes in a type too coarse for it."""
    dtypes = {tf.as_dtype(layer.compute_dtype) for layer in task.layers}
    halves = [dtype for dtype in dtypes if dtype in (tf.float16, tf.bfloat16)]
    return max([rtol, *(_ROUNDINGS * _epsilon(dtype.as_numpy_dtype) for dtype in halves)])


def differences(
    watched: Sequence[Watched],
    before: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    twins: Sequence[Watched],
) -> dict[str, float]:
    """Returns each name's difference, as a fraction of the step's largest change of its kind.

    `before` and `expected` are the values of `watched` around one device's step, and `twins` the
    same variables on several devices. A difference in the last bits of a value counts as 0.
    """
    changes: dict[str, float] = {}
    for one, old, new in zip(watched, before, expected, strict=True):
        if _is_float(one):
            changes[one.kind] = max(changes.get(one.kind, 0.0), _gap(new, old))
    found: dict[str, float] = {}
    for one, twin, wanted in zip(watched, twins, expected, strict=True):
        for copy in scopes.copies(twin.variable) if one.decides else ():
            if _is_float(one):
                gap = _gap(copy.numpy(), wanted, _ROUNDINGS * _epsilon(wanted.dtype))
                size = gap and gap / max(changes[one.kind], gap)
            else:
                size = float(not np.array_equal(copy.numpy(), wanted))
            found[one.name] = max(found.get(one.name, 0.0), size)
    return found


def metric_differences(
    expected: Mapping[str, object], found: Mapping[str, object]
) -> dict[str, float]:
    """Returns each metric's difference, as a fraction of its size, or of 1 if it is smaller."""
    pairs = {name: (np.asarray(found[name]), np.asarray(expected[name])) for name in expected}
    return {
        f"the metric {name}": min(_gap(*pair) / np.fmax(np.abs(pair[1]).max(), 1), 1.0)
        for name, pair in pairs.items()
    }


def _gap(found: np.ndarray, wanted: np.ndarray, slack: float = 0.0) -> float:
    """Returns the largest distance beyond `slack` times the value. NaN is far from any number."""
    differ = (found != wanted) & ~(np.isnan(found) & np.isnan(wanted))
    found, wanted = (np.asarray(values)[differ].astype(np.float64) for values in (found, wanted))
    gaps = np.nan_to_num(np.abs(found - wanted) - slack * np.abs(wanted), nan=np.finfo(float).max)
    return float(np.max(gaps, initial=0.0))


def _epsilon(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _is_float(one: Watched) -> bool:
    return bool(scopes.storage(one.variable).dtype.is_floating)


def _name(variable: Variable) -> str:
    return str(getattr(variable, "path", variable.name))
