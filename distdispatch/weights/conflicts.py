"""Decides which value a name gets when several sources hold one."""

import functools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from distdispatch.checks import one_of
from distdispatch.text import listing
from distdispatch.weights import statistics
from distdispatch.weights.formats import peft
from distdispatch.weights.methods.base import Method, Term, require_no_negative_weight, weighted_sum
from distdispatch.weights.report import FuseReport
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Source, Sources, as_sources
from distdispatch.weights.tensors import Reader, Tensor, is_inexact

ON_CONFLICT = ("last", "first", "error", "mean")
METHODS = ("task_arithmetic", "ties", "dare", "slerp")
OnConflict: TypeAlias = str | Method


class Candidate(NamedTuple):
    """The value that one source has for a variable."""

    selection: Selection
    tensor: Tensor
    read: Reader
    by_structure: bool = False
    is_inherited: bool = False  # From the base of a PEFT adapter, unchanged.


class Choice(NamedTuple):
    """How a variable gets its value. It has the shape and dtype of the last of `candidates`."""

    how: Literal["copied", "averaged", "combined"]
    candidates: Sequence[Candidate]
    read: Reader


def checked_sources(sources: Sources, on_conflict: OnConflict) -> list[Source]:
    """Returns the sources to open, a method's base last. Raises unless they suit `on_conflict`."""
    listed = as_sources(sources)
    if isinstance(on_conflict, Method):
        # Which source is an adapter's base is known only once they are open.
        if not any(peft.is_folder(source.path) for source in listed):
            on_conflict.check(listed)
        return [*listed, on_conflict.base] if on_conflict.base else listed
    if name := next((n for n in METHODS if n == getattr(on_conflict, "__name__", on_conflict)), ""):
        raise ValueError(f"{name} has settings: give on_conflict=dd.fusing.{name}(...).")
    one_of("on_conflict", on_conflict, ON_CONFLICT)
    require_no_negative_weight(listed)
    return listed


def is_blend(on_conflict: OnConflict) -> bool:
    """Whether it does arithmetic on the values of several sources."""
    return isinstance(on_conflict, Method) or on_conflict == "mean"


def resolve(
    candidates: Mapping[str, Sequence[Candidate]],
    on_conflict: OnConflict,
    selections: Sequence[Selection],
) -> tuple[dict[str, Choice], FuseReport]:
    """Returns how each name gets its value.

    Args:
        candidates: What the sources hold for each name, in the order of the sources.
        on_conflict: A rule or a method.
        selections: The open `checked_sources`.
    """
    candidates = _without_bases(candidates, on_conflict, selections)
    if isinstance(on_conflict, Method):
        choices = _ByMethod(on_conflict, selections).choose_all(candidates)
    else:
        if on_conflict == "error":
            _refuse_conflicts(candidates)
        choices = {name: _by_rule(name, some, on_conflict) for name, some in candidates.items()}
    report = FuseReport(
        origin={name: choice.candidates[-1].selection.label for name, choice in choices.items()},
        overridden=[n for n, c in choices.items() if c.how == "copied" and len(candidates[n]) > 1],
        untouched=[],
        unused=[],
        skipped=[],
        averaged=[name for name, choice in choices.items() if choice.how == "averaged"],
        by_structure=[
            name for name, some in candidates.items() if any(c.by_structure for c in some)
        ],
        combined=[name for name, choice in choices.items() if choice.how == "combined"],
    )
    return choices, report


def _without_bases(
    candidates: Mapping[str, Sequence[Candidate]],
    on_conflict: OnConflict,
    selections: Sequence[Selection],
) -> dict[str, list[Candidate]]:
    """Lets PEFT adapters take the place of the sources that they were folded into."""
    method_base = selections[-1] if isinstance(on_conflict, Method) and on_conflict.base else None
    bases = {s.base for s in selections if s.base and s.base is not method_base}
    for base in bases if is_blend(on_conflict) else ():
        if base.source.weight != 1:
            raise ValueError(
                f"{base.label} is the base of an adapter, and so takes no weight. To blend it "
                "with the adapted model, list it a second time, after the adapter."
            )
    if isinstance(on_conflict, Method):
        on_conflict.check([s.source for s in selections if s not in {*bases, method_base}])
    # In a mean or a slerp an adapter is a whole model. Elsewhere it holds what it changes.
    is_whole = is_blend(on_conflict) and method_base is None
    kept = {}
    for name, some in candidates.items():
        some = [c for c in some if is_whole or not c.is_inherited]
        replaced = bases & {c.selection.base for c in some}
        if some := [c for c in some if c.selection not in replaced]:
            kept[name] = some
    return kept


def _refuse_conflicts(candidates: Mapping[str, Sequence[Candidate]]) -> None:
    refused = [
        n for n, some in candidates.items() if some[1:] and some[0].tensor.route != "save_counter"
    ]
    if refused:
        labels = [candidate.selection.label for candidate in candidates[refused[0]]]
        raise ValueError(
            f"Several sources hold {listing(refused)}; the first of these is in "
            f"{' and '.join(labels)}. Exclude or rename them, or choose another on_conflict."
        )


