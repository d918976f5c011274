"""The matcher that compares two trees of layers.

Layers match by the names that people gave them. Automatic names match by class and order, and only
where the whole structure around them agrees. Any layer that is left in doubt raises.
"""

import collections
from collections.abc import Collection, Mapping, Sequence

from distdispatch.text import listing
from distdispatch.weights.matching import hints, names, variables
from distdispatch.weights.matching.match import Gap, Match, Pairs
from distdispatch.weights.matching.structure import Structures
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import Tensor


def by_layer(match: Match) -> None:
    """Pairs the variables of layers that have one name, or one place in the same structure."""
    has_layers = match.target.has_layers or match.source.has_layers
    wanted = {t for t in match.source.tensors if t in match.source.wanted} - match.pairs.keys()
    free = set(match.target.wanted) - set(match.pairs.values())
    if not (has_layers and wanted and free) or names.are_object_checkpoints(match):
        return
    search = Search(match, wanted, free)
    # Beside layers that were matched by attribute, class and order say nothing.
    wanted -= search.by_structure if match.is_by_position else set()
    # A merge also names its output after tensors that it does not take.
    found = {t: v for t, v in search.pairs.items() if match.is_merge or (t in wanted and v in free)}
    match.pairs |= found
    match.misfits |= {tensor: why for tensor, why in search.misfits.items() if tensor in found}
    match.by_structure |= search.by_structure & found.keys()
    match.gaps += [] if match.is_by_position else search.gaps()


class Search:
    """Goes down both trees side by side, and then looks for the remaining names at other depths.

    Args:
        match: Gives the trees. In a merge, "teacher/head" and "head" are two layers.
        wanted: The source's tensors for which doubt is an error.
        free: The target's variables for which it is.
    """

    def __init__(self, match: Match, wanted: Collection[Tensor], free: Collection[Tensor]) -> None:
        self.pairs: Pairs = {}
        self.by_structure: set[Tensor] = set()
        self.misfits: dict[Tensor, str] = {}
        self._source, self._target, self._exact_paths = match.source, match.target, match.is_merge
        self._wanted, self._free = wanted, free
        ours, theirs = match.source_tree, match.target_tree
        self._structures = Structures(ours, theirs, self._exact_paths)
        self._by_name = collections.defaultdict(list)
        for layer in theirs.descendants():
            self._by_name[layer.name].append(layer)
        self._owners: dict[Layer, Layer] = {}
        self._unclear: dict[Layer, Layer] = {}
        self._waiting: collections.deque[Layer] = collections.deque()
        self._roots = _roots(ours, theirs)
        self._pair(*self._roots, by_structure=False)
        self._refuse_doubt(self._search_waiting(), theirs)
        self._refuse_unclear()

    def gaps(self) -> list[Gap]:
        """Returns the layers that were matched while none of their variables were."""
        taken = set(self.pairs.values())
        return [
            Gap(theirs.path, spare, list(theirs.tensors()))
            for theirs, ours in self._owners.items()
            if theirs is not self._roots[1] and taken.isdisjoint(theirs.tensors())
            if (spare := [t for t in ours.tensors() if t in self._wanted and t not in self.pairs])
        ]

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
        named = {layer.name: layer for layer in theirs.children}
        attributes = {layer.link.key: layer for layer in theirs.children}
        for child in ours.children:
            # Keras 3 stores a layer under its attribute, unless a list holds it.
            key = child.link.key
            namesake = attributes.get(key) if key and "/" not in key else None
            if child.is_named and child.name in named:
                self._pair(child, named[child.name], by_structure)
            elif namesake is not None and self._structures.may_be_same(child, namesake):
                self._pair(child, namesake, by_structure)
            else:
                self._waiting.append(child)

    def _search_waiting(self) -> list[Layer]:
        """Looks for named layers at other depths, and returns the layers that have no partner."""
        alone = []
        while self._waiting:
            layer = self._waiting.popleft()
            is_wanted = _holds_any(layer, self._wanted)
            found = [
                o
                for o in self._by_name[layer.name]
                if layer.is_named and self._paths_agree(layer, o)
            ]
            if len(found) > 1 and is_wanted:
                raise self._ambiguous(layer, found)
            if len(found) == 1 and (
                is_wanted or (self._exact_paths and found[0] not in self._owners)
            ):
                self._pair(layer, found[0], by_structure=False)
            elif layer.children and (layer.is_named or layer.is_model):
                self._waiting += layer.children
            elif is_wanted:
                alone.append(layer)
        return alone

    def _paths_agree(self, ours: Layer, theirs: Layer) -> bool:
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
        wanted = self._wanted
        outcome = variables.pair(ours.variables, theirs.variables, wanted, theirs.path)
        self.pairs |= outcome.pairs
        self.misfits |= outcome.misfits
        if by_structure:
            self.by_structure.update(outcome.pairs)
        if any(tensor in wanted for tensor in outcome.unclear) and _holds_any(theirs, self._free):
            self._unclear[ours] = theirs

    def _refuse_doubt(self, alone: list[Layer], theirs: Layer) -> None:
        taken = set(self.pairs.values())
        free = [
            layer
            for layer in theirs.descendants()
            if not layer.is_model
            and _holds_any(layer, self._free)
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
            selection = self._source.selection
            entries = selection.file.entries if selection and not selection.source.include else []
            if len(set(entries)) > 1:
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
            places = {t: place for t, place in ours.variables.items() if t in self._wanted}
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
        return hints.rename_option(renames, self._source)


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
        return ours, theirs.children[0]
    return ours, theirs


def _likeliest(layer: Layer, others: Sequence[Layer]) -> Layer:
    """A suggestion must load, so equal shapes count first, and then an equal depth."""
    shapes, depth = _shapes(layer), len(layer.lineage)
    return min(others, key=lambda other: (_shapes(other) != shapes, len(other.lineage) != depth))


def _shapes(layer: Layer) -> list[tuple[int, ...]]:
    return sorted(tensor.shape for tensor in layer.tensors())


def _holds_any(layer: Layer, tensors: Collection[Tensor]) -> bool:
    return any(tensor in tensors for tensor in layer.tensors())
