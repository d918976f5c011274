"""What a load leaves over on either side, and the warnings where that is likely a mistake."""

import logging
from collections.abc import Container, Mapping

import numpy as np
import tensorflow as tf

from distdispatch.text import listing
from distdispatch.weights import adapters
from distdispatch.weights.loading.pairs import Pairing
from distdispatch.weights.loading.targets import Target
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Tensor

_logger = logging.getLogger("distdispatch")
Pairings = Mapping[Selection, Pairing]


def unused(pairings: Pairings) -> list[str]:
    names = (t.name for s, pairing in pairings.items() for t in s.chosen if t not in pairing.used)
    return [name for name in dict.fromkeys(names) if name != "save_counter"]


def adapters_to_reset(pairings: Pairings, loaded: Container[Tensor], target: Target) -> set[Tensor]:
    """The factors of adapters whose kernels now include the fine-tune."""
    cleared = {kernel for p in pairings.values() for kernel in p.cleared if kernel in loaded}
    stale = [target.adapters[kernel] for kernel in cleared]
    return {factor for adapter in stale if adapter.b not in loaded for factor in adapter}


def warn(pairings: Pairings, filled: Container[Tensor], target: Target) -> None:
    for selection, pairing in pairings.items():
        _warn_of_gaps(selection, pairing, filled)
    stale = [
        kernel.name
        for kernel, adapter in target.adapters.items()
        if kernel in filled and adapter.b not in filled and _is_trained(adapter.b, target)
    ]
    if stale:
        _logger.warning(
            "%s were loaded, and the target's own trained LoRA adapters still add to them.",
            listing(stale),
        )


def _is_trained(factor: Tensor, target: Target) -> bool:
    return tf.executing_eagerly() and bool(np.any(target.variables[factor].numpy()))


def _warn_of_gaps(selection: Selection, pairing: Pairing, filled: Container[Tensor]) -> None:
    # In a run, what the patterns leave out is not seen at all, and may be left out on purpose.
    is_whole = selection.file.is_one_model or not selection.source.exclude
    layers, spare, unfilled = {}, {}, {}
    for gap in pairing.gaps:
        for tensor in gap.spare:
            if tensor in selection.chosen and tensor not in pairing.used:
                layers[gap.layer] = spare[tensor.layer_name or tensor.name] = True
        for variable in gap.unfilled if is_whole else ():
            if variable not in filled and not adapters.is_factor(variable):
                layers[gap.layer] = unfilled[variable.name] = True
    if layers:
        _logger.warning(
            "The layers %s are in %s, but not all of their variables match.%s%s",
            listing(layers),
            selection.label,
            f" These keep their values: {listing(unfilled)}." if unfilled else "",
            f" These are not loaded: {listing(spare)}." if spare else "",
        )
