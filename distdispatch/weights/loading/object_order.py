"""Pairs an object checkpoint with a Keras model as TensorFlow does: by attribute and position."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence

from distdispatch.weights.formats.object_graph import ATTRIBUTES
from distdispatch.weights.loading.outline import Part
from distdispatch.weights.loading.pairs import Pairs, Proposal
from distdispatch.weights.matching.layers import Gap
from distdispatch.weights.tensors import Tensor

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
    met: list[tuple[Routes, Part]] = dataclasses.field(default_factory=list)
    agrees: bool = True  # Positions mean nothing between models with other numbers of layers.

    def visit(self, routes: Routes, part: Part) -> None:
        if not routes:
            return
        self.met.append((routes, part))
        for variable, names in part.variables.items():
            spellings = (*names, _KERAS_2_ATTRIBUTES.get(names[0], ""))
            if tensor := next((routes[name] for name in spellings if name in routes), None):
                self.pairs.setdefault(tensor, variable)
        for child in part.children:
            for attribute in child.attributes:
                self.visit(_below(routes, attribute), child)
        positions: dict[int, Routes] = {}
        for route, tensor in routes.items():
            if found := _POSITION.fullmatch(route):
                positions.setdefault(int(found[1]), {})[found[2]] = tensor
        if positions and len(positions) != len(part.children):
            self.agrees = False
        elif positions:
            for position, child in zip(sorted(positions), part.children, strict=True):
                self.visit(positions[position], child)

    def gaps(self, chosen: Collection[Tensor]) -> Iterator[Gap]:
        filled = set(self.pairs.values())
        for routes, part in self.met[1:]:
            if any(tensor in chosen for tensor in routes.values()):
                # A model may be loaded in part, and a layer not.
                own = [t for route, t in routes.items() if not (part.children and "/" in route)]
                spare = [t for t in own if t in chosen and t not in self.pairs]
                yield Gap(part.name, spare, [v for v in part.variables if v not in filled])


def of_checkpoint(tensors: Sequence[Tensor], chosen: Collection[Tensor], root: Part) -> Proposal:
    routes = {t.route: t for t in tensors if t.route and ATTRIBUTES not in t.route}
    for start in _starts([route for route, t in routes.items() if t in chosen and t.shape]):
        walk = _Walk()
        walk.visit(_below(routes, start) if start else routes, root)
        if not walk.agrees:
            break
        if any(tensor.shape for tensor in walk.pairs):
            return Proposal(walk.pairs, list(walk.gaps(chosen)))
    return Proposal({})


def _starts(routes: Sequence[str]) -> Iterator[str]:
    """Where the model may be: only objects that hold all the weights, so never a mere part."""
    yield ""
    parts = routes[0].split("/") if routes else []
    for depth in range(1, len(parts)):
        start = "/".join(parts[:depth])
        if all(route.startswith(f"{start}/") for route in routes):
            yield start


def _below(routes: Routes, start: str) -> Routes:
    start += "/"
    return {route[len(start) :]: t for route, t in routes.items() if route.startswith(start)}
