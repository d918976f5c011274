"""Groups the tensors of several sources that are the same variable, and names each group."""

import dataclasses
import re
from collections.abc import Sequence

from distdispatch.weights import layer_names
from distdispatch.weights.conflicts import Candidate
from distdispatch.weights.matching import matchers, names
from distdispatch.weights.matching.match import Match, Model, Pairs
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Tensor

# Keras's attributes that hold layers by position.
_POSITIONAL = re.compile(
    r"(^|/)(_operations/|_layers/|_operations_by_depth/|layer_with_weights-|layer-)\d"
)


def group(selections: Sequence[Selection]) -> dict[Tensor, list[Candidate]]:
    """Returns the candidates for each variable, under the first source's tensor for it."""
    firsts: list[dict[Tensor, Tensor]] = []
    groups: dict[Tensor, list[Candidate]] = {}
    for index, selection in enumerate(selections):
        first: dict[Tensor, Tensor] = {}
        by_structure: set[Tensor] = set()
        for earlier, known in zip(selections[:index], firsts, strict=True):
            if all(tensor in first for tensor in selection.chosen):
                break
            match = _match(selection, earlier)
            first = {ours: known[theirs] for ours, theirs in match.pairs.items()} | first
            by_structure |= match.by_structure
        firsts.append({tensor: first.get(tensor, tensor) for tensor in selection.tensors})
        for tensor in selection.chosen:
            read, is_inherited = selection.reader(tensor), selection.is_inherited(tensor)
            candidate = Candidate(selection, tensor, read, tensor in by_structure, is_inherited)
            groups.setdefault(firsts[-1][tensor], []).append(candidate)
    return _with_distinct_names(groups)


def _match(ours: Selection, theirs: Selection) -> Match:
    source, target = (
        Model.of(side, [tensor for tensor in side.tensors if not tensor.is_optimizer])
        for side in (ours, theirs)
    )
    match = matchers.match(source, target)
    if names.are_object_checkpoints(match):
        _refuse_shifted_layers(ours, theirs, match.pairs)
    for tensor, reason in match.misfits.items():
        if match.pairs.pop(tensor) in theirs.chosen and tensor in ours.chosen:
            raise ValueError(
                f"{tensor.layer_name!r} of {ours.label} does not fit {theirs.label}: {reason}. "
                "Exclude the layer from one of them."
            )
    return match


def _refuse_shifted_layers(ours: Selection, theirs: Selection, pairs: Pairs) -> None:
    """An object checkpoint of a Keras model knows a layer by its position in that model."""

    def identity(tensor: Tensor) -> str | None:
        chain = tensor.place.chain if tensor.place else ()
        if not (
            chain
            and _POSITIONAL.search(tensor.route or "")
            and layer_names.is_chosen(chain[-1], set())
        ):
            return None
        assert tensor.place is not None
        owner = _POSITIONAL.split(tensor.route or "")[0]
        return "/".join([owner, *tensor.place.parts[-2:]])

    known = {identity(tensor) for tensor in theirs.chosen} - {None}
    for tensor in ours.chosen:
        other = pairs.get(tensor)
        own, others = identity(tensor), identity(other) if other in theirs.chosen else None
        if own and own != others and (others or own in known):
            raise ValueError(
                f"{ours.label} and {theirs.label} hold layers in other positions, such as "
                f"{tensor.layer_name!r} at {tensor.name!r}, and an object checkpoint is restored "
                "by position. Give each a prefix, or load both into the model with load_into."
            )


def _with_distinct_names(groups: dict[Tensor, list[Candidate]]) -> dict[Tensor, list[Candidate]]:
    """Falls back on layer names where different layers were stored under one name."""
    if len({tensor.name for tensor in groups}) == len(groups):
        return groups
    named = {
        dataclasses.replace(t, name=t.layer_name or t.name): some for t, some in groups.items()
    }
    owners: dict[str, Tensor] = {}
    for tensor, candidates in named.items():
        if (other := owners.setdefault(tensor.name, tensor)) is not tensor:
            raise ValueError(
                f"{named[other][0].selection.label} and {candidates[0].selection.label} use the "
                f"name {tensor.name!r} for different variables. Give one of them a prefix."
            )
    return named
