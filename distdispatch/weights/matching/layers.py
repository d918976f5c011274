"""Finds which tensors of two Keras models are the same variable.

Layers match by the names that people gave them. Automatic names match by class and order, and only
where the whole structure around them agrees. Whatever is left open raises.
"""

import collections
import dataclasses
import re
from collections.abc import Collection, Sequence

from distdispatch.text import listing
from distdispatch.weights import layer_names
from distdispatch.weights.matching import tree
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import Place, Tensor

_AUTOMATIC_VARIABLE = re.compile(r"variable(_\d+)?", re.IGNORECASE)
_KERAS_2_VARIABLES = {"depthwise_kernel": "kernel"}


@dataclasses.dataclass(frozen=True)
class Side:
    """A model's tensors. Only doubt about the `wanted` ones is an error."""

    label: str
    tensors: Sequence[Tensor]
    wanted: Collection[Tensor]
    model_name: str | None = None


class Matching:
    """Matches a source with a target.

    With `exact_paths`, "teacher/head" and "head" are two layers, as they must be in a merge.

    Attributes:
        pairs: The target's tensor for each of the source's that has one.
        by_structure: The source's tensors that were not matched by name alone.
        misfits: Why a tensor does not fit its partner, where the layers differ.
    """

    def __init__(self, source: Side, target: Side, *, exact_paths: bool = False) -> None:
        self.pairs: dict[Tensor, Tensor] = {}
        self.by_structure: set[Tensor] = set()
        self.misfits: dict[Tensor, str] = {}
        self._source, self._target, self._exact_paths = source, target, exact_paths
        places = [
            {t: t.place or _guessed_place(t) for t in side.tensors} for side in (source, target)
        ]
        kinds = {
            link.kind for side in places for p in side.values() for link in p.chain if link.kind
        }
        ours = tree.build(places[0], source.model_name, kinds)
        theirs = tree.build(places[1], target.model_name, kinds)
        self._structures = tree.Structures(ours, theirs, exact_paths)
        self._by_name = collections.defaultdict(list)
        for layer in theirs.descendants():
            self._by_name[layer.name].append(layer)
        self._owners: dict[Layer, Layer] = {}
        self._waiting: collections.deque[Layer] = collections.deque()
        self._roots = _roots(ours, theirs)
        self._pair(*self._roots, by_structure=False)
        self._refuse_doubt(self._search_waiting(), theirs)

    def _pair(self, ours: Layer, theirs: Layer, by_structure: bool) -> None:
        if (rival := self._owners.setdefault(theirs, ours)) is not ours:
            raise self._ambiguous(f"Both {rival.path!r} and {ours.path!r}", [theirs], ours)
        self._pair_variables(ours, theirs, by_structure)
        aligned = self._structures.aligned(ours, theirs)
        for one, other in aligned or ():
            self._pair(one, other, by_structure or not (one.is_named and one.name == other.name))
        if aligned is not None:
            return
        names = {layer.name: layer for layer in theirs.children.values()}
        attributes = {layer.link.key: layer for layer in theirs.children.values()}
        for child in ours.children.values():
            other_ = attributes.get(child.link.key) if "/" not in (child.link.key or "/") else None
            if child.is_named and child.name in names:
                self._pair(child, names[child.name], by_structure)
            elif other_ is not None and self._structures.may_be_same(child, other_):
                self._pair(child, other_, by_structure)
            else:
                self._waiting.append(child)

    def _search_waiting(self) -> list[Layer]:
        """Looks for named layers at other depths, and returns the layers that have no partner."""
        alone = []
        while self._waiting:
            layer = self._waiting.popleft()
            is_wanted = _is_wanted(layer, self._source)
            found = [
                o for o in self._by_name[layer.name] if layer.is_named and self._is_along(layer, o)
            ]
            if len(found) > 1 and is_wanted:
                raise self._ambiguous(repr(layer.path), found, layer)
            if len(found) == 1 and (
                is_wanted or (self._exact_paths and found[0] not in self._owners)
            ):
                self._pair(layer, found[0], by_structure=False)
            elif layer.children and (layer.is_named or layer.is_model):
                self._waiting += layer.children.values()
            elif is_wanted:
                alone.append(layer)
        return alone

    def _is_along(self, ours: Layer, theirs: Layer) -> bool:
        """Whether two layers of one name sit in models that allow them to be the same."""
        if any(not (layer.is_named or layer.is_model) for layer in theirs.lineage[:-1]):
            return False
        short, long = sorted(self._named_paths(ours, theirs), key=len)
        return short == (long if self._exact_paths else long[len(long) - len(short) :])

    def _named_paths(self, ours: Layer, theirs: Layer) -> list[list[str]]:
        return [
            [
                layer.name
                for layer in last.lineage[:-1]
                if layer.is_named and layer not in root.lineage
            ]
            for last, root in zip((ours, theirs), self._roots, strict=True)
        ]

    def _pair_variables(self, ours: Layer, theirs: Layer, by_structure: bool) -> None:
        names, their_names = _variable_names(ours), _variable_names(theirs)
        positions = {place.position: tensor for tensor, place in theirs.variables.items()}
        for tensor, place in ours.variables.items() if theirs.variables else ():
            name, among = names[tensor], next(iter(theirs.variables.values())).among
            if name not in their_names.values():
                name = _KERAS_2_VARIABLES.get(name or "", name)
            found = [other for other, known in their_names.items() if name and known == name]
            rivals = [t for t in names if name and names[t] == name and t in self._source.wanted]
            if name and all(their_names.values()) and len(found) <= 1 and len(rivals) <= 1:
                if found:
                    self.pairs[tensor] = found[0]
            elif place.position is not None and None not in positions:
                if None not in (place.among, among) and place.among != among:
                    self.misfits[tensor] = (
                        f"its layer has {place.among} variable(s), and {theirs.path!r} has {among}"
                    )
                    self.pairs[tensor] = positions.get(place.position, [*positions.values()][-1])
                elif place.position in positions:
                    self.pairs[tensor] = positions[place.position]
            elif tensor in self._source.wanted and _is_wanted(theirs, self._target):
                raise self._unclear_variable(tensor, rivals, theirs)
            if by_structure:
                self.by_structure.add(tensor)

    def _refuse_doubt(self, alone: list[Layer], theirs: Layer) -> None:
        taken = set(self.pairs.values())
        free = [
            layer
            for layer in theirs.descendants()
            if not layer.is_model
            and _is_wanted(layer, self._target)
            and taken.isdisjoint(layer.tensors())
        ]
        renames = {}
        for layer in alone:
            if other := next((other for other in free if self._is_doubtful(layer, other)), None):
                free.remove(other)
                renames[layer.path] = other.path
        if renames:
            hint = (
                "Exclude them, give each source a prefix" if self._exact_paths else "Exclude them"
            )
            raise ValueError(
                f"The layers {listing(renames)} of {self._source.label} cannot be told apart from "
                f"those of {self._target.label}: names are automatic or missing, and the two "
                f"structures differ. {hint}, or say which is which, as in rename={renames}."
            )

    def _is_doubtful(self, ours: Layer, theirs: Layer) -> bool:
        if None not in (ours.kind, theirs.kind) and ours.kind != theirs.kind:
            return False
        if not self._exact_paths:
            return not ours.is_named
        one, other = self._named_paths(ours, theirs)
        is_nameless = None in (ours.link.name, theirs.link.name)
        return one == other and (is_nameless or not (ours.is_named or theirs.is_named))

    def _ambiguous(self, what: str, found: list[Layer], layer: Layer) -> ValueError:
        return ValueError(
            f"{what} of {self._source.label} could be {listing(other.path for other in found)} of "
            f"{self._target.label}, so the name is ambiguous. Settle it with include, exclude or "
            f"rename={ {layer.path: found[0].path} }."
        )

    def _unclear_variable(self, tensor: Tensor, rivals: list[Tensor], theirs: Layer) -> ValueError:
        other = "/".join(next(iter(theirs.variables.values())).parts)
        if len(rivals) > 1:
            return ValueError(
                f"{listing(t.name for t in rivals)} of {self._source.label} could each be "
                f"{other!r} of {self._target.label}, so the name is ambiguous. Include only one "
                "of them."
            )
        return ValueError(
            f"{self._source.label} and {self._target.label} name the variables of {theirs.path!r} "
            f"in two ways. Say which is which, as in rename={ {tensor.name: other} }, or load both "
            "into the model with load_into."
        )


