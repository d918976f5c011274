"""The matchers that pair tensors as Keras's own loaders do: by position, or by attribute."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from distdispatch.weights import layer_names
from distdispatch.weights.matching import hints, layers, object_order, variables
from distdispatch.weights.matching.given_names import GivenNames
from distdispatch.weights.matching.match import Gap, Match, Model, Pairs
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import Link, Place, Tensor

_EXPORTED = re.compile(r"variables/(\d+)")


def by_position(match: Match) -> None:
    """Takes all of Keras's pairs, or none if a given name or a rename disagrees with one."""
    names = GivenNames(match.target_layer)
    pairs = _as_keras_would(match, names)
    if conflicts := names.conflicts(pairs):
        if all(conflicts.values()):
            match.other_names = {old: new for old, new in conflicts.items() if new}
    elif pairs and match.pairs.items() <= pairs.items():
        new = pairs.keys() - match.pairs.keys()
        match.by_structure |= {tensor for tensor in new if not names.suffice(tensor, pairs[tensor])}
        match.pairs |= pairs
        match.is_by_position = True
        match.gaps += _named_state(match)


def by_optimizer_key(match: Match) -> None:
    """Keras stores an optimizer by position, so every weight must be where it was."""
    state = {tensor.name: tensor for tensor in match.selection.chosen if tensor.is_optimizer}
    if not state:
        return
    slots = match.target.optimizer_state
    stored = {name for name in match.selection.file if name.startswith("optimizer/vars/")}
    in_place = {variable for t, variable in match.pairs.items() if t.name in variable.aliases}
    if not slots or stored != slots.keys() or len(in_place) != len(match.target.tensors):
        raise ValueError(
            f"The optimizer state of {match.source.label} does not fit the target, so nothing was "
            "loaded. It needs a Keras 3 file of the same model, and the same optimizer, built: "
            "model.optimizer.build(model.trainable_variables)."
        )
    match.pairs |= {tensor: slots[name] for name, tensor in state.items() if name in slots}


def _as_keras_would(match: Match, names: GivenNames) -> Pairs:
    tensors = match.source.tensors
    if listed := _keras_2_list(tensors):
        return _of_keras_2(listed, match, names)
    if routes := {tensor.route: tensor for tensor in tensors if tensor.route}:
        return _of_export(routes, match.target) or object_order.pairs(
            routes, match.source.wanted, match.target_layer
        )
    # A checkpoint that was merged into another format has its routes for names.
    routes = {t.name: t for t in tensors if t.place and t.place.variable and t.name != t.layer_name}
    return _of_keras_3(tensors, match.target) or object_order.pairs(
        routes, match.source.wanted, match.target_layer
    )


def _of_keras_3(tensors: Sequence[Tensor], target: Model) -> Pairs:
    """Keras 3 stores a variable under the attributes, classes and positions that lead to it."""
    from distdispatch.compat import layer_places  # It imports Keras, which a merge does not need.

    named = {t.name.replace(layer_names.OLD_LAYERS, "layers"): t for t in tensors}
    keys = {key: variable for variable in target.tensors for key in variable.aliases}
    if not keys.keys() <= named.keys():
        # Several attributes may lead to a layer, and versions of Keras take different ones.
        stored, ids = set(keys.values()), layer_places.ids_under(target.keras_model, named)
        keys = {key: target.by_id[each] for key, each in ids.items() if each in target.by_id}
        if set(keys.values()) != stored or not keys.keys() <= named.keys():
            return {}
    if not all(t.place and t.place.variable for key, t in named.items() if key not in keys):
        return {}
    return {tensor: keys[key] for key, tensor in named.items() if key in keys}


def _named_state(match: Match) -> Iterator[Gap]:
    """Keras 3 stores state that is no weight, such as a lookup's idf_weights, by its name."""
    for tensor in match.source.tensors:
        if "/vars/" in tensor.name and tensor in match.source.wanted and tensor not in match.pairs:
            yield Gap((tensor.layer_name or "").rpartition("/")[0], [tensor], [])


def _of_export(routes: dict[str, Tensor], target: Model) -> Pairs:
    """`Model.export` stores one flat list, in the order of the model's weights."""
    listed = {int(found[1]): t for r, t in routes.items() if (found := _EXPORTED.fullmatch(r))}
    weights = _described(target.keras_model.weights, target)
    if len(listed) != len(weights):
        return {}
    pairs = dict(zip((listed[index] for index in sorted(listed)), weights, strict=True))
    return pairs if _fits(pairs) and _has_like_variables(pairs) else {}


