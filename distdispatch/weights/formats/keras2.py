"""Keras 2's `.h5`, with weights alone or a whole model. The model's config is never run."""

import collections
import re
from pathlib import Path

import h5py

from distdispatch.weights.formats.hdf5 import Hdf5File, text
from distdispatch.weights.tensors import Link, Place, plain_name

_OWN_WEIGHTS = "top_level_model_weights"


class Keras2File(Hdf5File):
    format = "Keras 2 HDF5"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        root = self._root(path)
        items = self._walk(root)
        keys = {name: item.name for name, item in items if isinstance(item, h5py.Dataset)}
        places = _places(root.get("model_weights", root))
        for name in dict.fromkeys([*places, *keys]):
            is_optimizer = name.startswith("optimizer_weights/")
            self._describe(
                name, root[keys[name]], is_optimizer=is_optimizer, place=places.get(name)
            )


def is_keras_2(path: Path) -> bool:
    with path.open("rb") as stream, h5py.File(stream, "r") as root:
        return "model_weights" in list(root) or any(a.startswith("layer_names") for a in root.attrs)


def _places(weights: h5py.Group) -> dict[str, Place]:
    """In the order of Keras's lists, by which Keras loads them."""
    layers, order = collections.defaultdict(list), []
    groups = _listed(weights, "layer_names")
    if _OWN_WEIGHTS in weights:
        groups.append(_OWN_WEIGHTS)
    for layer in groups:
        for weight in _listed(weights[layer], "weight_names"):
            *scopes, variable = plain_name(weight).split("/")
            chain = [] if layer == _OWN_WEIGHTS else [layer, *_inside(layer, scopes)]
            name = plain_name(f"{weights[layer].name}/{weight}".lstrip("/"))
            # Keras 1 has no scopes, and puts the layer's name in the variable's.
            own = variable if scopes else variable.removeprefix(f"{layer}_")
            layers[tuple(map(Link, chain))].append((name, own))
            order.append(name)
    places = {
        name: Place(chain, variable, position, len(variables))
        for chain, variables in layers.items()
        for position, (name, variable) in enumerate(variables)
    }
    return {name: places[name]._replace(order=rank) for rank, name in enumerate(order)}


def _inside(layer: str, scopes: list[str]) -> list[str]:
    """A weight's name repeats its layer's, after those of the models that built it."""
    own = layer.split("/")
    for start in range(len(scopes)):
        if scopes[start : start + len(own)] == own:
            return scopes[start + len(own) :]
    # TensorFlow 1 numbers a scope that it has seen before, as in "conv2d_1_1".
    is_repeat = scopes and re.fullmatch(rf"{re.escape(layer)}_\d+", scopes[0])
    return scopes[1:] if is_repeat else scopes


def _listed(group: h5py.Group, attribute: str) -> list[str]:
    """Keras splits a long list into `name0`, `name1` and so on."""
    parts = [key for key in group.attrs if key.rstrip("0123456789") == attribute]
    ordered = sorted(parts, key=lambda key: (len(key), key))
    return [text(value) for key in ordered for value in group.attrs[key]]
