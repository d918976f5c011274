"""Pairs an object checkpoint with a Keras model as TensorFlow does: by attribute and position."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence

from distdispatch.weights.matching.match import Pairs
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import ATTRIBUTES, Tensor

# How Keras 2 and Keras 3 hold the layers of a Functional or Sequential model.
_POSITION = re.compile(
    r"(?:layer_with_weights-|(?:_functional/)?_(?:operations|layers)/)(\d+)/(.*)"
)
_KERAS_2_ATTRIBUTES = {"kernel": "depthwise_kernel"}

# Tensors by their routes from some object on.
Routes = dict[str, Tensor]


@dataclasses.dataclass
class _Walk:
    """Goes through the checkpoint's objects and the model's layers side by side."""

    pairs: Pairs = dataclasses.field(default_factory=dict)
    agrees: bool = True  # Positions mean nothing between models with other numbers of layers.

    def visit(self, routes: Routes, layer: Layer) -> None:
        if not routes:
            return
        for variable in layer.variables:
            names = layer.names_of(variable)
            spellings = (*names, _KERAS_2_ATTRIBUTES.get(names[0], ""))
            if tensor := next((routes[name] for name in spellings if name in routes), None):
                self.pairs.setdefault(tensor, variable)
        for child in layer.sublayers:
            for attribute in layer.attributes.get(child, ()):
                self.visit(_below(routes, attribute), child)
        positions: dict[int, Routes] = {}
        for route, tensor in routes.items():
            if found := _POSITION.fullmatch(route):
                positions.setdefault(int(found[1]), {})[found[2]] = tensor
        if positions and len(positions) != len(layer.sublayers):
            self.agrees = False
        elif positions:
            for position, child in zip(sorted(positions), layer.sublayers, strict=True):
                self.visit(positions[position], child)


def pairs(routes: Routes, chosen: Collection[Tensor], root: Layer) -> Pairs:
    """Returns TensorFlow's pairs for the first object in the checkpoint that fits the model."""
    routes = {route: tensor for route, tensor in routes.items() if ATTRIBUTES not in route}
    for start in _starts([route for route, t in routes.items() if t in chosen and t.shape]):
        walk = _Walk()
        walk.visit(_below(routes, start) if start else routes, root)
        if not walk.agrees:
            break
        if any(tensor.shape for tensor in walk.pairs):
            return walk.pairs
    return {}


def _starts(routes: Sequence[str]) -> Iterator[str]:
    """Yields the objects that hold all of the weights. The model is one of them."""
    yield ""
    parts = routes[0].split("/") if routes else []
    for depth in range(1, len(parts)):
        start = "/".join(parts[:depth])
        if all(route.startswith(f"{start}/") for route in routes):
            yield start


def _below(routes: Routes, start: str) -> Routes:
    start += "/"
    return {route[len(start) :]: t for route, t in routes.items() if route.startswith(start)}
