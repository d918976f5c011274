"""The matchers that compare whole names, and know nothing of layers."""

import collections
from collections.abc import Iterator, Sequence

from distdispatch.text import listing
from distdispatch.weights.matching.match import Match, Pairs
from distdispatch.weights.tensors import Tensor


def by_rename(match: Match) -> None:
    """A name that a rename spells out is trusted, even if it looks automatic."""
    spelled_out = match.selection.spelled_out
    _pair_namesakes(match, {t: t.name for t in match.selection.chosen if t in spelled_out})


def by_name(match: Match) -> None:
    """Tries stored names first, so that a layer name never takes a variable from them."""
    if not match.pairs:
        _pair_namesakes(match, {t: t.name for t in match.selection.chosen})
        _pair_namesakes(match, {t: t.layer_name or "" for t in match.selection.chosen})


def by_route(match: Match) -> None:
    """Matches attributes, below the name that the module was given in `tf.train.Checkpoint`."""
    routes = {variable.route: variable for variable in match.target.tensors if variable.route}
    under: dict[str, Pairs] = collections.defaultdict(dict)
    for tensor in match.selection.chosen:
        for start, rest in _splits([tensor.route, tensor.name] if tensor.route else []):
            if rest in routes:
                under[start][tensor] = routes[rest]
                break
    if len(under) > 1 and "" not in under:
        raise ValueError(
            f"The target could be any of {listing(under)} in {match.source.label}, so the names "
            f"are ambiguous. Choose one, as in include={next(iter(under)) + '/*'!r}."
        )
    match.pairs |= under.get("") or next(iter(under.values()), {})


def by_stored_name(match: Match) -> None:
    """In a merge, tensors of one name are one variable, unless layers have said otherwise."""
    earlier = match.target.selection
    assert earlier is not None
    named = {tensor.route or tensor.name: tensor for tensor in (*earlier.tensors, *earlier.chosen)}
    is_by_route = are_object_checkpoints(match)
    for tensor in match.selection.tensors:
        other = named.get(tensor.route or tensor.name)
        # Between two Keras models, a stored name is only a position.
        if other and (is_by_route or not (tensor.place and other.place)):
            match.pairs.setdefault(tensor, other)


def are_object_checkpoints(match: Match) -> bool:
    """Whether both sides of a merge are, so that its output is restored by attribute."""
    sides = match.source, match.target
    return match.is_merge and all(any(t.route for t in side.tensors) for side in sides)


def _pair_namesakes(match: Match, names: dict[Tensor, str]) -> None:
    taken, label = set(match.pairs.values()), match.source.label
    free = collections.defaultdict(list)
    for variable in match.target.tensors:
        for name in {variable.name, *variable.aliases} if variable not in taken else ():
            free[name].append(variable)
    owners: Pairs = {}
    for tensor, name in names.items():
        if tensor in match.pairs or name not in free:
            continue
        variable, *others = free[name]
        if others:
            raise ValueError(
                f"The name {name!r} in {label} is ambiguous: the target has {len(free[name])} "
                "such variables. Give the target as a dict of distinct names."
            )
        if owners.setdefault(variable, tensor) is not tensor:
            raise ValueError(
                f"The name {name!r} is ambiguous: {label} holds it as {owners[variable].name!r} "
                f"and as {tensor.name!r}. Include only one of them."
            )
        match.pairs[tensor] = variable


def _splits(paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    for parts in (path.split("/") for path in paths):
        for depth in range(len(parts)):
            yield "/".join(parts[:depth]), "/".join(parts[depth:])
