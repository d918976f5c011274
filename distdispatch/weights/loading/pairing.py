"""Finds the target's variable for each tensor of one source."""

import collections
import dataclasses
import logging
import re
from collections.abc import Container, Iterator

from distdispatch.text import listing, suggestion
from distdispatch.weights import adapters
from distdispatch.weights.conflicts import Offer
from distdispatch.weights.formats.keras2 import Keras2File
from distdispatch.weights.loading import keras_order, lora, object_order, torch_layout
from distdispatch.weights.loading.given_names import GivenNames
from distdispatch.weights.loading.pairs import Pairing, Pairs, Proposal
from distdispatch.weights.loading.targets import Target
from distdispatch.weights.matching import hints
from distdispatch.weights.matching.layers import Matching, Side
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Tensor

_logger = logging.getLogger("distdispatch")
_KERAS_2_METRIC = re.compile(r"(^|/)keras_api/metrics/")


class NothingMatches(ValueError):
    """No tensor of a source belongs to any variable of the target."""


def pair_with_target(selection: Selection, target: Target, fold: bool = False) -> Pairing:
    """With `fold`, LoRA adapters are folded in even where the target has its own."""
    if selection.source.layout == "torch":
        pairing = torch_layout.pair(selection, target)
    elif any(tensor.place for tensor in target.variables):
        pairing = _by_layer(selection, target)
    else:
        pairs = _by_route(selection, target) or _by_name(selection, list(selection.chosen), target)
        pairing = _offered(selection, pairs)
    if not pairing.offers:
        raise NothingMatches(
            f"Nothing in {selection.label} matches a variable of the target, so nothing was "
            f"loaded. It holds {listing(t.layer_name or t.name for t in selection.chosen)}. "
            f"{selection.layout_hint() or _advice(selection, target)}"
        )
    lora.place_adapters(pairing, selection, target, fold)
    if selection.layout_hint() and any(map(_is_kernel, pairing.offers)):
        _logger.warning(
            '%s Its kernels are loaded without being transposed; layout="keras" confirms that.',
            selection.layout_hint(),
        )
    return pairing


def _is_kernel(variable: Tensor) -> bool:
    return len(variable.shape) > 1 and not variable.name.endswith(("weight", "embeddings"))


def _advice(selection: Selection, target: Target) -> str:
    if target.model is not None and not selection.source.rename:
        names = GivenNames(target)
        conflicts = names.conflicts(_as_keras_would(selection, target, names).pairs)
        renames = {old: new for old, new in conflicts.items() if new}
        if renames and len(renames) == len(conflicts):
            option = hints.rename_option(renames, selection.source)
            return f"If they are the target's layers under other names, say so with {option}."
    name = next(tensor.layer_name or tensor.name for tensor in selection.chosen)
    return f"Rename them. {suggestion(name, [tensor.name for tensor in target.variables])}"


def _offered(selection: Selection, pairs: Pairs, by_structure: Container[Tensor] = ()) -> Pairing:
    offers = {
        variable: Offer(selection, tensor, selection.reader(tensor), tensor in by_structure)
        for tensor, variable in pairs.items()
    }
    return Pairing(offers, set(pairs))


def _by_layer(selection: Selection, target: Target) -> Pairing:
    """Takes first what a rename spells out, then Keras's own pairing, and then searches by name."""
    renamed = [tensor for tensor in selection.chosen if tensor in selection.spelled_out]
    pairs = _by_name(selection, renamed, target, stored_only=True)
    (proposed, gaps), by_structure = _proposal(selection, target, pairs)
    pairs |= {tensor: found for tensor, found in proposed.items() if tensor in selection.chosen}
    weights = list(_weights(selection, target))
    wanted = {tensor for tensor in weights if tensor in selection.chosen} - pairs.keys()
    free = target.variables.keys() - {*pairs.values(), *proposed.values()}
    in_place, misfits = proposed, {}
    if not proposed or (wanted and free):
        theirs = Side("the target", list(target.variables), free, target.model_name)
        matching = Matching(Side.of(selection, weights, wanted), theirs)
        # Beside layers that were matched by attribute, class and order say nothing.
        wanted -= matching.by_structure if proposed else set()
        found = {t: v for t, v in matching.pairs.items() if t in wanted and v in free}
        misfits = {found[t]: reason for t, reason in matching.misfits.items() if t in found}
        pairs |= found
        by_structure |= matching.by_structure & wanted
        if not proposed:
            in_place, gaps = matching.pairs, list(matching.gaps())
    pairs |= _optimizer_state(selection, target, in_place)
    pairing = _offered(selection, pairs, by_structure)
    return dataclasses.replace(pairing, misfits=misfits, gaps=list(gaps))


