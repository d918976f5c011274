"""Checks pairs that go by position: a layer with a given name must never fill another."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from distdispatch.weights import layer_names
from distdispatch.weights.matching.match import Pairs
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import Link, Tensor


class GivenNames:
    """The names that people gave to the layers of a target, to check a pairing against."""

    def __init__(self, target: Layer) -> None:
        self._kinds = {layer.kind or "" for layer in target.walk()}
        # Each name, with how many layers lie between it and the variable.
        self._given: dict[Tensor, dict[str, int]] = collections.defaultdict(dict)
        self._known: dict[Tensor, set[str]] = collections.defaultdict(set)
        self._note(target, [target.name])
        self._anywhere = set().union(*self._given.values())

    def conflicts(self, pairs: Pairs) -> dict[str, str | None]:
        """Returns the source's names that forbid `pairs`, each with the name in its place."""
        found: dict[str, str | None] = {}
        for tensor, variable in pairs.items():
            chain = tensor.place.chain if tensor.place else ()
            ours = {
                self._spelled(link, is_scope=bool(tensor.route or i)): link
                for i, link in enumerate(chain)
            }
            nameless = _nameless_at_end(chain)
            theirs = {
                name
                for name, height in self._given[variable].items()
                if height >= nameless and name not in ours
            }
            for name, link in ours.items():
                if name in self._known[variable] or not self._is_given(name, link):
                    continue
                if link.pinned or name in self._anywhere or theirs:
                    found[link.label] = min(theirs) if len(theirs) == 1 else None
        return found

    def suffice(self, tensor: Tensor, variable: Tensor) -> bool:
        """Whether given names alone say that a tensor is that variable."""
        ours = {link.label for link in tensor.place.chain} if tensor.place else set()
        theirs = variable.place.chain if variable.place else ()
        return all(link.label in ours and link.label in self._anywhere for link in theirs)

    def _note(self, layer: Layer, names: Sequence[str]) -> None:
        for variable, height in _heights(layer):
            self._known[variable].update(names)
            if layer.is_named and layer.parent is not None:
                self._given[variable].setdefault(layer.name, height)
        for sublayer in layer.sublayers:
            self._note(sublayer, layer.names_of(sublayer))

    def _spelled(self, link: Link, is_scope: bool) -> str:
        """Keras 3 allows no slash in a name, and TensorFlow numbers a scope that it sees again."""
        name = link.label.replace("/", "_")
        plain = re.sub(r"_\d+$", "", name)
        is_repeat = is_scope and not link.pinned and not link.key and plain in self._anywhere
        return plain if is_repeat and name not in self._anywhere else name

    def _is_given(self, name: str, link: Link) -> bool:
        if link.pinned or name in self._anywhere:
            return True
        kinds = [*self._kinds, link.kind or ""]
        return link.name is not None and not layer_names.looks_automatic(name, kinds)


def _heights(layer: Layer) -> Iterator[tuple[Tensor, int]]:
    yield from ((variable, 0) for variable in layer.variables)
    for child in layer.sublayers:
        yield from ((variable, height + 1) for variable, height in _heights(child))


def _nameless_at_end(chain: Sequence[Link]) -> int:
    """Older `.keras` files record no names inside a layer, so none there can disagree."""
    nameless = itertools.takewhile(lambda link: link.key and not link.name, reversed(chain))
    return len(list(nameless))
