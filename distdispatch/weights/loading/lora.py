"""Gives a source's LoRA adapters to the target's, or folds them into its kernels."""

import functools

import numpy as np

from distdispatch.weights import adapters
from distdispatch.weights.adapters import Adapter
from distdispatch.weights.conflicts import Offer
from distdispatch.weights.loading.pairs import Pairing
from distdispatch.weights.loading.targets import Target
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Reader, as_array


def place_adapters(pairing: Pairing, selection: Selection, target: Target, fold: bool) -> None:
    """Completes a pairing of the kernels. With `fold`, even adapters that fit are folded in."""
    stored = adapters.find(selection.chosen)
    variables = {offer.tensor: variable for variable, offer in pairing.offers.items()}
    to_fold = {}
    for kernel, variable in variables.items():
        theirs, ours = target.adapters.get(variable), stored.get(kernel)
        if ours and theirs and not fold and ours.a.shape == theirs.a.shape:
            _give(pairing, selection, ours, theirs, target.lora_scales.get(variable))
        elif ours:
            to_fold[kernel] = ours
        elif theirs and kernel.place and kernel.place.variable is None:
            pairing.cleared.add(variable)  # Keras 3 folds adapters in when it saves.
    for kernel, (_, read) in adapters.folded(to_fold, selection).items():
        variable = variables[kernel]
        pairing.offers[variable] = pairing.offers[variable]._replace(read=read)
        pairing.used.update(to_fold[kernel])
        if theirs := target.adapters.get(variable):
            pairing.cleared.add(variable)
            for factor in theirs:
                pairing.offers.pop(factor, None)


def _give(
    pairing: Pairing, selection: Selection, ours: Adapter, theirs: Adapter, scale: float | None
) -> None:
    read_b = selection.reader(ours.b)
    stored_scale = adapters.scale_of(ours.a, selection)
    if scale and stored_scale not in (None, scale):
        assert stored_scale is not None
        read_b = functools.partial(_scaled, read_b, stored_scale / scale)
    pairing.offers[theirs.a] = Offer(selection, ours.a, selection.reader(ours.a))
    pairing.offers[theirs.b] = Offer(selection, ours.b, read_b)
    pairing.used.update(ours)


def _scaled(read: Reader, factor: float) -> np.ndarray:
    array = as_array(read())
    return (array * factor).astype(array.dtype)
