"""Where each weight sits among the layers of a Keras model."""

from collections.abc import Iterator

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
