"""Finds which tensors of two Keras models are the same variable.

Layers match by the names that people gave them. Automatic names match by class and order, and only
where the whole structure around them agrees. Whatever is left open raises.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from distdispatch.text import listing
from distdispatch.weights import layer_names
from distdispatch.weights.matching import hints, tree, variables
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Source
from distdispatch.weights.tensors import Place, Tensor


@dataclasses.dataclass(frozen=True)
class Side:
    """A model's tensors. Only doubt about the `wanted` ones is an error.

    Attributes:
        options: What a suggested rename has to fit in with.
        new_names: Paths that the user chose in a rename.
        entries: The entries of a run that holds several models.
    """

    label: str
    tensors: Sequence[Tensor]
    wanted: Collection[Tensor]
    model_name: str | None = None
    options: Source | None = None
    new_names: Collection[str] = ()
    entries: Sequence[str] = ()

    @classmethod
    def of(cls, source: Selection, tensors: Sequence[Tensor], wanted: Collection[Tensor]) -> "Side":
        name, entries = source.file.model_name, list(dict.fromkeys(source.file.entries))
        several = entries if len(entries) > 1 and not source.source.include else []
        return cls(source.label, tensors, wanted, name, source.source, source.new_names, several)


class Gap(NamedTuple):
    """A layer that source and target both have, with the variables that only one of them has."""

    layer: str
    spare: Sequence[Tensor]  # The source's.
    unfilled: Sequence[Tensor]  # The target's.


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
        their_places = {t: t.place or _guessed_place(t) for t in target.tensors}
        our_places = _places(source, their_places.values())
        ours, theirs = tree.build_both(
            [(our_places, source.model_name), (their_places, target.model_name)]
        )
        self._structures = tree.Structures(ours, theirs, exact_paths)
        self._by_name = collections.defaultdict(list)
        for layer in theirs.descendants():
            self._by_name[layer.name].append(layer)
        self._owners: dict[Layer, Layer] = {}
        self._unclear: dict[Layer, Layer] = {}
        self._waiting: collections.deque[Layer] = collections.deque()
        self._roots = _roots(ours, theirs)
        self._pair(*self._roots, by_structure=False)
        alone = self._search_waiting()
        self._refuse_doubt(alone, theirs)
        self._refuse_unclear()

    def gaps(self) -> Iterator[Gap]:
        """Yields the layers that were matched while some of their variables were not."""
        taken = set(self.pairs.values())
        for theirs, ours in self._owners.items():
            if not _is_wanted(ours, self._source):
                continue
            inside = list(ours.tensors()), list(theirs.tensors())
            is_root = theirs is self._roots[1]
            # A model may well be loaded in part, but not from a match that gave it nothing.
            if is_root or (theirs.is_model and not taken.isdisjoint(inside[1])):
                inside = list(ours.variables), list(theirs.variables)
            spare = [t for t in inside[0] if t in self._source.wanted and t not in self.pairs]
            unfilled = [variable for variable in inside[1] if variable not in taken]
            if (spare and unfilled) or ((spare or unfilled) and not is_root):
                yield Gap(theirs.path or theirs.name, spare, unfilled)

    def _pair(self, ours: Layer, theirs: Layer, by_structure: bool) -> None:
        if (rival := self._owners.setdefault(theirs, ours)) is not ours:
            raise ValueError(
                f"Both {rival.path!r} and {ours.path!r} of {self._source.label} could be "
                f"{theirs.path!r} of {self._target.label}, so the name is ambiguous. Include only "
                "one of them."
            )
        ours, theirs = self._structures.unwrapped(ours, theirs)
        self._pair_variables(ours, theirs, by_structure)
        aligned = self._structures.aligned(ours, theirs)
        for one, other in aligned or ():
            self._pair(one, other, by_structure or not (one.is_named and one.name == other.name))
        if aligned is not None:
            return
        names = {layer.name: layer for layer in theirs.children.values()}
        attributes = {layer.link.key: layer for layer in theirs.children.values()}
        for child in ours.children.values():
            namesake = attributes.get(child.link.key) if child.is_attribute else None
            if child.is_named and child.name in names:
                self._pair(child, names[child.name], by_structure)
            elif namesake is not None and self._structures.may_be_same(child, namesake):
                self._pair(child, namesake, by_structure)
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
                raise self._ambiguous(layer, found)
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
        wanted = self._source.wanted
        outcome = variables.pair(ours.variables, theirs.variables, wanted, theirs.path)
        self.pairs |= outcome.pairs
        self.misfits |= outcome.misfits
        if by_structure:
            self.by_structure.update(outcome.pairs)
        if any(tensor in wanted for tensor in outcome.unclear) and _is_wanted(theirs, self._target):
            self._unclear[ours] = theirs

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
            if found := [other for other in free if self._is_doubtful(layer, other)]:
                other = _likeliest(layer, found)
                free.remove(other)
                renames[layer.path] = other.path
        if renames:
            hint = (
                "Exclude them, give each source a prefix" if self._exact_paths else "Exclude them"
            )
            if entries := self._source.entries:
                hint = f"Take one entry, as in include={entries[0] + '/*'!r}. {hint}"
            raise ValueError(
                f"The layers {listing(renames)} of {self._source.label} cannot be told apart from "
                f"those of {self._target.label}: names are automatic or missing, and the two "
                f"structures differ. {hint}, or say which is which, as in {self._hint(renames)}."
            )

    def _is_doubtful(self, ours: Layer, theirs: Layer) -> bool:
        if None not in (ours.kind, theirs.kind) and ours.kind != theirs.kind:
            return False
        if not self._exact_paths:
            return not ours.is_named
        one, other = self._named_paths(ours, theirs)
        is_nameless = None in (ours.link.name, theirs.link.name)
        return one == other and (is_nameless or not (ours.is_named or theirs.is_named))

    def _ambiguous(self, layer: Layer, found: list[Layer]) -> ValueError:
        return ValueError(
            f"{layer.path!r} of {self._source.label} could be "
            f"{listing(other.path for other in found)} of {self._target.label}, so the name is "
            "ambiguous. Settle it with include, exclude or "
            f"{self._hint({layer.path: found[0].path})}."
        )

    def _refuse_unclear(self) -> None:
        renames = {}
        for ours, theirs in self._unclear.items():
            places = {t: place for t, place in ours.variables.items() if t in self._source.wanted}
            if len({place.parts[-1] for place in places.values()}) < len(places):
                raise ValueError(
                    f"{listing(t.name for t in places)} of {self._source.label} could each belong "
                    f"to {theirs.path!r} of {self._target.label}, so the name is ambiguous. "
                    "Include only one set of them."
                )
            in_order = map(variables.in_keras_order, (ours.variables, theirs.variables))
            for tensor, other in zip(*in_order, strict=False):
                if tensor in places:
                    renames[tensor.name] = "/".join(theirs.variables[other].parts)
        if self._unclear:
            layers = listing(theirs.path for theirs in self._unclear.values())
            raise ValueError(
                f"{self._source.label} and {self._target.label} name the variables of {layers} in "
                "two ways. Load both into the model with load_into, or say which is which, as in "
                f"{self._hint(renames)}."
            )

    def _hint(self, renames: Mapping[str, str]) -> str:
        return hints.rename_option(renames, self._source.options)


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


def _likeliest(layer: Layer, others: Sequence[Layer]) -> Layer:
    """A suggestion must load, so equal shapes count first, and then an equal depth."""
    shapes, depth = layer.shapes(), len(layer.lineage)
    return min(others, key=lambda other: (other.shapes() != shapes, len(other.lineage) != depth))


def _places(side: Side, others: Collection[Place]) -> dict[Tensor, Place]:
    """Where a file has only names, a rename to one of the other model's layers pins that layer."""
    paths = {"/".join(p.parts[:depth]) for p in others for depth in range(1, len(p.parts))}
    pinned = [name.split("/") for name in side.new_names if name in paths]
    places = {}
    for tensor in side.tensors:
        place = tensor.place or _guessed_place(tensor)
        if tensor.place is None and pinned:
            count = max((len(p) for p in pinned if place.parts[: len(p)] == p), default=0)
            chain = [link._replace(pinned=True) for link in place.chain[:count]]
            place = place._replace(chain=(*chain, *place.chain[count:]))
        places[tensor] = place
    return places


def _guessed_place(tensor: Tensor) -> Place:
    owner, marker, position = tensor.name.rpartition("/vars/")
    if marker and position.isdecimal():
        return Place(layer_names.stored_chain(owner, {}), None, int(position))
    return Place.from_name(tensor.name)


def _is_wanted(layer: Layer, side: Side) -> bool:
    return any(tensor in side.wanted for tensor in layer.tensors())
