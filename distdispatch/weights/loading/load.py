"""Assigns the tensors of weights files to a model's variables, all or nothing."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.checks import one_of
from distdispatch.weights import conflicts
from distdispatch.weights.adapters import peft
from distdispatch.weights.adapters.keras_lora import Adapter
from distdispatch.weights.conflicts import Candidate, Choice, OnConflict
from distdispatch.weights.loading import fitting, gaps
from distdispatch.weights.loading.pairing import Pairing
from distdispatch.weights.loading.target import Loadable, Target
from distdispatch.weights.matching.match import Gap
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
        sources: Paths or `Source`s. A PEFT adapter is folded into its base, which is one of them.
        on_conflict: As for `merge`.
        on_mismatch: For a tensor of another shape, one that a cast would change, or a layer of
            which only some variables match: "error", or "skip" to load the rest.

    Returns:
        Where each value came from, and what was left over on either side.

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
    has_base = isinstance(on_conflict, Method) and on_conflict.base is not None
    with peft.opened(checked, is_base_last=has_base) as selections:
        load = prepare(model, selections, on_conflict, skip=on_mismatch == "skip")
    if on_mismatch == "error":
        load.require_fit(remedy='Exclude them, or use on_mismatch="skip"')
    model.assign(load.values)
    return load.report


@dataclasses.dataclass
class Load:
    """A load that has been read and checked, and not yet assigned.

    Attributes:
        values: The new value of each variable.
        misfits: A line for each variable whose value does not fit.
        gaps: The layers of which only some variables match.
    """

    values: dict[Tensor, np.ndarray]
    misfits: list[str]
    gaps: list[Gap]
    report: FuseReport

    def require_fit(self, remedy: str) -> None:
        if self.misfits:
            shown, more = self.misfits[:_PROBLEMS_SHOWN], len(self.misfits) - _PROBLEMS_SHOWN
            lines = "; ".join([*shown, f"and {more} more"] if more > 0 else shown)
            raise ValueError(f"Nothing was loaded. {lines}. {remedy}.")
        if self.gaps:
            raise ValueError(f"Nothing was loaded. {gaps.describe(self.gaps)} {remedy}.")


def prepare(
    target: Target, selections: Sequence[Selection], on_conflict: OnConflict, skip: bool
) -> Load:
    """Matches each open source with the target, and reads the values that win.

    Args:
        target: What is loaded into. It is not changed.
        selections: The open sources.
        on_conflict: As for `merge`.
        skip: Whether values of another shape are left out before conflicts are resolved.
    """
    fold = conflicts.is_blend(on_conflict) and len(selections) > 1
    pairings = [Pairing(selection, target, fold) for selection in selections]
    candidates, misfits = _gathered(pairings)
    left_out = misfits if skip else {}
    kept = {v.name: [c for c in some if c not in left_out] for v, some in candidates.items()}
    choices, report = conflicts.resolve(kept, on_conflict, selections)
    chosen = {v: choices[v.name] for v in candidates if v.name in choices}
    values, problems = _read(chosen, misfits)
    stale = _stale_adapters(target, {v: chosen[v] for v in values}, candidates)
    accounted = {*candidates, *(factor for adapter in stale for factor in adapter)}
    report = dataclasses.replace(
        report,
        origin={variable.name: report.origin[variable.name] for variable in values},
        untouched=[variable.name for variable in target.tensors if variable not in accounted],
        unused=_unused(pairings),
        skipped=[variable.name for variable in candidates if variable not in values],
    )
    # With its second factor at zero an adapter adds nothing, and can still be trained.
    values |= {b: np.zeros(b.shape, b.dtype) for _, b in stale}
    return Load(values, problems, gaps.find(pairings, target), report)


def _stale_adapters(
    target: Target, loaded: Mapping[Tensor, Choice], candidates: Mapping[Tensor, list[Candidate]]
) -> list[Adapter]:
    """Returns the target's adapters that were trained for another kernel than the one loaded."""
    stale = []
    for kernel, adapter in target.adapters.items():
        if kernel not in loaded:
            continue
        losers = {c.selection for c in candidates[kernel] if c not in loaded[kernel].candidates}
        if adapter.b not in loaded or loaded[adapter.b].candidates[-1].selection in losers:
            stale.append(adapter)
    return stale


def _unused(pairings: Sequence[Pairing]) -> list[str]:
    names: dict[str, None] = {}
    for pairing in pairings:
        used = pairing.used
        names |= {tensor.name: None for tensor in pairing.selection.chosen if tensor not in used}
    return [name for name in names if name != "save_counter"]


def _gathered(
    pairings: Sequence[Pairing],
) -> tuple[dict[Tensor, list[Candidate]], dict[Candidate, str]]:
    """Returns the candidates for each variable, and why some of them do not fit."""
    candidates, misfits = collections.defaultdict(list), {}
    for pairing in pairings:
        for variable, candidate in pairing.candidates.items():
            candidates[variable].append(candidate)
            if reason := pairing.misfits.get(variable) or fitting.misfit(
                candidate.tensor, variable
            ):
                misfits[candidate] = reason
    return dict(candidates), misfits


def _read(
    choices: Mapping[Tensor, Choice], misfits: Mapping[Candidate, str]
) -> tuple[dict[Tensor, np.ndarray], list[str]]:
    """Returns the values that fit their variables, and a line for each that does not."""
    values, problems = {}, []
    for variable, choice in choices.items():
        reason = next(
            (misfits[candidate] for candidate in choice.candidates if candidate in misfits), None
        )
        if reason is None:
            value, reason = fitting.cast(as_array(choice.read()), variable.dtype)
        if reason is None:
            values[variable] = value
        else:
            problems.append(
                f"{variable.name!r} from {choice.candidates[-1].selection.label}: {reason}"
            )
    return values, problems
