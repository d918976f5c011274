"""A model's layers as a tree. Files and targets are both described by it."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from distdispatch.weights import layer_names
from distdispatch.weights.tensors import Link, Place, Tensor


@dataclasses.dataclass(eq=False)
class Layer:
    """A layer that holds weights, itself or further down.

    Attributes:
        kind: Its class in snake case, where that is known.
        is_named: Whether someone chose its name.
        order: Its rank in the model, where the file records that.
        is_shared: Whether Keras stores it under another parent.
        keras_layer: The layer itself, in a target that is a Keras model.
        attributes: The Python attributes that hold each sublayer and variable, as "blocks/0".
    """

    link: Link
    parent: "Layer | None" = None
    kind: str | None = None
    is_named: bool = False
    order: int | None = None
    is_shared: bool = False
    sublayers: list["Layer"] = dataclasses.field(default_factory=list)
    variables: dict[Tensor, Place] = dataclasses.field(default_factory=dict)
    keras_layer: Any = None
    attributes: dict["Layer | Tensor", list[str]] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.link.label

    @property
    def is_model(self) -> bool:
        return self.kind in layer_names.MODEL_KINDS

    @property
    def children(self) -> list["Layer"]:
        """The sublayers that are stored here, so that a search meets a shared layer once."""
        return [layer for layer in self.sublayers if not layer.is_shared]

    @property
    def lineage(self) -> list["Layer"]:
        """The layers from below the root down to this one."""
        return [*self.parent.lineage, self] if self.parent else []

    @property
    def path(self) -> str:
        return "/".join(layer.name for layer in self.lineage)

    def descendants(self) -> Iterator["Layer"]:
        for child in self.children:
            yield child
            yield from child.descendants()

    def walk(self) -> Iterator["Layer"]:
        """Yields this layer and each one inside it, shared ones too."""
        yield self
        for sublayer in self.sublayers:
            yield from sublayer.walk()

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for layer in self.walk() for tensor in layer.variables)

    def sublayer(self, name: str) -> "Layer | None":
        return next((layer for layer in self.sublayers if layer.name == name), None)

    def names_of(self, part: "Layer | Tensor") -> list[str]:
        """Returns the name of a sublayer or variable, and then the attributes that hold it."""
        name = part.name if isinstance(part, Layer) else self.variables[part].parts[-1]
        return [name, *self.attributes.get(part, ())]

    def variable(self, *names: str) -> Tensor | None:
        """Returns the variable that has the first of `names` to be found."""
        return next((v for name in names for v in self.variables if name in self.names_of(v)), None)

    def unwrapped(self) -> "Layer":
        """Returns the cell of an RNN, the layer of a TimeDistributed, or else this layer."""
        is_wrapper = len(self.sublayers) == 1 and not self.variables
        return self.sublayers[0].unwrapped() if is_wrapper else self


def build(places: Mapping[Tensor, Place], name: str | None, links: Collection[Link]) -> Layer:
    """Returns the root of a model's tree.

    Args:
        places: Where each tensor sits.
        name: The model's name.
        links: Those of both models of a match, since one may record classes that the other lacks.
    """
    kinds = {link.kind for link in links if link.kind}
    # "rnn_1" looks automatic, until a side that records classes shows it to be an LSTM's name.
    chosen = {link.label for link in links if link.kind and layer_names.is_chosen(link, kinds)}
    root, renamed = Layer(Link(name)), _renamed_into(places.values())
    layers: dict[tuple[Layer, Link], Layer] = {}
    for tensor, place in places.items():
        layer, parts = root, place.parts
        for depth, link in enumerate(place.chain, 1):
            link = renamed.get(tuple(parts[:depth]), link)
            if (layer, link) not in layers:
                layers[layer, link] = _new_layer(link, layer, kinds, chosen)
                # Keras 2, which records no classes, reorders nested layers when some are frozen.
                if link.kind or layer is root or layer.link.is_folder:
                    layers[layer, link].order = place.order
                layer.sublayers.append(layers[layer, link])
            layer = layers[layer, link]
        layer.variables[tensor] = place
    return root


def _renamed_into(places: Iterable[Place]) -> dict[tuple[str, ...], Link]:
    """One link for each model that a rename puts layers into, wherever they came from."""
    return {
        tuple(place.parts[:depth]): link
        for place in places
        for depth, link in enumerate(place.chain[:-1], 1)
        if link.pinned
    }


def _new_layer(link: Link, parent: Layer, kinds: set[str], chosen: set[str]) -> Layer:
    is_named = layer_names.is_chosen(link, kinds)
    if link.kind is None and link.name in chosen and not is_named:
        return Layer(link, parent, kind=None, is_named=True)
    return Layer(link, parent, layer_names.kind_of(link, kinds), is_named)
