"""Keras's LoRA adapters: finds them among a file's tensors, and folds them into their kernels."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from distdispatch.weights.adapters import folding
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import LazyTensor, Reader, Tensor, as_array


class Adapter(NamedTuple):
    """The two factors whose scaled product a layer adds to its kernel."""

    a: Tensor
    b: Tensor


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
            near = (
                [own] if name in own else [v for k, v in layers.items() if k.endswith(f"/{owner}")]
            )
            kernels = [layer[name] for layer in near if name in layer]
            if len(kernels) == 1 and kernels[0].shape == (*a.shape[:-1], *b.shape[1:]):
                found[kernels[0]] = Adapter(a, b)
    return found


def scale_of(factor: Tensor, selection: Selection) -> float | None:
    """Alpha over rank, if the user or the file gives it."""
    if selection.source.lora_scale is not None:
        return selection.source.lora_scale
    return selection.file.lora_scale(selection.chosen[factor])


def folded(kernel: Tensor, adapter: Adapter, selection: Selection) -> Reader:
    """Returns a function that reads a kernel with its adapter added.

    Raises:
        ValueError: The kernel is quantized, or the adapter's scale is unknown.
    """
    if folding.is_quantized(kernel):
        raise ValueError(
            f"The LoRA adapter of {kernel.name!r} in {selection.label} cannot be folded in, as "
            "the kernel is quantized. Load it into a model that has LoRA of rank "
            f"{adapter.b.shape[0]} enabled, or leave the fine-tune out with exclude='*lora_*'."
        )
    scale = scale_of(adapter.a, selection)
    if scale is None:
        raise ValueError(
            f"{selection.label} does not record its lora_alpha, so its adapters cannot be folded "
            "in. Give its Source lora_scale=alpha / rank, which is 1 if enable_lora had no alpha."
        )
    reads = [selection.reader(tensor) for tensor in (kernel, *adapter)]

    def read() -> np.ndarray:
        values, a, b = (as_array(each()) for each in reads)
        return folding.with_product(values, a.reshape(-1, len(b)), b, scale)

    return read


def fold_all(selection: Selection) -> None:
    """Makes a source look as if it had been saved from the model without LoRA."""
    adapters = find(selection.chosen)
    kernels = {k: (k, folded(k, adapter, selection)) for k, adapter in adapters.items()}
    changes: dict[Tensor, LazyTensor | None] = {t: None for k in kernels for t in adapters[k]}
    layers = collections.defaultdict(list)
    for tensor in selection.chosen:
        if tensor.place and tensor.place.among and tensor not in changes:
            layers[tensor.place.chain].append(tensor)
    for kernel, lazy in kernels.items():
        changes[kernel] = lazy
        if kernel.place and kernel.place.among:
            others = [tensor for tensor in layers[kernel.place.chain] if tensor is not kernel]
            for position, tensor in enumerate([kernel, *others]):
                assert tensor.place is not None
                place = tensor.place._replace(position=position, among=kernel.place.among - 2)
                read = lazy[1] if tensor is kernel else selection.reader(tensor)
                changes[tensor] = dataclasses.replace(tensor, place=place), read
    selection.replace(changes)


def _owner_and_name(tensor: Tensor) -> tuple[str, str]:
    owner, _, name = (tensor.route or tensor.layer_name or tensor.name).rpartition("/")
    return owner, name.lstrip("_")  # Keras 3 keeps a kernel in the attribute `_kernel`.
