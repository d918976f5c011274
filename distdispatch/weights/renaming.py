"""Gives a tensor a new name, and a place in a model to go with it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from distdispatch.weights.layer_names import shared_start
from distdispatch.weights.tensors import Link, Place, Tensor, plain_name


class Rule(NamedTuple):
    """The parts of a name that a rename replaced, and what it put there."""

    old: str
    new: str


def renamed(tensor: Tensor, renames: Mapping[str, str]) -> tuple[Rule | None, Tensor]:
    """Returns the rename that applies, the longest one first, and the tensor after it."""
    for old in sorted(renames, key=len, reverse=True):
        new = plain_name(renames[old]).strip("/")
        result = _by_layer(tensor, old, new) or _by_stored_name(tensor, old, new)
        if result is not None:
            if not result.name:
                raise ValueError(f"The rename of {old!r} leaves {tensor.name!r} without a name.")
            return Rule(old, new), result
    return None, tensor


def by_function(tensor: Tensor, rename: Callable[[str], str]) -> tuple[Rule | None, Tensor]:
    """Calls `rename` with each name that the tensor has, until it changes one."""
    names = [tensor.name, tensor.layer_name] if tensor.route else [tensor.layer_name, tensor.name]
    for name in dict.fromkeys(filter(None, names)):
        old, new = name.split("/"), _new_name(rename, name).split("/")
        if old == new:
            continue
        # Parts that stay keep their meaning: an automatic name is not taken for a chosen one.
        tail = shared_start(old[::-1], new[::-1])
        old, new = old[: len(old) - tail], new[: len(new) - tail]
        rule = Rule("/".join(old), "/".join(new))
        if not old:
            return rule, prefixed(tensor, f"{rule.new}/")
        if name != tensor.layer_name:
            return rule, _with_layer_renamed(_by_stored_name(tensor, *rule) or tensor, rename)
        head = shared_start(old[:-1], new[:-1])
        return rule, _in_place(tensor, head, len(old), "/".join(new[head:]), rule)
    return None, tensor


def is_spelled_out(before: Tensor, after: Tensor, rule: Rule) -> bool:
    """Whether a rename gave a whole name, or the whole path of the tensor's own layer."""
    owner = after.name.rpartition("/")[0]
    whole = (after.name, owner, owner.removesuffix("/vars"))
    return after.name != before.name and rule.new in whole


def _new_name(rename: Callable[[str], str], name: str) -> str:
    try:
        new = rename(name)
    except Exception as error:
        error.add_note(f"In the rename of {name!r}.")
        raise
    if not isinstance(new, str) or not new.strip("/"):
        raise TypeError(
            f"The rename of {name!r} returned {new!r}. It must return a name for every name; "
            "leave tensors out with exclude."
        )
    return plain_name(new).strip("/")


def _with_layer_renamed(tensor: Tensor, rename: Callable[[str], str]) -> Tensor:
    """In an object checkpoint, a layer's name is apart from the attribute that holds it."""
    if not (tensor.route and tensor.place and tensor.layer_name):
        return tensor
    _, by_layer = by_function(
        dataclasses.replace(tensor, name=tensor.layer_name, route=None), rename
    )
    return dataclasses.replace(tensor, place=by_layer.place)


def prefixed(tensor: Tensor, prefix: str) -> Tensor:
    # tf.train.Checkpoint looks for its counter at the root.
    if not prefix or tensor.route == "save_counter":
        return tensor
    place = tensor.place
    if place is not None:
        *folders, glued = prefix.split("/")
        if glued:
            place = _replace_parts(place, 0, 1, glued + place.parts[0])
        place = place._replace(chain=(*map(Link.folder, folders), *place.chain))
    route = tensor.route and prefix + tensor.route
    return dataclasses.replace(tensor, name=prefix + tensor.name, place=place, route=route)


def _by_layer(tensor: Tensor, old: str, new: str) -> Tensor | None:
    if tensor.place is None:
        return None
    parts, wanted = tensor.place.parts, old.split("/")
    for start in range(max(1, len(tensor.place.chain))):
        if parts[start : start + len(wanted)] == wanted:
            return _in_place(tensor, start, start + len(wanted), new, Rule(old, new))
    return None


def _in_place(tensor: Tensor, start: int, stop: int, new: str, rule: Rule) -> Tensor:
    assert tensor.place is not None
    place = _replace_parts(tensor.place, start, stop, new)
    if tensor.route is None:
        return dataclasses.replace(tensor, name="/".join(place.parts), place=place)
    # An object checkpoint is restored by its attributes, which keep their names.
    return dataclasses.replace(_by_stored_name(tensor, *rule) or tensor, place=place)


def _by_stored_name(tensor: Tensor, old: str, new: str) -> Tensor | None:
    for name in (tensor.name, tensor.route):
        if name is not None and f"{name}/".startswith(f"{old}/"):
            result = (new + name[len(old) :]).lstrip("/")
            place = tensor.place
            if name == old and place is not None:
                place = Place.from_name(result, pinned=True)
            elif place is not None and tensor.route is None:
                place = _after_stored_rename(place, old, new, result)
            return dataclasses.replace(
                tensor, name=result, place=place, route=tensor.route and result
            )
    return None


def _after_stored_rename(place: Place, old: str, new: str, result: str) -> Place:
    keys = [link.key or "" for link in place.chain]
    for count in range(1, len(keys) + 1):
        if "/".join(keys[:count]) == old.removesuffix("/vars"):
            return _replace_parts(place, 0, count, new.removesuffix("/vars"))
    return place._replace(chain=Place.from_name(result, pinned=True).chain)


def _replace_parts(place: Place, start: int, stop: int, new: str) -> Place:
    if stop > len(place.chain):
        whole = Place.from_name(new, pinned=True)
        return whole._replace(chain=(*place.chain[:start], *whole.chain))
    links = [Link(name, pinned=True) for name in new.split("/") if name]
    if len(links) == stop - start:  # They stay where they were, so the structure still agrees.
        olds = place.chain[start:stop]
        links = [
            was._replace(name=now.name, pinned=True) for was, now in zip(olds, links, strict=True)
        ]
    return place._replace(chain=(*place.chain[:start], *links, *place.chain[stop:]))
