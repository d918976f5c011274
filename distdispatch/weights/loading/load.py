"""Assigns the tensors of weights files to a model's variables, all or nothing."""

import collections
import contextlib
import dataclasses
import warnings

import numpy as np
import tensorflow as tf

from distdispatch.checks import one_of
from distdispatch.devices import scopes
from distdispatch.weights import conflicts
from distdispatch.weights.conflicts import FuseReport, Offer
from distdispatch.weights.loading.pairing import pair_with_target
from distdispatch.weights.loading.targets import Loadable, Target, Variable
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Sources, as_sources
from distdispatch.weights.tensors import Tensor, as_array

ON_MISMATCH = ("error", "skip")


def load_into(
    target: Loadable,
    sources: Sources,
    *,
    on_conflict: str = "last",
    on_mismatch: str = "error",
) -> FuseReport:
    """Checks every value, and only then assigns them. Variables in no source keep theirs.

    Args:
        target: A Keras model or layer, a `tf.Module`, a list of variables or `{name: variable}`.
        sources: Paths or `Source`s.
        on_conflict: As for `merge`.
        on_mismatch: For a tensor of another shape, or one that a cast would change: "error", or
            "skip" to load the rest.
    """
    one_of("on_conflict", on_conflict, conflicts.ON_CONFLICT)
    one_of("on_mismatch", on_mismatch, ON_MISMATCH)
    if not tf.executing_eagerly() and tf.compat.v1.get_default_session() is None:
        raise RuntimeError(
            "Call load_into eagerly, or for a TensorFlow 1 graph inside `with session:`."
        )
    model = Target(target)
    variables = {t.name: (t, v) for t, v in (model.variables | model.optimizer).items()}
    offers: dict[str, list[Offer]] = collections.defaultdict(list)
    misfits: dict[Offer, str] = {}
    unused = []
    with contextlib.ExitStack() as stack:
        for source in as_sources(sources):
            selection = stack.enter_context(Selection(source))
            conflicts.require_weights([source])
            pairing = pair_with_target(selection, model)
            unused += [tensor.name for tensor in selection.chosen if tensor not in pairing.used]
            for wanted, offer in pairing.offers.items():
                offers[wanted.name].append(offer)
                if reason := pairing.misfits.get(wanted) or _shape_misfit(offer.tensor, wanted):
                    misfits[offer] = reason
        # When skipping, a source that fits is better than a later one that does not.
        kept = {
            n: [o for o in some if on_mismatch == "error" or o not in misfits]
            for n, some in offers.items()
        }
        used, report = conflicts.settle({n: some for n, some in kept.items() if some}, on_conflict)
        values, problems = {}, {}
        for name, some in used.items():
            reason = next((misfits[offer] for offer in some if offer in misfits), None)
            if reason is None:
                values[name], reason = _cast(
                    as_array(conflicts.value_of(some)), variables[name][0].dtype
                )
            if reason is not None:
                problems[name] = f"{name!r} from {some[-1].selection.label}: {reason}"
    if problems and on_mismatch == "error":
        lines = "; ".join(list(problems.values())[:8]) + (
            f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        )
        raise ValueError(f'Nothing was loaded. {lines}. Exclude them, or use on_mismatch="skip".')
    loaded = [name for name in used if name not in problems]
    for name in loaded:
        _assign(variables[name][1], values.pop(name))
    model.finish({id(variables[name][1]) for name in loaded})
    return dataclasses.replace(
        report,
        origin={name: report.origin[name] for name in loaded},
        untouched=[tensor.name for tensor in model.variables if tensor.name not in offers],
        unused=[name for name in dict.fromkeys(unused) if name != "save_counter"],
        skipped=[name for name in offers if name not in used or name in problems],
    )


def _shape_misfit(tensor: Tensor, wanted: Tensor) -> str | None:
    if tf.TensorShape(wanted.shape).is_compatible_with(tensor.shape):
        return None
    return f"its shape is {tensor.shape}, and the variable's is {wanted.shape}"


def _cast(array: np.ndarray, dtype: str) -> tuple[np.ndarray, str | None]:
    """Casts where no value changes. `assign` would cut 0.9 down to 0 without a word."""
    if (array.dtype.kind in "OSU") != (dtype == "string"):
        return array, f"{array.dtype.name} cannot be cast to {dtype}"
    if dtype == "string" or array.dtype == dtype:
        return array.astype(object) if dtype == "string" else array, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cast = array.astype(dtype)
        back = cast.astype(array.dtype)
        is_exact = ((back == array) | ((back != back) & (array != array))) & (
            (cast < 0) == (array < 0)
        )
    return (
        cast,
        None if is_exact.all() else f"a cast from {array.dtype.name} to {dtype} would lose values",
    )


def _assign(variable: Variable, value: np.ndarray) -> None:
    done = scopes.storage(variable).assign(value)
    if not tf.executing_eagerly():
        tf.compat.v1.get_default_session().run(done)
