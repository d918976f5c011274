"""A model's layers as a tree, and whether two such trees have one structure."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from distdispatch.weights import layer_names
from distdispatch.weights.tensors import Link, Place, Tensor


@dataclasses.dataclass(eq=False)
class Layer:
    link: Link
    parent: "Layer | None" = None
    kind: str | None = None
    is_named: bool = False  # Someone chose its name.
    children: dict[Link, "Layer"] = dataclasses.field(default_factory=dict)
    variables: dict[Tensor, Place] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.link.label

    @property
    def is_model(self) -> bool:
        return self.kind in layer_names.MODEL_KINDS

    @property
    def is_attribute(self) -> bool:
        """Whether Keras 3 stored it under an attribute's name, and not by its position."""
        return self.link.key is not None and "/" not in self.link.key

    @property
    def lineage(self) -> list["Layer"]:
        """The layers from below the root down to this one."""
        return [*self.parent.lineage, self] if self.parent else []

    @property
    def path(self) -> str:
        return "/".join(layer.name for layer in self.lineage)

    def descendants(self) -> Iterator["Layer"]:
        for child in self.children.values():
            yield child
            yield from child.descendants()

    def tensors(self) -> Iterator[Tensor]:
        for layer in (self, *self.descendants()):
            yield from layer.variables

    def shapes(self) -> list[tuple[int, ...]]:
        return sorted(tensor.shape for tensor in self.tensors())


def build_both(sides: Sequence[tuple[Mapping[Tensor, Place], str | None]]) -> list[Layer]:
    """Builds the tree for each side's places and model name. Each side informs the other."""
    links = {link for places, _ in sides for place in places.values() for link in place.chain}
    kinds = {link.kind for link in links if link.kind}
    # "rnn_1" looks automatic, until a side that records classes shows it to be an LSTM's name.
    chosen = {link.label for link in links if link.kind and layer_names.is_identity(link, kinds)}
    roots = []
    for places, model_name in sides:
        roots.append(root := Layer(Link(model_name)))
        joined = _renamed_into(places.values())
        for tensor, place in places.items():
            layer = root
            for depth, link in enumerate(place.chain, 1):
                link = joined.get(tuple(place.parts[:depth]), link)
                if link not in layer.children:
                    layer.children[link] = _layer(link, layer, kinds, chosen)
                layer = layer.children[link]
            layer.variables[tensor] = place
    return roots


def _renamed_into(places: Iterable[Place]) -> dict[tuple[str, ...], Link]:
    """One link for each model that a rename puts layers into, wherever they came from."""
    return {
        tuple(place.parts[:depth]): link
        for place in places
        for depth, link in enumerate(place.chain[:-1], 1)
        if link.pinned
    }


def _layer(link: Link, parent: Layer, kinds: set[str], chosen: set[str]) -> Layer:
    if link.kind is None and link.name in chosen and not layer_names.is_identity(link, kinds):
        return Layer(link, parent, kind=None, is_named=True)
    return Layer(
        link, parent, layer_names.kind_of(link, kinds), layer_names.is_identity(link, kinds)
    )


class Structures:
    """Lines up the layers of two trees by class and order."""

    def __init__(self, one: Layer, other: Layer, exact_paths: bool) -> None:
        self._exact_paths = exact_paths
        self._names = [
            {layer.name for layer in r.descendants() if layer.is_named} for r in (one, other)
        ]

    def may_be_same(self, one: Layer, other: Layer) -> bool:
        """Whether the names of two layers in the same position allow them to be one."""
        if one.name == other.name:
            return True
        if one.link.pinned or other.link.pinned:
            return False
        if one.is_named and other.is_named:
            # An attribute stores no class, so a custom layer's automatic name looks chosen.
            stems = {layer_names.split_number(layer.name)[0] for layer in (one, other)}
            return (
                one.kind is None and other.kind is None and bool(one.link.key) and len(stems) == 1
            )
        return not (
            (one.is_named and one.name in self._names[1])
            or (other.is_named and other.name in self._names[0])
        )

    def unwrapped(self, one: Layer, other: Layer) -> tuple[Layer, Layer]:
        """Looks inside a layer where only one side records its cell, or what it wraps."""
        if other.variables and not other.children and (inner := self._wrapped(one)):
            return self.unwrapped(inner, other)
        if one.variables and not one.children and (inner := self._wrapped(other)):
            return self.unwrapped(one, inner)
        return one, other

    def _wrapped(self, layer: Layer) -> Layer | None:
        if layer.variables or len(layer.children) != 1:
            return None
        [inner] = layer.children.values()
        is_cell = inner.link.key == "cell" or (inner.kind or "").endswith("_cell")
        is_unnamed = layer.parent is not None and not (inner.is_named or self._exact_paths)
        return inner if is_cell or is_unnamed or layer.kind == "time_distributed" else None

    def aligned(self, one: Layer, other: Layer) -> list[tuple[Layer, Layer]] | None:
        """Pairs the layers inside two layers, or returns None unless the whole structure agrees."""
        ones, others = list(one.children.values()), list(other.children.values())
        if all(layer.link.key for layer in (*ones, *others)):
            return self._checked(_by_key(ones, others))
        pairs = self._checked(_by_class(ones, others))
        if pairs is None:  # Most formats do not record which nested model holds a layer.
            pairs = self._checked(_by_class(self._flat(ones, others), self._flat(others, ones)))
        return pairs

    def _flat(self, layers: list[Layer], others: list[Layer]) -> list[Layer]:
        names, flat = {other.name for other in others if other.is_named}, []
        for layer in layers:
            stays = layer.is_named and (self._exact_paths or layer.name in names)
            is_wrapper = layer.is_model and not layer.variables and not stays
            flat += self._flat(list(layer.children.values()), others) if is_wrapper else [layer]
        return flat

    def _checked(self, pairs: list[tuple[Layer, Layer]] | None) -> list[tuple[Layer, Layer]] | None:
        for one, other in pairs or ():
            if one.is_named and one.name == other.name:
                continue
            if not self.may_be_same(one, other):
                return None
            one, other = self.unwrapped(one, other)
            if bool(one.variables) != bool(other.variables) or self.aligned(one, other) is None:
                return None
        return pairs


def _by_key(ones: list[Layer], others: list[Layer]) -> list[tuple[Layer, Layer]] | None:
    keyed = {layer.link.key: layer for layer in others}
    if not len(ones) == len(others) == len(keyed) or {one.link.key for one in ones} != set(keyed):
        return None
    return [(one, keyed[one.link.key]) for one in ones]


def _by_class(ones: list[Layer], others: list[Layer]) -> list[tuple[Layer, Layer]] | None:
    named = {layer.name: layer for layer in others}
    pairs = [(one, named[one.name]) for one in ones if one.is_named and one.name in named]
    paired = {layer for pair in pairs for layer in pair}
    classes: dict[str | None, tuple[list[Layer], list[Layer]]] = collections.defaultdict(
        lambda: ([], [])
    )
    for side, layers in enumerate((ones, others)):
        for layer in layers:
            if layer not in paired:
                classes["model" if layer.is_model else layer.kind][side].append(layer)
    for kind, (left, right) in classes.items():
        if kind is None or len(left) != len(right):
            return None
        # Automatic numbers give the order of creation, which files keep when they lose the model's.
        if all(layer.link.name and not layer.is_named for layer in (*left, *right)):
            for layers in (left, right):
                if len({layer.name for layer in layers}) < len(layers):
                    return None
                layers.sort(key=lambda layer: layer_names.split_number(layer.name)[1])
        pairs += zip(left, right, strict=True)
    return pairs
