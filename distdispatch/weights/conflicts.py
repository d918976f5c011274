"""Settles which value a name gets when several sources offer one, and reports it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from distdispatch.checks import positive_number
from distdispatch.text import listing
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Source
from distdispatch.weights.tensors import Tensor, Value, as_array, is_inexact

ON_CONFLICT = ("last", "first", "error", "mean")
_CHUNK = 1 << 18


@dataclasses.dataclass(frozen=True)
class FuseReport:
    """What `merge` or `load_into` did.

    Attributes:
        origin: The source that each name came from; for an average, the last of them.
        overridden: Names that several sources hold, of which one won.
        untouched: The target's variables that no source holds.
        unused: The sources' tensors that the target has no variable for.
        skipped: The target's variables that a source holds with another shape or dtype.
        averaged: Names that got the mean of several sources.
        by_structure: Names that were matched by class and order, not by name.
    """

    origin: dict[str, str]
    overridden: list[str]
    untouched: list[str]
    unused: list[str]
    skipped: list[str]
    averaged: list[str]
    by_structure: list[str]


class Offer(NamedTuple):
    """The value that one source has for a variable."""

    selection: Selection
    tensor: Tensor
    read: Callable[[], Value]
    by_structure: bool = False


def require_weights(sources: Sequence[Source]) -> None:
    for source in sources:
        positive_number("weight", source.weight, zero=True)


def settle(
    offers: Mapping[str, Sequence[Offer]], on_conflict: str
) -> tuple[dict[str, Sequence[Offer]], FuseReport]:
    """Returns the offers that make each name's value: one, or several to average."""
    contested = [name for name, some in offers.items() if len(some) > 1]
    refused = [name for name in contested if offers[name][0].tensor.route != "save_counter"]
    if refused and on_conflict == "error":
        raise ValueError(
            f"Several sources hold {listing(refused)}; the first of these is in "
            f"{' and '.join(offer.selection.label for offer in offers[refused[0]])}. Exclude or "
            "rename them, or choose another on_conflict."
        )
    used = {name: _used(name, some, on_conflict) for name, some in offers.items()}
    report = FuseReport(
        origin={name: some[-1].selection.label for name, some in used.items()},
        overridden=[name for name in contested if len(used[name]) == 1],
        untouched=[],
        unused=[],
        skipped=[],
        averaged=[name for name in contested if len(used[name]) > 1],
        by_structure=[name for name, some in offers.items() if any(o.by_structure for o in some)],
    )
    return used, report


def value_of(offers: Sequence[Offer]) -> Value:
    """Reads the value. An average is summed in float64, and has the last source's dtype."""
    last = offers[-1]
    if len(offers) == 1:
        return last.read()
    is_complex = any(offer.tensor.dtype.startswith("complex") for offer in offers)
    total: np.ndarray = np.zeros(last.tensor.size, np.complex128 if is_complex else np.float64)
    for offer in offers:
        if weight := offer.selection.source.weight:
            values = as_array(offer.read()).reshape(-1)
            for start in range(0, total.size, _CHUNK):  # In pieces, to make no second wide copy.
                total[start : start + _CHUNK] += (
                    values[start : start + _CHUNK].astype(total.dtype) * weight
                )
            del values
    total /= sum(offer.selection.source.weight for offer in offers)
    return total.reshape(last.tensor.shape).astype(last.tensor.dtype, copy=False)


def _used(name: str, offers: Sequence[Offer], on_conflict: str) -> Sequence[Offer]:
    if on_conflict == "first":
        return offers[:1]
    if on_conflict != "mean" or len(offers) == 1 or not is_inexact(offers[-1].tensor.dtype):
        return offers[-1:]
    if len({(offer.tensor.shape, is_inexact(offer.tensor.dtype)) for offer in offers}) > 1:
        held = ", ".join(
            f"{o.tensor.dtype} {o.tensor.shape} in {o.selection.label}" for o in offers
        )
        raise ValueError(f"{name!r} cannot be averaged: it is {held}. Exclude it from all but one.")
    if not any(offer.selection.source.weight for offer in offers):
        raise ValueError(f"{name!r} cannot be averaged: every source that holds it has weight 0.")
    return offers
