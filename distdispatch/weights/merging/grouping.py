"""Groups the tensors of several sources that are the same variable, and names each group."""

import dataclasses
import re
from collections.abc import Sequence

from distdispatch.weights import layer_names
from distdispatch.weights.conflicts import Offer
from distdispatch.weights.matching.layers import Matching, Side
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Tensor

# Keras's attributes that hold layers by position.
_POSITIONAL = re.compile(
    r"(^|/)(_operations/|_layers/|_operations_by_depth/|layer_with_weights-|layer-)\d"
)


def group(selections: Sequence[Selection]) -> dict[Tensor, list[Offer]]:
    """Returns the offers for each variable, under the tensor of the first source that knows it."""
    firsts: list[dict[Tensor, Tensor]] = []
    groups: dict[Tensor, list[Offer]] = {}
    for index, selection in enumerate(selections):
        first: dict[Tensor, Tensor] = {}
        by_structure: set[Tensor] = set()
        for earlier, known in zip(selections[:index], firsts, strict=True):
            if all(tensor in first for tensor in selection.chosen):
                break
            pairs, structural = _same_tensors(selection, earlier)
            first = {ours: known[theirs] for ours, theirs in pairs.items()} | first
            by_structure |= structural
        firsts.append({tensor: first.get(tensor, tensor) for tensor in selection.tensors})
        for tensor in selection.chosen:
            offer = Offer(selection, tensor, selection.reader(tensor), tensor in by_structure)
            groups.setdefault(firsts[-1][tensor], []).append(offer)
    return _with_distinct_names(groups)


def _same_tensors(ours: Selection, theirs: Selection) -> tuple[dict[Tensor, Tensor], set[Tensor]]:
    named = {tensor.route or tensor.name: tensor for tensor in theirs.tensors}
    named |= {tensor.route or tensor.name: tensor for tensor in theirs.chosen}
    pairs = {t: named[key] for t in ours.tensors if (key := t.route or t.name) in named}
    if all(any(tensor.route for tensor in side.tensors) for side in (ours, theirs)):
        _refuse_shifted_layers(ours, theirs, pairs)
        return pairs, set()
    if not any(tensor.place for side in (ours, theirs) for tensor in side.tensors):
        return pairs, set()
    matching = Matching(_side(ours), _side(theirs), exact_paths=True)
    for tensor, reason in matching.misfits.items():
        if tensor in ours.chosen and matching.pairs[tensor] in theirs.chosen:
            raise ValueError(
                f"{tensor.layer_name!r} of {ours.label} does not fit {theirs.label}: {reason}. "
                "Exclude the layer from one of them."
            )
    # Between two Keras models, a stored name is only a position.
    pairs = {t: other for t, other in pairs.items() if not (t.place and other.place)}
    fitting = {t: other for t, other in matching.pairs.items() if t not in matching.misfits}
    return pairs | fitting, matching.by_structure


def _side(selection: Selection) -> Side:
    weights = [tensor for tensor in selection.tensors if not tensor.is_optimizer]
    return Side.of(selection, weights, selection.chosen)


def _refuse_shifted_layers(ours: Selection, theirs: Selection, pairs: dict[Tensor, Tensor]) -> None:
    """An object checkpoint of a Keras model knows a layer by its position in that model."""

    def identity(tensor: Tensor) -> str | None:
        chain = tensor.place.chain if tensor.place else ()
        if not (
            chain
            and _POSITIONAL.search(tensor.route or "")
            and layer_names.is_identity(chain[-1], set())
        ):
            return None
        assert tensor.place is not None
        owner = _POSITIONAL.split(tensor.route or "")[0]
        return "/".join([owner, *tensor.place.parts[-2:]])

    known = {identity(tensor) for tensor in theirs.chosen} - {None}
    for tensor in ours.chosen:
        other = pairs.get(tensor)
        names = identity(tensor), identity(other) if other in theirs.chosen else None
        if names[0] and names[0] != names[1] and (names[1] or names[0] in known):
            raise ValueError(
                f"{ours.label} and {theirs.label} hold layers in other positions, such as "
                f"{tensor.layer_name!r} at {tensor.name!r}, and an object checkpoint is restored "
                "by position. Give each a prefix, or load both into the model with load_into."
            )


def _with_distinct_names(groups: dict[Tensor, list[Offer]]) -> dict[Tensor, list[Offer]]:
    """Falls back on layer names where different layers were stored under one name."""
    if len({tensor.name for tensor in groups}) == len(groups):
        return groups
    named = {
        dataclasses.replace(t, name=t.layer_name or t.name): some for t, some in groups.items()
    }
    owners: dict[str, Tensor] = {}
    for tensor, offers in named.items():
        if (other := owners.setdefault(tensor.name, tensor)) is not tensor:
            raise ValueError(
                f"{named[other][0].selection.label} and {offers[0].selection.label} use the name "
                f"{tensor.name!r} for different variables. Give one of them a prefix."
            )
    return named
