"""Settles which value a name gets when several sources offer one."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from distdispatch.checks import one_of
from distdispatch.text import listing
from distdispatch.weights import statistics
from distdispatch.weights.methods.base import Method, Term, require_no_negative_weight, weighted_sum
from distdispatch.weights.report import FuseReport
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Source, Sources, as_sources
from distdispatch.weights.tensors import Reader, Tensor, is_inexact

_logger = logging.getLogger("distdispatch")
ON_CONFLICT = ("last", "first", "error", "mean")
METHODS = ("task_arithmetic", "ties", "dare", "slerp")
OnConflict: TypeAlias = str | Method


class Offer(NamedTuple):
    """The value that one source has for a variable."""

    selection: Selection
    tensor: Tensor
    read: Reader
    by_structure: bool = False


class Choice(NamedTuple):
    """How a variable gets its value. It has the shape and dtype of the last of `offers`."""

    how: Literal["copied", "averaged", "combined"]
    offers: Sequence[Offer]
    read: Reader


def checked_sources(sources: Sources, on_conflict: OnConflict) -> list[Source]:
    """Returns the sources to open, a method's base last. Raises unless they suit `on_conflict`."""
    listed = as_sources(sources)
    if isinstance(on_conflict, Method):
        on_conflict.check(listed)
        return [*listed, on_conflict.base] if on_conflict.base else listed
    if name := next((n for n in METHODS if n == getattr(on_conflict, "__name__", on_conflict)), ""):
        raise ValueError(f"{name} has settings: give on_conflict=dd.fusing.{name}(...).")
    one_of("on_conflict", on_conflict, ON_CONFLICT)
    require_no_negative_weight(listed)
    return listed


def settle(
    offers: Mapping[str, Sequence[Offer]], on_conflict: OnConflict, selections: Sequence[Selection]
) -> tuple[dict[str, Choice], FuseReport]:
    """`selections` are the open `checked_sources`, and each name's offers are in their order."""
    if isinstance(on_conflict, Method):
        choices = _ByMethod(on_conflict, selections).choose_all(offers)
    else:
        if on_conflict == "error":
            _refuse_conflicts(offers)
        choices = {name: _by_rule(name, some, on_conflict) for name, some in offers.items()}
    report = FuseReport(
        origin={name: choice.offers[-1].selection.label for name, choice in choices.items()},
        overridden=[n for n, c in choices.items() if c.how == "copied" and len(offers[n]) > 1],
        untouched=[],
        unused=[],
        skipped=[],
        averaged=[name for name, choice in choices.items() if choice.how == "averaged"],
        by_structure=[name for name, some in offers.items() if any(o.by_structure for o in some)],
        combined=[name for name, choice in choices.items() if choice.how == "combined"],
    )
    return choices, report


def _refuse_conflicts(offers: Mapping[str, Sequence[Offer]]) -> None:
    refused = [
        n for n, some in offers.items() if some[1:] and some[0].tensor.route != "save_counter"
    ]
    if refused:
        raise ValueError(
            f"Several sources hold {listing(refused)}; the first of these is in "
            f"{' and '.join(offer.selection.label for offer in offers[refused[0]])}. Exclude or "
            "rename them, or choose another on_conflict."
        )


def _by_rule(name: str, offers: Sequence[Offer], rule: str) -> Choice:
    if rule == "first":
        return _copy(offers[0])
    if rule != "mean" or not is_inexact(offers[-1].tensor.dtype):
        return _copy(offers[-1])
    return _mean(name, offers, [offer.selection.source.weight for offer in offers])


class _ByMethod:
    """Applies a method to trained weights, and decides about the tensors that it does not cover."""

    def __init__(self, method: Method, selections: Sequence[Selection]) -> None:
        self._method, self._selections = method, list(selections)
        self._base = selections[-1] if method.base else None
        self._statistics = set().union(*(statistics.among(s.tensors) for s in selections))
        self._not_in_base: list[str] = []

    def choose_all(self, offers: Mapping[str, Sequence[Offer]]) -> dict[str, Choice]:
        choices = {name: self._choose(name, some) for name, some in offers.items()}
        if not any(choice.how == "combined" for choice in choices.values()):
            sides = f"the base {self._base.label} and the sources" if self._base else "the sources"
            raise ValueError(
                f"{self._method.name} has nothing to combine: {sides} have no weights in common. "
                "Check their names, and rename them."
            )
        if self._not_in_base:
            _logger.warning(
                "The base lacks %s, which several sources hold, so those get the sources' mean. If "
                "they are heads for different tasks, rename them apart.",
                listing(self._not_in_base),
            )
        return choices

    def _choose(self, name: str, offers: Sequence[Offer]) -> Choice:
        base = offers[-1] if offers[-1].selection is self._base else None
        tuned = offers[:-1] if base else offers
        if not tuned or (len(tuned) == 1 and not base) or not is_inexact(tuned[-1].tensor.dtype):
            return _copy(tuned[-1] if tuned else offers[-1])
        _require_alike(name, offers, "combined")
        terms = [self._term(offer) for offer in tuned]
        shares = self._method.shares(terms)
        if self._base and not base:
            self._not_in_base.append(name)
            return _mean(name, tuned, shares if any(shares) else [1.0] * len(tuned))
        if not self._is_trained(name, offers):
            return _mean(name, tuned, shares) if any(shares) else _copy(offers[-1])
        start = self._term(base) if base else None
        # A name in a file, since a model's automatic names change from one build to the next.
        read = functools.partial(
            self._combine, start, terms, offers[-1].tensor.name, tuned[-1].tensor
        )
        return Choice("combined", [base, *tuned] if base else tuned, read)

    def _combine(self, base: Term | None, terms: list[Term], key: str, like: Tensor) -> np.ndarray:
        return self._method.combine(base, terms, key, like.dtype).reshape(like.shape)

    def _term(self, offer: Offer) -> Term:
        place = self._selections.index(offer.selection)
        return Term(offer.read, float(offer.selection.source.weight), place)

    def _is_trained(self, name: str, offers: Sequence[Offer]) -> bool:
        """The formulas could make a variance negative, and give complex numbers no sign."""
        tensors = [offer.tensor for offer in offers]
        return not statistics.has_their_name(name) and not any(
            t in self._statistics or t.is_optimizer or t.dtype.startswith("complex")
            for t in tensors
        )


def _copy(offer: Offer) -> Choice:
    return Choice("copied", [offer], offer.read)


def _mean(name: str, offers: Sequence[Offer], weights: Sequence[float]) -> Choice:
    if len(offers) == 1:
        return _copy(offers[0])
    _require_alike(name, offers, "averaged")
    if not any(weights):
        raise ValueError(f"{name!r} cannot be averaged: every source that holds it has weight 0.")
    terms = [Term(offer.read, weights[index], index) for index, offer in enumerate(offers)]
    is_complex = any(offer.tensor.dtype.startswith("complex") for offer in offers)
    like = offers[-1].tensor

    def read() -> np.ndarray:
        total = weighted_sum(terms, like.size, np.complex128 if is_complex else np.float64)
        total /= sum(weights)
        return total.reshape(like.shape).astype(like.dtype, copy=False)

    return Choice("averaged", offers, read)


def _require_alike(name: str, offers: Sequence[Offer], verb: str) -> None:
    if len({(offer.tensor.shape, is_inexact(offer.tensor.dtype)) for offer in offers}) > 1:
        held = ", ".join(
            f"{o.tensor.dtype} {o.tensor.shape} in {o.selection.label}" for o in offers
        )
        raise ValueError(f"{name!r} cannot be {verb}: it is {held}. Exclude it from all but one.")
