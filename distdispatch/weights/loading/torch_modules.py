"""Finds the target's layer for each module of a PyTorch file."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from distdispatch.text import listing
from distdispatch.weights.loading.outline import Part
from distdispatch.weights.tensors import Tensor

# What PyTorch's libraries call the projections of Keras's attention layers.
PROJECTIONS = {
    "query": ("q_proj", "q_lin", "q"),
    "key": ("k_proj", "k_lin", "k"),
    "value": ("v_proj", "v_lin", "v"),
    "attention_output": ("out_proj", "o_proj", "out_lin", "proj", "o"),
}


class Home(NamedTuple):
    """A layer of the target, and its path by layer names."""

    path: str
    part: Part


class _Spelling(NamedTuple):
    home: Home
    is_whole: bool  # The spelling starts at the model, and not further in.
    is_chosen: bool  # Its first name is not an automatic one.


def homes(modules: Iterable[str], root: Part, label: str) -> dict[str, Home]:
    """Returns the layer for each module that has one.

    A whole path counts first, then the end of a layer's path, and then the end of the module's.
    """
    spellings = collections.defaultdict(list)
    for key, spelling in _spellings(Home("", root), {"": (True, True)}):
        spellings[key].append(spelling)
    claims: dict[frozenset[Tensor], list[tuple[int, str, Home]]] = collections.defaultdict(list)
    for module in modules:
        rank, found = _best(module, spellings)
        if len(found) > 1:
            paths = [home.path for home in found]
            raise ValueError(
                f"{module!r} of {label} could be {listing(paths)} of the target, so the name is "
                f"ambiguous. Exclude it, or rename it to one of them."
            )
        for home in found:
            claims[_contents(home)].append((rank, module, home))
    return dict(_winners(claims.values(), label))


def _contents(home: Home) -> frozenset[Tensor]:
    """Identifies a layer, also where two paths lead to it or a shell is around it."""
    return frozenset(home.part.tensors())


def _key(path: str) -> str:
    """A Keras name cannot have slashes, so dots and underscores stand for them."""
    return re.sub(r"[./_]+", "_", path).strip("_")


def _spellings(
    home: Home, outer: Mapping[str, tuple[bool, bool]]
) -> Iterator[tuple[str, _Spelling]]:
    """`outer` has the spellings of the parent's path, each with `is_whole` and `is_chosen`."""
    part, is_root = home.part, not home.path
    names = {part.name: part.is_named} | dict.fromkeys(part.attributes, True)
    names |= dict.fromkeys(PROJECTIONS.get(part.name, ()), False)
    own: dict[str, tuple[bool, bool]] = {}
    for name, is_chosen in names.items():
        if not is_root and (is_chosen or name == part.name):
            own[_key(name)] = (False, is_chosen)
    for start, (is_whole, starts_chosen) in outer.items():
        for name, is_chosen in names.items():
            own[_key(f"{start}/{name}")] = (is_whole, starts_chosen if start else is_chosen)
    if is_root or part.is_wrapper:
        own |= outer
    yield from ((key, _Spelling(home, *flags)) for key, flags in own.items())
    for child in part.children:
        yield from _spellings(Home(f"{home.path}/{child.name}".lstrip("/"), child), own)


def _best(module: str, spellings: Mapping[str, list[_Spelling]]) -> tuple[int, list[Home]]:
    """Returns how far the best fit is from a whole path, and the layers that fit so."""
    exact = spellings.get(_key(module), [])
    tries = [[spelling for spelling in exact if spelling.is_whole], exact]
    parts = module.split("/")
    for start in range(1, len(parts)):
        ending = spellings.get(_key("/".join(parts[start:])), [])
        tries.append([s for s in ending if s.is_whole and s.is_chosen])
    for rank, found in enumerate(tries):
        if found:
            return rank, _outermost([spelling.home for spelling in found])
    return len(tries), []


def _outermost(found: list[Home]) -> list[Home]:
    """An unnamed model has the spellings of its parent, which is the one that they mean."""
    distinct = {_contents(home): home for home in reversed(found)}
    return [home for own, home in distinct.items() if not any(own < other for other in distinct)]


def _winners(
    claims: Iterable[list[tuple[int, str, Home]]], label: str
) -> Iterator[tuple[str, Home]]:
    for rivals in claims:
        # A module named in full is never left out, and one that only ends alike yields to it.
        named = [(module, home) for rank, module, home in rivals if rank < 2]
        if not named and len(rivals) > 1:
            modules = [module for _, module, _ in rivals]
            raise ValueError(
                f"{listing(modules)} of {label} could each be {rivals[0][2].path!r} of the target, "
                f"so the name is ambiguous. Choose one, as in include={modules[0] + '/*'!r}."
            )
        yield from named or [rivals[0][1:]]
