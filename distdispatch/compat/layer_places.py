"""Where each weight sits among the layers of a Keras model."""

from collections.abc import Iterable, Iterator

import keras

from distdispatch.compat import layers as layers_compat

Chain = tuple[tuple[str, str], ...]


def walk(layer: keras.Layer, chain: Chain = ()) -> Iterator[tuple[Chain, keras.Layer]]:
    """Yields `layer` and each layer inside it, with the (name, class) of those that lead there."""
    yield chain, layer
    for inner in layers_compat.sublayers(layer):
        yield from walk(inner, (*chain, (inner.name, type(inner).__name__)))


def places(model: keras.Layer) -> Iterator[tuple[keras.Variable, Chain, int]]:
    """Yields each weight once, with its layer's chain and its position in that layer."""
    seen = set()
    for chain, layer in walk(model):
        for position, variable in enumerate(layers_compat.own_weights(layer)):
            if id(variable) not in seen:
                seen.add(id(variable))
                yield variable, chain, position


def lora_scales(model: keras.Layer) -> dict[int, float]:
    """Returns alpha over rank, by variable id, for the weights of each layer that has LoRA."""
    return {
        id(variable): layer.lora_alpha / layer.lora_rank
        for _, layer in walk(model)
        if getattr(layer, "lora_enabled", False)
        for variable in layers_compat.own_weights(layer)
    }


def attribute_paths(layer: keras.Layer) -> dict[int, list[str]]:
    """Returns the attributes of a layer that hold each sublayer and variable, by its id."""
    held: dict[int, list[str]] = {}

    def visit(path: str, value: object) -> None:
        if isinstance(value, (keras.Layer, keras.Variable)):
            held.setdefault(id(value), []).append(path)
        elif isinstance(value, (list, tuple, dict)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{path}/{key}", item)

    for attribute, value in layers_compat.attributes(layer).items():
        visit(attribute, value)
    return held


def ids_under(model: keras.Layer, keys: Iterable[str]) -> dict[str, int]:
    """Returns the id of each variable that `load_weights` would fill from a file's keys."""
    owners = {key.rpartition("/vars/")[0] for key in keys if "/vars/" in key}
    reached = dict(_layers_at(owners, "", model))
    if len(set(map(id, reached.values()))) < len(reached):
        return {}
    ids: dict[str, int] = {}
    for key, layer in reached.items():
        stored: dict[str, object] = {}
        with layers_compat.without_lora([layer]):
            layer.save_own_variables(stored)
        ids |= {f"{key}/vars/{position}".lstrip("/"): id(v) for position, v in stored.items()}
    return ids


def _layers_at(owners: set[str], key: str, holder: object) -> Iterator[tuple[str, keras.Layer]]:
    if isinstance(holder, keras.Layer) and (key in owners or not key):
        yield key, holder
    for part, held in layers_compat.held_by_key(holder):
        inner = f"{key}/{part}".lstrip("/")
        if below := {owner for owner in owners if f"{owner}/".startswith(f"{inner}/")}:
            yield from _layers_at(below, inner, held)