def _roots(ours: Layer, theirs: Layer) -> tuple[Layer, Layer]:
    """One of the two models may be a named part of the other."""
    if ours.name != theirs.name:
        for part, whole in ((ours, theirs), (theirs, ours)):
            inner = [
                o for o in whole.descendants() if o.is_named and o.children and o.name == part.name
            ]
            if len(inner) == 1 and all(layer.name != part.name for layer in part.descendants()):
                return (ours, inner[0]) if part is ours else (inner[0], theirs)
    if not ours.children and not theirs.variables and len(theirs.children) == 1:
        return ours, next(iter(theirs.children.values()))
    return ours, theirs


def _guessed_place(tensor: Tensor) -> Place:
    owner, marker, position = tensor.name.rpartition("/vars/")
    if marker and position.isdecimal():
        return Place(layer_names.stored_chain(owner, {}), None, int(position))
    return Place.from_name(tensor.name)


def _variable_names(layer: Layer) -> dict[Tensor, str | None]:
    """Automatic names are numbered anew from 0, as their numbers differ between builds."""
    names = {tensor: place.variable for tensor, place in layer.variables.items()}
    automatic = {name for name in names.values() if name and _AUTOMATIC_VARIABLE.fullmatch(name)}
    order = sorted(automatic, key=layer_names.split_number)
    return {t: f"variable {order.index(n)}" if n in order else n for t, n in names.items()}


def _is_wanted(layer: Layer, side: Side) -> bool:
    return any(tensor in side.wanted for tensor in layer.tensors())
