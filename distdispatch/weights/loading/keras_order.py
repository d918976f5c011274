"""Pairs tensors with variables as Keras's own loaders do: by position, or by attribute.

These are proposals. `GivenNames` rejects one that would put a named layer into another.
"""

import dataclasses
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

import keras

from distdispatch.compat import layers as layers_compat
from distdispatch.weights import adapters, layer_names
from distdispatch.weights.formats.keras3 import OLD_LAYERS
from distdispatch.weights.loading.given_names import GivenNames
from distdispatch.weights.loading.outline import Part
from distdispatch.weights.loading.pairs import Pairs, Proposal
from distdispatch.weights.loading.targets import Target
from distdispatch.weights.matching import variables
from distdispatch.weights.matching.layers import Gap, Matching, Side
from distdispatch.weights.tensors import Link, Place, Tensor

_logger = logging.getLogger("distdispatch")
_LISTED = re.compile(r"variables/(\d+)")


def of_keras_3(tensors: Sequence[Tensor], target: Target) -> Proposal:
    """Keras 3 stores a variable under the attributes, classes and positions that lead to it."""
    named = {tensor.name.replace(OLD_LAYERS, "layers"): tensor for tensor in tensors}
    keys = {key: variable for variable in target.variables for key in variable.aliases}
    if not keys.keys() <= named.keys():
        stored, keys = set(keys.values()), _by_other_keys(named, target)
        if set(keys.values()) != stored or not keys.keys() <= named.keys():
            return Proposal({})
    extra = [tensor for key, tensor in named.items() if key not in keys]
    # State that is no weight, such as a lookup's idf_weights, is stored by name.
    if not all(tensor.place and tensor.place.variable for tensor in extra):
        return Proposal({})
    pairs = {tensor: keys[key] for key, tensor in named.items() if key in keys}
    return Proposal(pairs, [Gap((t.layer_name or "").rpartition("/")[0], [t], []) for t in extra])


def _by_other_keys(names: Iterable[str], target: Target) -> dict[str, Tensor]:
    """Several attributes may lead to a layer. Versions of Keras store it under different ones."""
    owners = {name.rpartition("/vars/")[0] for name in names if "/vars/" in name}
    reached = dict(_layers_at(owners, "", target.model))
    if len(set(map(id, reached.values()))) < len(reached):
        return {}
    return {
        f"{key}/vars/{position}".lstrip("/"): variable
        for key, layer in reached.items()
        for position, variable in target.stored_by(layer).items()
    }


def _layers_at(owners: set[str], key: str, holder: object) -> Iterator[tuple[str, keras.Layer]]:
    if isinstance(holder, keras.Layer) and (key in owners or not key):
        yield key, holder
    for part, held in layers_compat.held_by_key(holder):
        inner = f"{key}/{part}".lstrip("/")
        if below := {owner for owner in owners if f"{owner}/".startswith(f"{inner}/")}:
            yield from _layers_at(below, inner, held)


def of_export(tensors: Sequence[Tensor], target: Target) -> Pairs:
    """`Model.export` stores one flat list, in the order of the model's weights."""
    listed = {int(found[1]): t for t in tensors if (found := _LISTED.fullmatch(t.route or ""))}
    assert target.model is not None
    weights = [v for v in map(target.described, target.model.weights) if not adapters.is_factor(v)]
    if len(listed) != len(weights):
        return {}
    pairs = dict(zip((listed[index] for index in sorted(listed)), weights, strict=True))
    return pairs if _fits(pairs) and _has_like_variables(pairs) else {}


def of_keras_2(tensors: Sequence[Tensor], target: Target, names: GivenNames, label: str) -> Pairs:
    """Keras 2's HDF5 lists the model's layers in order, each with one flat list of weights."""
    stored: dict[tuple[Link, ...], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.place is not None:
            stored.setdefault(tensor.place.chain[:1], []).append(tensor)
    root, own = target.outline, stored.pop((), [])
    layers = root.children if isinstance(root.layer, keras.Model) else [root]
    if len(stored) != len(layers):
        return {}
    pairs = dict(zip(own, root.variables, strict=True)) if len(own) == len(root.variables) else {}
    for group, part in zip(stored.values(), layers, strict=True):
        if not (found := _in_one_layer(group, part, target, names, label)):
            return {}
        pairs |= found
    return pairs


def _in_one_layer(
    group: list[Tensor], part: Part, target: Target, names: GivenNames, label: str
) -> Pairs:
    """Freezing a nested layer moves its weights in the list, so names count where they can."""
    assert part.layer is not None
    weights = [*part.layer.trainable_weights, *part.layer.non_trainable_weights]
    listed = [v for v in map(target.described, weights) if not adapters.is_factor(v)]
    if len(group) != len(listed):
        return {}
    by_order = dict(zip(group, listed, strict=True))
    if not _has_like_variables(by_order) or names.conflicts(by_order):
        by_order = {}
    by_names = _by_names(group, part)
    if by_order == by_names or not (_fits(by_order) and _fits(by_names)):
        candidates = [pairs for pairs in (by_names, by_order) if _has_equal_ranks(pairs)]
        return next(filter(_fits, candidates), next(iter(candidates), {}))
    if _has_frozen_layers(part):
        return by_names
    if _is_in_order_of_creation(group):
        return by_order
    _logger.warning(
        "%s lists the layers inside %r out of the order of their numbers, as it does when some "
        "were frozen. They are loaded by their numbers; Keras would go by the list.",
        label,
        part.name,
    )
    return by_names


def _by_names(group: list[Tensor], part: Part) -> Pairs:
    """Matches what lies inside two layers. Returns nothing unless every tensor finds a variable."""
    ours = {
        dataclasses.replace(t, place=t.place._replace(chain=t.place.chain[1:])): t
        for t in group
        if t.place
    }
    theirs = {dataclasses.replace(v, place=place): v for v, place in _places(part, ())}
    matching = Matching(Side("", list(ours), ()), Side("", list(theirs), ()))
    pairs = {ours[tensor]: theirs[variable] for tensor, variable in matching.pairs.items()}
    return pairs if len(set(pairs.values())) == len(group) and not matching.misfits else {}


def _places(part: Part, chain: tuple[Link, ...]) -> Iterator[tuple[Tensor, Place]]:
    for variable in part.variables:
        if variable.place is not None:
            yield variable, variable.place._replace(chain=chain)
    for child in part.children:
        link = Link(child.name, layer_names.snake_case(type(child.layer).__name__))
        yield from _places(child, (*chain, link))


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


def _has_frozen_layers(part: Part) -> bool:
    """Whether some layers inside are frozen and others are not."""
    return len({inner.layer.trainable for inner in part.parts() if inner.layer}) > 1


def _is_in_order_of_creation(group: list[Tensor]) -> bool:
    last: dict[tuple[tuple[Link, ...], str], int] = {}
    for chain in dict.fromkeys(t.place.chain for t in group if t.place):
        for depth, link in enumerate(chain):
            stem, number = layer_names.split_number(link.label)
            if number < last.get((chain[:depth], stem), 0):
                return False
            last[chain[:depth], stem] = number
    return True
