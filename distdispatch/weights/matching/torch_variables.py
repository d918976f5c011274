"""Turns the tensors of one PyTorch module into the variables of a Keras layer."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from distdispatch.weights.matching.match import Conversion
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import Tensor

# What PyTorch's libraries call the projections of Keras's attention layers.
PROJECTIONS = {
    "query": ("q_proj", "q_lin", "q"),
    "key": ("k_proj", "k_lin", "k"),
    "value": ("v_proj", "v_lin", "v"),
    "attention_output": ("out_proj", "o_proj", "out_lin", "proj", "o"),
}
_KERAS_NAMES = {
    "weight": ("kernel", "embeddings", "gamma", "scale", "alpha"),
    "bias": ("beta",),
    "running_mean": ("moving_mean",),
    "running_var": ("moving_variance",),
    "lora_A": ("lora_kernel_a",),
    "lora_B": ("lora_kernel_b",),
    "lora_embedding_A": ("lora_embeddings_a",),
    "lora_embedding_B": ("lora_embeddings_b",),
}
_SEPARATE_PROJECTIONS = {"q_proj_weight": "query", "k_proj_weight": "key", "v_proj_weight": "value"}
_RECURRENT = re.compile(r"(weight|bias)_(ih|hh)(_l\d+)?(_reverse)?")


def conversions(module: Mapping[str, Tensor], layer: Layer) -> Iterator[Conversion]:
    """`module` has the tensors by the last part of their names."""
    for name, tensor in module.items():
        if (same := layer.unwrapped().variable(name)) or name in _KERAS_NAMES:
            owner = layer.unwrapped()
            if variable := same or owner.variable(*_KERAS_NAMES[name]):
                yield _plain(variable, tensor, owner)
        elif name in ("in_proj_weight", "in_proj_bias"):
            yield from _packed_projections(tensor, layer, "kernel" if "weight" in name else "bias")
        elif name in _SEPARATE_PROJECTIONS:
            projection = layer.sublayer(_SEPARATE_PROJECTIONS[name])
            if projection and (variable := projection.variable("kernel")):
                yield _plain(variable, tensor, projection)
    yield from _recurrent(module, layer)


def _plain(variable: Tensor, tensor: Tensor, owner: Layer) -> Conversion:
    return Conversion(variable, (tensor,), lambda array: _arranged(array, variable, owner))


def _arranged(array: np.ndarray, variable: Tensor, owner: Layer) -> np.ndarray:
    name, shape = owner.names_of(variable)[0], variable.shape
    is_kernel = name.endswith(("kernel", "lora_kernel_a"))
    if is_kernel and array.ndim == 2:
        return _linear(array.T, shape, owner)
    if is_kernel and array.ndim > 2:
        # Only depthwise and separable layers have this setting.
        may_be_depthwise = owner.keras_layer is None or hasattr(
            owner.keras_layer, "depth_multiplier"
        )
        return _convolution(array, shape, may_be_depthwise and name != "pointwise_kernel")
    if name == "reverse_embeddings" or name.startswith("lora_"):
        return array.reshape(len(array), -1).T
    if name == "alpha" and array.size == 1:
        return np.broadcast_to(array.reshape(()), shape)
    if array.ndim == 1 and array.size == variable.size:
        return array.reshape(shape)  # A bias for each head, or a slope for each channel.
    return array


def _convolution(array: np.ndarray, shape: tuple[int, ...], is_depthwise: bool) -> np.ndarray:
    """From (out, in, *window) to (*window, in, out). A transposed one swaps both alike."""
    moved = array.transpose(*range(2, array.ndim), 1, 0)
    if is_depthwise and moved.shape == (*shape[:-2], 1, math.prod(shape[-2:])):
        return moved.reshape(shape)
    return _without_window(moved, shape)


def _linear(matrix: np.ndarray, shape: tuple[int, ...], owner: Layer) -> np.ndarray:
    """Gives an (in, out) matrix the axes of a kernel that splits either into heads."""
    if hasattr(owner.keras_layer, "equation"):
        _, axes, result = re.split(",|->", owner.keras_layer.equation.replace(" ", ""))
        summed = [index for index, axis in enumerate(axes) if axis not in result]
    elif owner.keras_layer is None and owner.name in PROJECTIONS:
        summed = list(range(len(shape) - 1 if owner.name == "attention_output" else 1))
    else:
        return _without_window(matrix, shape)
    order = [*summed, *(index for index in range(len(shape)) if index not in summed)]
    sizes = [shape[index] for index in order]
    if matrix.shape != (math.prod(sizes[: len(summed)]), math.prod(sizes[len(summed) :])):
        return matrix
    return matrix.reshape(sizes).transpose(np.argsort(order))


def _without_window(kernel: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A dense layer and a convolution with a window of one are the same."""
    is_same = kernel.shape[-2:] == shape[-2:] and kernel.size == math.prod(shape)
    return kernel.reshape(shape) if is_same and 2 in (kernel.ndim, len(shape)) else kernel


def _packed_projections(tensor: Tensor, attention: Layer, name: str) -> Iterator[Conversion]:
    """PyTorch stacks the rows of query, key and value in one tensor."""
    owners = [attention.sublayer(projection) for projection in ("query", "key", "value")]
    found = [(owner, v) for owner in owners if owner and (v := owner.variable(name))]
    if len(found) < 3:
        return
    rows = [math.prod(v.shape[1:] if name == "kernel" else v.shape) for _, v in found]
    for index, (owner, variable) in enumerate(found):
        own = slice(sum(rows[:index]), sum(rows[: index + 1]))
        if tensor.shape[:1] != (sum(rows),):
            yield Conversion(variable, (tensor,), np.asarray)
        else:
            yield _rows_of(_plain(variable, tensor, owner), own)


def _rows_of(whole: Conversion, rows: slice) -> Conversion:
    return whole._replace(convert=lambda array: whole.convert(array[rows]))


def _recurrent(module: Mapping[str, Tensor], layer: Layer) -> Iterator[Conversion]:
    """Of a stack in one module, a Keras layer takes the first level."""
    found = [(match, t) for name, t in module.items() if (match := _RECURRENT.fullmatch(name))]
    first = min((match[3] or "" for match, _ in found), default="")
    directions = layer.sublayers if hasattr(layer.keras_layer, "backward_layer") else [layer]
    for direction, ending in zip(directions, (None, "_reverse"), strict=False):
        own = {
            f"{match[1]}_{match[2]}": tensor
            for match, tensor in found
            if (match[3] or "", match[4]) == (first, ending)
        }
        yield from _cell(own, direction.unwrapped())


def _cell(module: Mapping[str, Tensor], cell: Layer) -> Iterator[Conversion]:
    recurrent, bias = cell.variable("recurrent_kernel"), cell.variable("bias")
    if recurrent is None:
        return
    is_gru = recurrent.shape[-1] == 3 * recurrent.shape[0]

    def gates(array: np.ndarray) -> np.ndarray:
        if not is_gru or len(array) % 3:
            return array.T
        reset, update, new = np.split(array, 3)
        return np.concatenate([update, reset, new]).T

    def biases(of_input: np.ndarray, of_state: np.ndarray) -> np.ndarray:
        return np.stack([gates(of_input), gates(of_state)]) if is_gru else of_input + of_state

    for name, variable in (("weight_ih", cell.variable("kernel")), ("weight_hh", recurrent)):
        if variable and name in module:
            yield Conversion(variable, (module[name],), gates)
    if bias and "bias_ih" in module and "bias_hh" in module:
        yield Conversion(bias, (module["bias_ih"], module["bias_hh"]), biases)