def _by_rule(name: str, candidates: Sequence[Candidate], rule: str) -> Choice:
    if rule == "first":
        return _copy(candidates[0])
    if rule != "mean" or not is_inexact(candidates[-1].tensor.dtype):
        return _copy(candidates[-1])
    return _mean(name, candidates, [candidate.selection.source.weight for candidate in candidates])


class _ByMethod:
    """Applies a method to trained weights, and decides about the tensors that it does not cover."""

    def __init__(self, method: Method, selections: Sequence[Selection]) -> None:
        self._method, self._selections = method, list(selections)
        self._base = selections[-1] if method.base else None
        self._statistics = set().union(*(statistics.among(s.tensors) for s in selections))
        self._not_in_base: list[str] = []

    def choose_all(self, candidates: Mapping[str, Sequence[Candidate]]) -> dict[str, Choice]:
        choices = {name: self._choose(name, some) for name, some in candidates.items()}
        if not any(choice.how == "combined" for choice in choices.values()):
            sides = f"the base {self._base.label} and the sources" if self._base else "the sources"
            raise ValueError(
                f"{self._method.name} has nothing to combine: {sides} have no weights in common. "
                "Check their names, and rename them."
            )
        if self._base and self._not_in_base:
            raise ValueError(
                f"Several sources hold {listing(self._not_in_base)}, which the base "
                f"({self._base.label}) lacks, so {self._method.name} cannot combine them. Give "
                "heads for different tasks a rename each, or exclude them from all sources but one."
            )
        return choices

    def _choose(self, name: str, candidates: Sequence[Candidate]) -> Choice:
        base = candidates[-1] if candidates[-1].selection is self._base else None
        tuned = candidates[:-1] if base else candidates
        if not tuned or (len(tuned) == 1 and not base) or not is_inexact(tuned[-1].tensor.dtype):
            return _copy(tuned[-1] if tuned else candidates[-1])
        if self._base and not base and not tuned[-1].tensor.is_optimizer:
            self._not_in_base.append(name)
            return _copy(tuned[-1])
        _require_blendable(name, candidates, "combined")
        terms = [self._term(candidate) for candidate in tuned]
        shares = self._method.shares(terms)
        if not self._is_trained(name, candidates):
            return _mean(name, tuned, shares) if any(shares) else _copy(candidates[-1])
        start = self._term(base) if base else None
        # A name in a file, since a model's automatic names change from one build to the next.
        read = functools.partial(
            self._combine, start, terms, candidates[-1].tensor.name, tuned[-1].tensor
        )
        return Choice("combined", [base, *tuned] if base else tuned, read)

    def _combine(self, base: Term | None, terms: list[Term], key: str, like: Tensor) -> np.ndarray:
        return self._method.combine(base, terms, key, like.dtype).reshape(like.shape)

    def _term(self, candidate: Candidate) -> Term:
        place = self._selections.index(candidate.selection)
        return Term(candidate.read, float(candidate.selection.source.weight), place)

    def _is_trained(self, name: str, candidates: Sequence[Candidate]) -> bool:
        """The formulas could make a variance negative, and give complex numbers no sign."""
        tensors = [candidate.tensor for candidate in candidates]
        return not statistics.is_statistic_name(name) and not any(
            t in self._statistics or t.is_optimizer or t.dtype.startswith("complex")
            for t in tensors
        )


def _copy(candidate: Candidate) -> Choice:
    return Choice("copied", [candidate], candidate.read)


def _mean(name: str, candidates: Sequence[Candidate], weights: Sequence[float]) -> Choice:
    if len(candidates) == 1:
        return _copy(candidates[0])
    _require_blendable(name, candidates, "averaged")
    if not any(weights):
        raise ValueError(f"{name!r} cannot be averaged: every source that holds it has weight 0.")
    terms = [
        Term(candidate.read, weights[index], index) for index, candidate in enumerate(candidates)
    ]
    is_complex = any(candidate.tensor.dtype.startswith("complex") for candidate in candidates)
    like = candidates[-1].tensor

    def read() -> np.ndarray:
        total = weighted_sum(terms, like.size, np.complex128 if is_complex else np.float64)
        total /= sum(weights)
        return total.reshape(like.shape).astype(like.dtype, copy=False)

    return Choice("averaged", candidates, read)


def _require_blendable(name: str, candidates: Sequence[Candidate], verb: str) -> None:
    if factor := next((c for c in candidates if c.tensor.is_lora_factor), None):
        raise ValueError(
            f"{name!r} cannot be {verb}: it is a LoRA factor, and {factor.selection.label} gives "
            "no base kernel to fold it into. Include the kernels, or exclude the factors."
        )
    if (
        len(
            {
                (candidate.tensor.shape, is_inexact(candidate.tensor.dtype))
                for candidate in candidates
            }
        )
        > 1
    ):
        held = ", ".join(
            f"{c.tensor.dtype} {c.tensor.shape} in {c.selection.label}" for c in candidates
        )
        raise ValueError(f"{name!r} cannot be {verb}: it is {held}. Exclude it from all but one.")
