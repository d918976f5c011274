"""Keras 2's `.h5`, with weights alone or a whole model. The model's config is never run."""

import collections
from pathlib import Path

import h5py

from distdispatch.weights.formats.hdf5 import Hdf5File, text
from distdispatch.weights.tensors import Link, Place, plain_name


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
    with h5py.File(path, "r", locking=False) as root:
        return "model_weights" in list(root) or any(a.startswith("layer_names") for a in root.attrs)


def _places(weights: h5py.Group) -> dict[str, Place]:
    layers = collections.defaultdict(list)
    for layer in _listed(weights, "layer_names"):
        for weight in _listed(weights[layer], "weight_names"):
            *scopes, variable = plain_name(weight).split("/")
            # A weight's name repeats its layer's, after those of the models that built it.
            outer = layer.split("/")
            starts = [i for i in range(len(scopes)) if scopes[i : i + len(outer)] == outer]
            inner = scopes[starts[0] + len(outer) :] if starts else scopes
            name = plain_name(f"{weights[layer].name}/{weight}".lstrip("/"))
            layers[tuple(map(Link, [layer, *inner]))].append((name, variable))
    return {
        name: Place(chain, variable, position, len(variables))
        for chain, variables in layers.items()
        for position, (name, variable) in enumerate(variables)
    }


def _listed(group: h5py.Group, attribute: str) -> list[str]:
    """Keras splits a long list into `name0`, `name1` and so on."""
    parts = [key for key in group.attrs if key.rstrip("0123456789") == attribute]
    ordered = sorted(parts, key=lambda key: (len(key), key))
    return [text(value) for key in ordered for value in group.attrs[key]]
