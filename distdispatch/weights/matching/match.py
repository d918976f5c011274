"""The two models of a match, and what the matchers have found out about them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from distdispatch.weights import layer_names
from distdispatch.weights.matching import tree
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Link, Place, Tensor

Pairs: TypeAlias = dict[Tensor, Tensor]  # The target's variable for each tensor of a source.


class NothingMatchesError(ValueError):
    """No tensor of a source belongs to any variable of the target."""


class Conversion(NamedTuple):
    """A variable, and the function that makes its value from the arrays of `inputs`.

    For arrays that cannot fit, the function returns a shape that does not fit either.
    """

    variable: Tensor
    inputs: tuple[Tensor, ...]
    convert: Callable[..., np.ndarray]


class Gap(NamedTuple):
    """A layer that source and target both have, with the variables that only one of them has."""

    layer: str
    spare: Sequence[Tensor]  # The source's.
    unfilled: Sequence[Tensor]  # The target's.


class Model:
    """One side of a match: a source's weights, or a target's variables.

    Attributes:
        wanted: The tensors to take or to fill. The others only show the model's structure.
        selection: The open source, if this is one.
        keras_model: The Keras model or layer, if this is one.
        by_id: Its tensors, by the id of their variables.
        optimizer_state: Its optimizer's variables, by Keras's keys.
    """

    def __init__(
        self, label: str, tensors: Sequence[Tensor], wanted: Collection[Tensor], name: str | None
    ) -> None:
        self.label, self.tensors, self.wanted, self.name = label, tensors, wanted, name
        self.selection: Selection | None = None
        self.keras_model: Any = None
        self.by_id: dict[int, Tensor] = {}
        self.optimizer_state: dict[str, Tensor] = {}

    @staticmethod
    def of(selection: Selection, weights: Sequence[Tensor]) -> "Model":
        model = Model(selection.label, weights, selection.chosen, selection.file.model_name)
        model.selection = selection
        return model

    @functools.cached_property
    def places(self) -> dict[Tensor, Place]:
        return {tensor: tensor.place or _guessed_place(tensor) for tensor in self.tensors}

    @property
    def has_layers(self) -> bool:
        return any(tensor.place for tensor in self.tensors)

    def tree(self, links: Collection[Link]) -> Layer:
        return tree.build(self.places, self.name, links)


class Match:
    """Which of a source's tensors is which of a target's variables. Each matcher adds to it.

    Attributes:
        pairs: The variable for each tensor that has one, also for tensors that are not wanted.
        conversions: For a PyTorch source, how each variable's value is made.
        by_structure: The tensors that were not matched by name alone.
        misfits: Why a tensor does not fit its variable, where its shape does not show it.
        gaps: Layers that were matched while none of their variables were.
        is_by_position: Whether the pairs of Keras's own loader were taken.
        other_names: The renames under which they would have been, if that is all they lack.
    """

    def __init__(self, source: Model, target: Model) -> None:
        self.source, self.target = source, target
        self.pairs: Pairs = {}
        self.conversions: dict[Tensor, Conversion] = {}
        self.by_structure: set[Tensor] = set()
        self.misfits: dict[Tensor, str] = {}
        self.gaps: list[Gap] = []
        self.is_by_position = False
        self.other_names: dict[str, str] = {}

    @property
    def selection(self) -> Selection:
        assert self.source.selection is not None
        return self.source.selection

    @property
    def is_merge(self) -> bool:
        return self.target.selection is not None

    @functools.cached_property
    def source_tree(self) -> Layer:
        return tree.build(self._source_places, self.source.name, self._links)

    @functools.cached_property
    def target_tree(self) -> Layer:
        return self.target.tree(self._links)

    @property
    def target_layer(self) -> Layer:
        """The target's root, or the one layer below it where the target is a layer."""
        root = self.target_tree
        is_layer = self.target.keras_model is not None and root.keras_layer is None
        return root.sublayers[0] if is_layer else root

    @functools.cached_property
    def _links(self) -> set[Link]:
        places = [*self._source_places.values(), *self.target.places.values()]
        return {link for place in places for link in place.chain}

    @functools.cached_property
    def _source_places(self) -> Mapping[Tensor, Place]:
        """Where a file has only names, a rename to one of the target's layers pins that layer."""
        parts = [place.parts for place in self.target.places.values()]
        paths = {"/".join(some[:depth]) for some in parts for depth in range(1, len(some))}
        new_names = self.source.selection.new_names if self.source.selection else ()
        pinned = [name.split("/") for name in new_names if name in paths]
        return {
            tensor: place if tensor.place else _pinned(place, pinned)
            for tensor, place in self.source.places.items()
        }


def _pinned(place: Place, paths: Sequence[list[str]]) -> Place:
    parts = place.parts
    count = max((len(path) for path in paths if parts[: len(path)] == path), default=0)
    chain = [link._replace(pinned=True) for link in place.chain[:count]]
    return place._replace(chain=(*chain, *place.chain[count:]))


def _guessed_place(tensor: Tensor) -> Place:
    owner, marker, position = tensor.name.rpartition("/vars/")
    if marker and position.isdecimal():
        return Place(layer_names.stored_chain(owner, {}), None, int(position))
    return Place.from_name(tensor.name)
