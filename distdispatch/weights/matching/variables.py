"""Pairs the variables of two layers that are known to be the same layer."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from distdispatch.weights import layer_names
from distdispatch.weights.tensors import Place, Tensor

_AUTOMATIC = re.compile(r"variable(_\d+)?", re.IGNORECASE)
_OTHER_NAME = {"depthwise_kernel": "kernel"}  # Of a depthwise layer, in Keras 2 and in Keras 3.
# The variables of Keras's own layers, in the order in which each layer makes them.
_STANDARD = (
    *("kernel", "embeddings", "depthwise_kernel", "pointwise_kernel", "recurrent_kernel", "bias"),
    *("gamma", "beta", "moving_mean", "moving_variance", "mean", "variance", "count"),
)

Variables = Mapping[Tensor, Place]


class Outcome(NamedTuple):
    """The pairs, why some do not fit, and the tensors with no name or position to compare."""

    pairs: dict[Tensor, Tensor]
    misfits: dict[Tensor, str]
    unclear: list[Tensor]


def pair(ours: Variables, theirs: Variables, wanted: Collection[Tensor], path: str) -> Outcome:
    """Goes by name where both sides have distinct names, and otherwise by position."""
    outcome = Outcome({}, {}, [])
    names, their_names = _names(ours), _names(theirs)
    positions = {p.position: tensor for tensor, p in theirs.items() if p.position is not None}
    among = next((theirs[tensor].among for tensor in positions.values()), None)
    for tensor, place in ours.items() if theirs else ():
        name = names[tensor]
        found = _called(name, their_names)
        rivals = [other for other in ours if names[other] == name and other in wanted]
        if name and all(their_names.values()) and len(found) <= 1 and len(rivals) <= 1:
            if found:
                outcome.pairs[tensor] = found[0]
        elif place.position is None or not positions:
            outcome.unclear.append(tensor)
        elif None not in (place.among, among) and place.among != among:
            reason = f"its layer has {place.among} variable(s), and {path!r} has {among}"
            outcome.misfits[tensor] = reason
            outcome.pairs[tensor] = positions.get(place.position, positions[max(positions)])
        elif place.position in positions:
            outcome.pairs[tensor] = positions[place.position]
    outcome.pairs.update(_with_other_names(ours, theirs, outcome.pairs))
    return outcome


def may_be_same(name: str | None, other: str | None) -> bool:
    """Only two of Keras's own names, such as gamma and beta, are sure to be two variables."""
    one, two = (_OTHER_NAME.get(each or "", each) for each in (name, other))
    return one == two or one not in _STANDARD or two not in _STANDARD


def in_keras_order(variables: Variables) -> list[Tensor]:
    """The order in which the layer most likely made them."""

    def rank(tensor: Tensor) -> int:
        place = variables[tensor]
        if place.position is not None:
            return place.position
        return _STANDARD.index(place.variable) if place.variable in _STANDARD else len(_STANDARD)

    return sorted(variables, key=rank)


def _called(name: str | None, names: Mapping[Tensor, str | None]) -> list[Tensor]:
    same = [tensor for tensor, own in names.items() if name and own == name]
    wanted = _OTHER_NAME.get(name or "", name)
    return same or [t for t, own in names.items() if own and _OTHER_NAME.get(own, own) == wanted]


def _with_other_names(
    ours: Variables, theirs: Variables, pairs: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """Pairs by position what the names left over, as with Keras 1's W and b."""
    positions = {(place.position, place.among): tensor for tensor, place in theirs.items()}
    found = {}
    for tensor, place in ours.items():
        other = positions.get((place.position, place.among)) if place.among else None
        if other is None or pairs.get(tensor, other) is not other:
            return {}
        if not may_be_same(place.variable, theirs[other].variable):
            return {}
        found[tensor] = other
    return found


def _names(variables: Variables) -> dict[Tensor, str | None]:
    """Automatic names are numbered anew from 0, as their numbers differ between builds."""
    names = {tensor: place.variable for tensor, place in variables.items()}
    automatic = {name for name in names.values() if name and _AUTOMATIC.fullmatch(name)}
    order = sorted(automatic, key=layer_names.split_number)
    return {t: f"variable {order.index(n)}" if n in order else n for t, n in names.items()}
