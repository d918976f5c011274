"""Finds the layers of which a load would fill only some variables, or take only some tensors."""

import collections
import re
from collections.abc import Iterator, Sequence

from distdispatch.text import listing
from distdispatch.weights.loading.pairing import Pairing, is_state
from distdispatch.weights.loading.target import Target
from distdispatch.weights.matching.match import Gap
from distdispatch.weights.tensors import Tensor, is_inexact

# Unlike a model, these are of no use with only some of their sublayers loaded.
_INDIVISIBLE = ("multi_head_attention", "grouped_query_attention", "bidirectional")


def find(pairings: Sequence[Pairing], target: Target) -> list[Gap]:
    """Returns the gaps that no source fills, and that no pattern leaves on purpose."""
    filled = {variable for pairing in pairings for variable in pairing.candidates}
    layers = collections.defaultdict(list)
    for variable in target.tensors:
        if layer_of(variable) and not variable.is_lora_factor:
            layers[layer_of(variable)].append(variable)
    gaps: list[Gap] = []
    for pairing in pairings:
        gaps += _in_matched_layers(pairing, layers, filled, target)
        # A list of variables may leave out some of a layer's on purpose.
        for gap in pairing.match.gaps if target.keras_model is not None else ():
            gaps.append(gap._replace(unfilled=[v for v in gap.unfilled if v not in filled]))
    return gaps


def layer_of(variable: Tensor) -> str:
    """Returns the path of the layer that a variable loads with, or "" for a model's own."""
    path = []
    for link in variable.place.chain if variable.place else ():
        path.append(link.label)
        if link.kind in _INDIVISIBLE:
            break
    return "/".join(path)


def describe(gaps: Sequence[Gap]) -> str:
    layers = dict.fromkeys(gap.layer for gap in gaps)
    unfilled = dict.fromkeys(variable.name for gap in gaps for variable in gap.unfilled)
    spare = dict.fromkeys(t.layer_name or t.name for gap in gaps for t in gap.spare)
    sentences = [f"Only some variables of the layers {listing(layers)} match."]
    if unfilled:
        sentences.append(f"No source holds {listing(unfilled)}.")
    if spare:
        sentences.append(f"The target has no variable for {listing(spare)}.")
    return " ".join(sentences)


def _in_matched_layers(
    pairing: Pairing, layers: dict[str, list[Tensor]], filled: set[Tensor], target: Target
) -> Iterator[Gap]:
    selection, used = pairing.selection, pairing.used
    unused = collections.defaultdict(list)
    for tensor in selection.chosen if target.keras_model is not None else ():
        # Keras keeps no counters, such as PyTorch's num_batches_tracked.
        if tensor not in used and is_inexact(tensor.dtype) and not is_state(tensor):
            unused[_holder(tensor)].append(tensor)
    taken = set(selection.chosen.values())
    left_out = {
        _owner(tensor)
        for name, tensor in selection.file.tensors.items()
        if name not in taken and not is_state(tensor)
    }
    for path, variables in layers.items():
        spare, is_on_purpose = [], False
        inputs = [(v, t) for v in variables for t in pairing.inputs.get(v, ())]
        for variable, tensor in inputs:
            spare += unused.pop(_holder(tensor), [])
            owner = _owner(selection.file.tensors[selection.chosen[tensor]])
            depth = variable.name.count("/") - path.count("/") - 1  # Sublayers on the way.
            owner = owner[: max(1, len(owner) - depth)]
            is_on_purpose |= any(other[: len(owner)] == owner for other in left_out)
        unfilled = [v for v in variables if v not in filled and inputs and not is_on_purpose]
        if spare or unfilled:
            yield Gap(path, spare, unfilled)


def _holder(tensor: Tensor) -> tuple[str, ...]:
    """In an object checkpoint, two networks may have the same layer names."""
    return (*_owner(tensor), (tensor.route or "").rpartition("/")[0])


def _owner(tensor: Tensor) -> tuple[str, ...]:
    return tuple(tensor.place.parts if tensor.place else re.split("[./]", tensor.name))[:-1]