def _weights(selection: Selection, target: Target) -> Iterator[Tensor]:
    """The tensors that make up the source's model, without adapters where layers can take them."""
    adapted = adapters.find(selection.chosen) if target.model is not None else {}
    factors = {factor for adapter in adapted.values() for factor in adapter}
    for tensor in selection.tensors:
        if not _is_state(tensor) and tensor not in factors:
            yield tensor


def _is_state(tensor: Tensor) -> bool:
    """Whether it is something that Keras stores beside weights, and does not list among them."""
    is_seed = tensor.route and tensor.place and tensor.place.variable == "seed_generator_state"
    return bool(tensor.is_optimizer or is_seed or _KERAS_2_METRIC.search(tensor.route or ""))


def _proposal(selection: Selection, target: Target, fixed: Pairs) -> tuple[Proposal, set[Tensor]]:
    """Returns Keras's pairs unless names forbid them, and those that names alone do not give."""
    if target.model is None:
        return Proposal({}), set()
    names = GivenNames(target)
    proposal = _as_keras_would(selection, target, names)
    pairs = proposal.pairs
    if names.conflicts(pairs) or any(pairs.get(t) is not v for t, v in fixed.items()):
        return Proposal({}), set()
    return proposal, {t for t, v in pairs.items() if t not in fixed and not names.suffice(t, v)}


def _as_keras_would(selection: Selection, target: Target, names: GivenNames) -> Proposal:
    weights = list(_weights(selection, target))
    if isinstance(selection.file, Keras2File):
        return Proposal(keras_order.of_keras_2(weights, target, names, selection.label))
    if exported := keras_order.of_export(weights, target):
        return Proposal(exported)
    if any(tensor.route for tensor in weights):
        return object_order.of_checkpoint(weights, selection.chosen, target.outline)
    return keras_order.of_keras_3(weights, target)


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
        for start, rest in _splits([tensor.route, tensor.name] if tensor.route else []):
            if rest in routes:
                under[start][tensor] = routes[rest]
                break
    if "" in under or len(under) < 2:
        return under.get("") or next(iter(under.values()), {})
    raise ValueError(
        f"The target could be any of {listing(under)} in {selection.label}, so the names are "
        f"ambiguous. Choose one, as in include={next(iter(under)) + '/*'!r}."
    )


def _splits(paths: list[str]) -> Iterator[tuple[str, str]]:
    for parts in (path.split("/") for path in paths):
        yield from (
            ("/".join(parts[:depth]), "/".join(parts[depth:])) for depth in range(len(parts))
        )


def _optimizer_state(selection: Selection, target: Target, weights: Pairs) -> Pairs:
    """Keras stores an optimizer by position, so every weight must be where it was."""
    state = {tensor.name: tensor for tensor in selection.chosen if tensor.is_optimizer}
    if not state:
        return {}
    slots = {tensor.name: tensor for tensor in target.optimizer}
    stored = {name for name in selection.file if name.startswith("optimizer/vars/")}
    in_place = {variable for tensor, variable in weights.items() if tensor.name in variable.aliases}
    if not slots or stored != slots.keys() or len(in_place) != len(target.variables):
        raise ValueError(
            f"The optimizer state of {selection.label} does not fit the target, so nothing was "
            "loaded. It needs a Keras 3 file of the same model, and the same optimizer, built: "
            "model.optimizer.build(model.trainable_variables)."
        )
    return {tensor: slots[name] for name, tensor in state.items() if name in slots}
