"""Assigns the tensors of weights files to a model's variables, all or nothing."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.checks import one_of
from distdispatch.weights import conflicts
from distdispatch.weights.conflicts import Choice, Offer, OnConflict
from distdispatch.weights.loading import fitting, leftovers
from distdispatch.weights.loading.pairing import pair_with_target
from distdispatch.weights.loading.pairs import Pairing
from distdispatch.weights.loading.targets import Loadable, Target
from distdispatch.weights.methods.base import Method
from distdispatch.weights.report import FuseReport
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Sources
from distdispatch.weights.tensors import Tensor, as_array

ON_MISMATCH = ("error", "skip")
_PROBLEMS_SHOWN = 8


def load_into(
    target: Loadable,
    sources: Sources,
    *,
    on_conflict: OnConflict = "last",
    on_mismatch: str = "error",
) -> FuseReport:
    """Checks every value, and only then assigns them. Variables in no source keep theirs.

    >>> encoder = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, name="encoder")])
    >>> encoder.save_weights("encoder.weights.h5")
    >>> layers = [keras.layers.Dense(4, name="encoder"), keras.layers.Dense(1, name="head")]
    >>> model = keras.Sequential([keras.Input((3,)), *layers])
    >>> dd.load_into(model, "encoder.weights.h5").untouched
    ['head/kernel', 'head/bias']

    Args:
        target: A Keras model or layer, a `tf.Module`, a list of variables or `{name: variable}`.
        sources: Paths or `Source`s.
        on_conflict: As for `merge`.
        on_mismatch: For a tensor of another shape, or one that a cast would change: "error", or
            "skip" to load the rest.

    Raises:
        FileNotFoundError: A source does not exist.
        ValueError: A source cannot be read or matches nothing, a name is ambiguous, a value does
            not fit, or the target is not built. Nothing has been assigned.
        TypeError: The target is none of the above.
        RuntimeError: It was called while a graph was being traced.
    """
    checked = conflicts.checked_sources(sources, on_conflict)
    one_of("on_mismatch", on_mismatch, ON_MISMATCH)
    if not tf.executing_eagerly() and tf.compat.v1.get_default_session() is None:
        raise RuntimeError(
            "Call load_into eagerly, or for a TensorFlow 1 graph inside `with session:`."
        )
    model = Target(target)
    is_blend = isinstance(on_conflict, Method) or (on_conflict == "mean" and len(checked) > 1)
    with contextlib.ExitStack() as stack:
        selections = [stack.enter_context(Selection(source)) for source in checked]
        pairings = {s: pair_with_target(s, model, fold=is_blend) for s in selections}
        offers, misfits = _gathered(list(pairings.values()))
        # When skipping, a source that fits is better than a later one that does not.
        left_out = misfits if on_mismatch == "skip" else {}
        kept = {v.name: [o for o in some if o not in left_out] for v, some in offers.items()}
        kept = {name: some for name, some in kept.items() if some}
        choices, report = conflicts.settle(kept, on_conflict, selections)
        chosen = {variable: choices[variable.name] for variable in offers if variable.name in kept}
        values, problems = _read(chosen, misfits)
    if problems and on_mismatch == "error":
        shown, more = problems[:_PROBLEMS_SHOWN], len(problems) - _PROBLEMS_SHOWN
        lines = "; ".join([*shown, f"and {more} more"] if more > 0 else shown)
        raise ValueError(f'Nothing was loaded. {lines}. Exclude them, or use on_mismatch="skip".')
    reset = leftovers.adapters_to_reset(pairings, values, model)
    report = dataclasses.replace(
        report,
        origin={variable.name: report.origin[variable.name] for variable in values},
        untouched=[v.name for v in model.variables if v not in offers and v not in reset],
        unused=leftovers.unused(pairings),
        skipped=[variable.name for variable in offers if variable not in values],
    )
    leftovers.warn(pairings, {*offers, *reset}, model)
    # With its second factor at zero an adapter adds nothing, and can still be trained.
    values |= {b: np.zeros(b.shape, b.dtype) for _, b in model.adapters.values() if b in reset}
    model.assign(values)
    return report


def _gathered(pairings: Sequence[Pairing]) -> tuple[dict[Tensor, list[Offer]], dict[Offer, str]]:
    """Returns the offers for each variable, and why some of them do not fit."""
    offers, misfits = collections.defaultdict(list), {}
    for pairing in pairings:
        for variable, offer in pairing.offers.items():
            offers[variable].append(offer)
            if reason := pairing.misfits.get(variable) or fitting.misfit(offer.tensor, variable):
                misfits[offer] = reason
    return dict(offers), misfits


def _read(
    choices: Mapping[Tensor, Choice], misfits: Mapping[Offer, str]
) -> tuple[dict[Tensor, np.ndarray], list[str]]:
    """Returns the values that fit their variables, and a line for each that does not."""
    values, problems = {}, []
    for variable, choice in choices.items():
        reason = next((misfits[offer] for offer in choice.offers if offer in misfits), None)
        if reason is None:
            value, reason = fitting.cast(as_array(choice.read()), variable.dtype)
        if reason is None:
            values[variable] = value
        else:
            problems.append(f"{variable.name!r} from {choice.offers[-1].selection.label}: {reason}")
    return values, problems
