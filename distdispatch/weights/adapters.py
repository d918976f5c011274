"""LoRA adapters: finds them among a file's tensors, and folds them into their kernels."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from distdispatch.text import listing
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Pending, Reader, Tensor, as_array, is_inexact

_logger = logging.getLogger("distdispatch")
_FACTOR = re.compile(r"lora_(kernel|embeddings)_[ab]")


class Adapter(NamedTuple):
    """The two factors whose scaled product a layer adds to its kernel."""

    a: Tensor
    b: Tensor


def is_factor(tensor: Tensor) -> bool:
    return bool(_FACTOR.fullmatch(_owner_and_name(tensor)[1]))


def find(tensors: Iterable[Tensor]) -> dict[Tensor, Adapter]:
    """Returns each kernel or embedding table that has both factors beside it."""
    layers: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for tensor in tensors:
        if not tensor.is_optimizer:
            owner, name = _owner_and_name(tensor)
            layers[owner][name] = tensor
    found = {}
    for owner, own in layers.items():
        for name in ("kernel", "embeddings"):
            a, b = own.get(f"lora_{name}_a"), own.get(f"lora_{name}_b")
            if a is None or b is None:
                continue
            # A factor's path lacks the models around its layer, since it is added after the build.
            homes = (
                [own] if name in own else [v for k, v in layers.items() if k.endswith(f"/{owner}")]
            )
            kernels = [home[name] for home in homes if name in home]
            if len(kernels) == 1 and kernels[0].shape == (*a.shape[:-1], *b.shape[1:]):
                found[kernels[0]] = Adapter(a, b)
    return found


def scale_of(factor: Tensor, selection: Selection) -> float | None:
    """Alpha over rank, if the user or the file gives it."""
    if selection.source.lora_scale is not None:
        return selection.source.lora_scale
    stored = selection.file.tensors[selection.chosen[factor]]
    return stored.place.lora_scale if stored.place else None


def folded(adapters: dict[Tensor, Adapter], selection: Selection) -> dict[Tensor, Pending]:
    """Returns each kernel with its adapter added. A quantized one is left out, with a warning."""
    if quantized := [kernel for kernel in adapters if not is_inexact(kernel.dtype)]:
        _logger.warning(
            "The LoRA adapters of %s in %s are not folded in, as those kernels are quantized. "
            "Load them into a model that has LoRA enabled, and call its save_weights.",
            listing(kernel.name for kernel in quantized),
            selection.label,
        )
    results: dict[Tensor, Pending] = {}
    scales = {
        k: scale_of(adapter.a, selection) for k, adapter in adapters.items() if k not in quantized
    }
    if None in scales.values():
        _logger.warning(
            "%s does not record its lora_alpha, so its adapters are folded in with Keras's "
            "default, the rank. If it had another, give its Source lora_scale=alpha / rank.",
            selection.label,
        )
    for kernel, scale in scales.items():
        reads = [selection.reader(tensor) for tensor in (kernel, *adapters[kernel])]
        results[kernel] = (kernel, functools.partial(_sum, reads, 1.0 if scale is None else scale))
    return results


def fold_all(selection: Selection) -> None:
    """Makes a source look as if it had been saved from the model without LoRA."""
    adapters = find(selection.chosen)
    kernels = folded(adapters, selection)
    changes: dict[Tensor, Pending | None] = {t: None for k in kernels for t in adapters[k]}
    layers = collections.defaultdict(list)
    for tensor in selection.chosen:
        if tensor.place and tensor.place.among and tensor not in changes:
            layers[tensor.place.chain].append(tensor)
    for kernel, pending in kernels.items():
        changes[kernel] = pending
        if kernel.place and kernel.place.among:
            others = [tensor for tensor in layers[kernel.place.chain] if tensor is not kernel]
            for position, tensor in enumerate([kernel, *others]):
                assert tensor.place is not None
                place = tensor.place._replace(position=position, among=kernel.place.among - 2)
                read = pending[1] if tensor is kernel else selection.reader(tensor)
                changes[tensor] = dataclasses.replace(tensor, place=place), read
    selection.replace(changes)


def _sum(reads: Collection[Reader], scale: float) -> np.ndarray:
    kernel, a, b = (as_array(read()) for read in reads)
    wide = np.float64 if kernel.dtype == np.float64 else np.float32
    total = a.astype(wide) @ b.astype(wide)
    total *= scale
    total += kernel
    return total.astype(kernel.dtype, copy=False)


def _owner_and_name(tensor: Tensor) -> tuple[str, str]:
    owner, _, name = (tensor.route or tensor.layer_name or tensor.name).rpartition("/")
    return owner, name.lstrip("_")  # Keras 3 keeps a kernel in the attribute `_kernel`.
