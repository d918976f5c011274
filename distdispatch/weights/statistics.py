"""Tells the statistics of normalisation layers from weights that are trained."""

import collections
import re
from collections.abc import Iterable

from distdispatch.weights import layer_names
from distdispatch.weights.tensors import Tensor

_NAME = re.compile(r"(^|[./])((moving_|adapt_)?(mean|variance)|running_(mean|var|std))$")


def is_statistic_name(name: str) -> bool:
    return bool(_NAME.search(name))


def among(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Keras 3 stores no variable's name, so there the layer's class and the position tell."""
    found, layers = set(), collections.defaultdict(list)
    for tensor in tensors:
        if is_statistic_name(tensor.name) or is_statistic_name(tensor.layer_name or ""):
            found.add(tensor)
        elif tensor.place and tensor.place.chain and tensor.place.variable is None:
            layers[tensor.place.chain].append((tensor.place.position or 0, tensor))
    for chain, stored in layers.items():
        kind = layer_names.kind_of(chain[-1], set())
        own = [tensor for _, tensor in sorted(stored, key=lambda pair: pair[0])]
        # Where the class is unknown: only BatchNormalization has 3 or 4 vectors of one length.
        is_alike = len(own) in (3, 4) and {t.shape for t in own} == {own[0].shape[:1]}
        if kind == "batch_normalization" or (kind is None and is_alike):
            found.update(own[-2:])
        elif kind == "normalization":
            found.update(own)
    return found
