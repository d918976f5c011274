"""Lines up the layers of two trees by class and order, where their whole structure agrees."""

import collections

from distdispatch.weights import layer_names
from distdispatch.weights.matching.tree import Layer


class Structures:
    """With `exact_paths`, as in a merge, a named model is never looked through."""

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
        [inner] = layer.children
        is_cell = inner.link.key == "cell" or (inner.kind or "").endswith("_cell")
        is_unnamed = layer.parent is not None and not (inner.is_named or self._exact_paths)
        return inner if is_cell or is_unnamed or layer.kind == "time_distributed" else None

    def aligned(self, one: Layer, other: Layer) -> list[tuple[Layer, Layer]] | None:
        """Pairs the layers inside two layers, or returns None unless the whole structure agrees."""
        ones, others = one.children, other.children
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
            flat += self._flat(layer.children, others) if is_wrapper else [layer]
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
        both = (*left, *right)
        if all(layer.order is not None for layer in both):
            for layers in (left, right):
                layers.sort(key=lambda layer: layer.order or 0)
        # Where a file has lost the model's order, automatic numbers give that of creation.
        elif all(layer.link.name and not layer.is_named for layer in both):
            for layers in (left, right):
                if len({layer.name for layer in layers}) < len(layers):
                    return None
                layers.sort(key=lambda layer: layer_names.split_number(layer.name)[1])
        pairs += zip(left, right, strict=True)
    return pairs
