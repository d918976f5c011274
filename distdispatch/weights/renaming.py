"""Gives a tensor a new name, and a place in a model to go with it."""

import dataclasses
from collections.abc import Mapping

from distdispatch.weights.tensors import Link, Place, Tensor, plain_name


def renamed(tensor: Tensor, renames: Mapping[str, str]) -> tuple[str | None, Tensor]:
    """Returns the rename that applies, the longest one first, and the tensor after it."""
    for old in sorted(renames, key=len, reverse=True):
        new = plain_name(renames[old]).strip("/")
        result = _by_layer(tensor, old, new) or _by_stored_name(tensor, old, new)
        if result is not None:
            if not result.name:
                raise ValueError(f"The rename of {old!r} leaves {tensor.name!r} without a name.")
            return old, result
    return None, tensor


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
            place = _replace_parts(tensor.place, start, start + len(wanted), new)
            if tensor.route is None:
                return dataclasses.replace(tensor, name="/".join(place.parts), place=place)
            # An object checkpoint is restored by its attributes, which keep their names.
            return dataclasses.replace(_by_stored_name(tensor, old, new) or tensor, place=place)
    return None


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
