"""Pairs a source that has `layout="torch"` with a target."""

import collections
import dataclasses
import functools
from collections.abc import Collection

import numpy as np

from distdispatch.weights.conflicts import Offer
from distdispatch.weights.loading import torch_modules
from distdispatch.weights.loading.pairs import Pairing
from distdispatch.weights.loading.targets import Target
from distdispatch.weights.loading.torch_modules import Home
from distdispatch.weights.loading.torch_variables import Conversion, conversions
from distdispatch.weights.matching.layers import Gap
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Tensor, as_array, is_inexact

Modules = dict[str, dict[str, Tensor]]


def pair(selection: Selection, target: Target) -> Pairing:
    modules = _by_module(selection.chosen)
    homes = torch_modules.homes(modules, target.outline, selection.label)
    # timm packs query, key and value in a module of their own.
    for path in [path for path in modules if path not in homes and path.endswith("/qkv")]:
        packed = {f"in_proj_{name}": tensor for name, tensor in modules.pop(path).items()}
        modules[path.removesuffix("/qkv")] |= packed
    homes = torch_modules.homes(modules, target.outline, selection.label)
    pairing = Pairing()
    for path, home in homes.items():
        for conversion in conversions(modules[path], home.part):
            _add(pairing, conversion, selection)
    left_out = _by_module([t for t in selection.tensors if t not in selection.chosen])
    for path, home in homes.items():
        if path or home.part.variables:
            pairing.gaps.append(_gap(path, home, modules, pairing, is_whole=path not in left_out))
    return pairing


def _by_module(tensors: Collection[Tensor]) -> Modules:
    modules: Modules = collections.defaultdict(dict)
    for tensor in tensors:
        path, _, name = tensor.name.rpartition("/")
        modules[path][name] = tensor
    return modules


def _add(pairing: Pairing, conversion: Conversion, selection: Selection) -> None:
    variable, inputs, convert = conversion
    if rival := pairing.offers.get(variable):
        raise ValueError(
            f"Both {rival.tensor.name!r} and {inputs[0].name!r} of {selection.label} lead to "
            f"{variable.name!r} of the target, so the name is ambiguous. Exclude one of them."
        )
    # Stand-ins give the shape of the result before any data is read.
    shape = convert(*(np.broadcast_to(False, tensor.shape) for tensor in inputs)).shape
    converted = dataclasses.replace(inputs[0], shape=shape)
    read = functools.partial(_converted, conversion, selection)
    pairing.offers[variable] = Offer(selection, converted, read)
    pairing.used.update(inputs)
    if shape != variable.shape:
        pairing.misfits[variable] = (
            f"{inputs[0].name!r} has the shape {inputs[0].shape}, which in Keras's layout is "
            f"{shape}, and the variable's is {variable.shape}"
        )


def _converted(conversion: Conversion, selection: Selection) -> np.ndarray:
    return conversion.convert(*(as_array(selection.read(t)) for t in conversion.inputs))


def _gap(path: str, home: Home, modules: Modules, pairing: Pairing, is_whole: bool) -> Gap:
    inside = [other for other in modules if other == path or other.startswith(f"{path}/")]
    spare = [
        tensor
        for other in inside
        for tensor in modules[other].values()
        if tensor not in pairing.used and is_inexact(tensor.dtype)  # Keras keeps no counters.
    ]
    unfilled = [v for v in home.part.unwrapped().variables if v not in pairing.offers and is_whole]
    return Gap(home.path or home.part.name, spare, unfilled)