def _keras_2_list(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors in the order of one Keras 2 file, or nothing if they are from another."""
    places = {tensor: tensor.place for tensor in tensors if tensor.place}
    by_order = {place.order: tensor for tensor, place in places.items() if place.order is not None}
    has_classes = any(link.kind for place in places.values() for link in place.chain)
    if has_classes or len(by_order) < len(places):
        return []
    return [by_order[order] for order in sorted(by_order)]


def _of_keras_2(tensors: Sequence[Tensor], match: Match, names: GivenNames) -> Pairs:
    """Keras 2's HDF5 lists the model's layers in order, each with one flat list of weights."""
    stored: dict[tuple[Link, ...], list[Tensor]] = {}
    for tensor in tensors:
        stored.setdefault(match.source.places[tensor].chain[:1], []).append(tensor)
    root, own = match.target_tree, stored.pop((), [])
    if len(stored) != len(root.sublayers):
        return {}
    pairs = dict(zip(own, root.variables, strict=True)) if len(own) == len(root.variables) else {}
    for group, layer in zip(stored.values(), root.sublayers, strict=True):
        if not (found := _in_one_layer(group, layer, match, names)):
            return {}
        pairs |= found
    return pairs


def _in_one_layer(group: list[Tensor], layer: Layer, match: Match, names: GivenNames) -> Pairs:
    """Freezing a nested layer moves its weights in the list, so names count where they can."""
    weights = [*layer.keras_layer.trainable_weights, *layer.keras_layer.non_trainable_weights]
    listed = _described(weights, match.target)
    if len(group) != len(listed):
        return {}
    by_order = dict(zip(group, listed, strict=True))
    if not _has_like_variables(by_order) or names.conflicts(by_order):
        by_order = {}
    by_names = _by_names(group, layer)
    if by_order == by_names or not (_fits(by_order) and _fits(by_names)):
        candidates = [pairs for pairs in (by_names, by_order) if _has_equal_ranks(pairs)]
        return next(filter(_fits, candidates), next(iter(candidates), {}))
    if _has_frozen_layers(layer):
        return by_names
    if _is_in_order_of_creation(group):
        return by_order
    doubtful = [t for t in group if by_order[t] is not by_names[t] and t in match.source.wanted]
    if doubtful := [tensor for tensor in doubtful if tensor not in match.pairs]:
        renames = {_layer_path(tensor): _layer_path(by_names[tensor]) for tensor in doubtful}
        option = hints.rename_option(renames, match.source)
        raise ValueError(
            f"{match.source.label} lists the layers inside {layer.name!r} out of the order of "
            "their numbers, so it is unclear which is which. If some were frozen when it was "
            f"saved, freeze the same ones first, or give {option}."
        )
    return by_names


def _by_names(group: list[Tensor], layer: Layer) -> Pairs:
    """Matches what lies inside two layers. Returns nothing unless every tensor finds a variable."""
    ours = {
        dataclasses.replace(t, place=t.place._replace(chain=t.place.chain[1:], order=None)): t
        for t in group
        if t.place
    }
    theirs = {dataclasses.replace(v, place=place): v for v, place in _places(layer, ())}
    inner = Match(Model("", list(ours), (), None), Model("", list(theirs), (), None))
    search = layers.Search(inner, wanted=(), free=())
    pairs = {ours[tensor]: theirs[variable] for tensor, variable in search.pairs.items()}
    return pairs if len(set(pairs.values())) == len(group) and not search.misfits else {}


def _places(layer: Layer, chain: tuple[Link, ...]) -> Iterator[tuple[Tensor, Place]]:
    for variable, place in layer.variables.items():
        yield variable, place._replace(chain=chain)
    for sublayer in layer.sublayers:
        yield from _places(sublayer, (*chain, Link(sublayer.name, sublayer.link.kind)))


def _described(weights: Iterable[Any], target: Model) -> list[Tensor]:
    """Keras's lists leave out its own LoRA factors."""
    factors = ("lora_kernel_", "lora_embeddings_")
    return [target.by_id[id(weight)] for weight in weights if not weight.name.startswith(factors)]


def _layer_path(tensor: Tensor) -> str:
    return (tensor.layer_name or "").rpartition("/")[0]


def _has_like_variables(pairs: Pairs) -> bool:
    names = (
        (tensor.place.variable, variable.place.variable)
        for tensor, variable in pairs.items()
        if tensor.place and variable.place
    )
    return all(variables.may_be_same(*pair) for pair in names)


def _fits(pairs: Pairs) -> bool:
    return bool(pairs) and all(t.shape == variable.shape for t, variable in pairs.items())


def _has_equal_ranks(pairs: Pairs) -> bool:
    """True also of a resized head, which is to be reported as such."""
    return bool(pairs) and all(len(t.shape) == len(v.shape) for t, v in pairs.items())


def _has_frozen_layers(layer: Layer) -> bool:
    """Whether some layers inside are frozen and others are not."""
    return (
        len(
            {inner.keras_layer.trainable for inner in layer.walk() if inner.keras_layer is not None}
        )
        > 1
    )


def _is_in_order_of_creation(group: list[Tensor]) -> bool:
    last: dict[tuple[tuple[Link, ...], str], int] = {}
    for chain in dict.fromkeys(t.place.chain for t in group if t.place):
        for depth, link in enumerate(chain):
            stem, number = layer_names.split_number(link.label)
            if number < last.get((chain[:depth], stem), 0):
                return False
            last[chain[:depth], stem] = number
    return True
