"""Finds the target's variable for each tensor of one source."""

import collections
from collections.abc import Container

from distdispatch.text import listing, suggestion
from distdispatch.weights.conflicts import Offer
from distdispatch.weights.loading import torch_layout
from distdispatch.weights.loading.pairs import Pairing
from distdispatch.weights.loading.targets import Target
from distdispatch.weights.matching.layers import Matching, Side
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Tensor

Pairs = dict[Tensor, Tensor]


def pair_with_target(selection: Selection, target: Target) -> Pairing:
    if selection.source.layout == "torch":
        pairing = torch_layout.pair(selection, target)
    elif any(tensor.place for tensor in target.variables):
        pairing = _by_layer(selection, target)
    else:
        pairs = _by_route(selection, target) or _by_name(selection, list(selection.chosen), target)
        pairing = _offered(selection, pairs)
    if not pairing.offers:
        name = next(tensor.layer_name or tensor.name for tensor in selection.chosen)
        advice = f"Rename them. {suggestion(name, [tensor.name for tensor in target.variables])}"
        raise ValueError(
            f"Nothing in {selection.label} matches a variable of the target, so nothing was "
            f"loaded. It holds {listing(t.layer_name or t.name for t in selection.chosen)}. "
            f"{selection.layout_hint() or advice}"
        )
    return pairing


def _offered(selection: Selection, pairs: Pairs, by_structure: Container[Tensor] = ()) -> Pairing:
    offers = {
        variable: Offer(selection, tensor, selection.reader(tensor), tensor in by_structure)
        for tensor, variable in pairs.items()
    }
    return Pairing(offers, set(pairs))


def _by_layer(selection: Selection, target: Target) -> Pairing:
    # A rename to the very name of a variable needs no interpretation.
    renamed = [tensor for tensor in selection.chosen if tensor in selection.spelled_out]
    pairs = _by_name(selection, renamed, target, stored_only=True)
    weights = [t for t in selection.tensors if not t.is_optimizer]
    source = Side(
        selection.label, weights, selection.chosen.keys() - pairs.keys(), selection.file.model_name
    )
    wanted = target.variables.keys() - set(pairs.values())
    matching = Matching(
        source, Side("the target", list(target.variables), wanted, target.model_name)
    )
    pairs |= {t: v for t, v in matching.pairs.items() if t in source.wanted and v in wanted}
    pairs |= _optimizer_state(selection, target, matching.pairs)
    pairing = _offered(selection, pairs, matching.by_structure)
    pairing.misfits = {pairs[t]: reason for t, reason in matching.misfits.items() if t in pairs}
    return pairing


def _by_name(
    selection: Selection, tensors: list[Tensor], target: Target, stored_only: bool = False
) -> Pairs:
    known = collections.defaultdict(list)
    for variable in target.variables:
        for name in dict.fromkeys([variable.name, *variable.aliases]):
            known[name].append(variable)
    pairs: Pairs = {}
    owners: Pairs = {}
    # Stored names first, so that a layer name never takes a variable from them.
    for by_layer in [False] if stored_only else [False, True]:
        taken = set(owners)
        for tensor in tensors:
            name = (tensor.layer_name if by_layer else tensor.name) or ""
            found = [v for v in known.get(name, ()) if v not in taken and tensor not in pairs]
            if len(found) > 1:
                raise ValueError(
                    f"The name {name!r} in {selection.label} is ambiguous: the target has "
                    f"{len(found)} such variables. Give the target as a dict of distinct names."
                )
            if found and owners.setdefault(found[0], tensor) is not tensor:
                raise ValueError(
                    f"The name {name!r} is ambiguous: {selection.label} holds it as "
                    f"{owners[found[0]].name!r} and as {tensor.name!r}. Include only one of them."
                )
            if found:
                pairs[tensor] = found[0]
    return pairs


def _by_route(selection: Selection, target: Target) -> Pairs:
    """Matches attributes, below the name that the module was given in `tf.train.Checkpoint`."""
    routes = {variable.route: variable for variable in target.variables if variable.route}
    under: dict[str, Pairs] = collections.defaultdict(dict)
    for tensor in selection.chosen:
        parts = tensor.route.split("/") if tensor.route else []
        for depth in range(len(parts)):
            if (rest := "/".join(parts[depth:])) in routes:
                under["/".join(parts[:depth])][tensor] = routes[rest]
                break
    if "" in under or len(under) < 2:
        return under.get("") or next(iter(under.values()), {})
    raise ValueError(
        f"The target could be any of {listing(under)} in {selection.label}, so the names are "
        f"ambiguous. Choose one, as in include={next(iter(under)) + '/*'!r}."
    )


def _optimizer_state(selection: Selection, target: Target, weights: Pairs) -> Pairs:
    """Keras stores an optimizer by position, so every weight must be where it was."""
    state = {tensor.name: tensor for tensor in selection.chosen if tensor.is_optimizer}
    if not state:
        return {}
    slots = {tensor.name: tensor for tensor in target.optimizer}
    stored = {name for name in selection.file if name.startswith("optimizer/vars/")}
    in_place = sum(tensor.name in variable.aliases for tensor, variable in weights.items())
    if not slots or stored != slots.keys() or in_place != len(target.variables):
        raise ValueError(
            f"The optimizer state of {selection.label} does not fit the target, so nothing was "
            "loaded. It needs a Keras 3 file of the same model, and the same optimizer, built: "
            "model.optimizer.build(model.trainable_variables)."
        )
    return {tensor: slots[name] for name, tensor in state.items() if name in slots}
