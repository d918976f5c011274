"""Reorders the dense layers beside a flattened image, whose channels PyTorch puts first.

PyTorch flattens (channels, height, width) and Keras (height, width, channels), so the same features
reach the next layer in another order. The shapes do not show it; the target's graph does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras
import numpy as np

from distdispatch.compat import layer_graphs, layer_places
from distdispatch.compat.layer_graphs import Call, Graph
from distdispatch.weights.loading.target import Target
from distdispatch.weights.matching.match import Conversion
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import Tensor

# From a number of features to PyTorch's index for each of them, or to None if that is unknown.
Order: TypeAlias = Callable[[int], np.ndarray | None]
Orders: TypeAlias = dict[Tensor, dict[int, Order]]  # By variable, and by its axis.
_TRANSPOSING = ("Permute", "Transpose", "Moveaxis", "Swapaxes", "Reshape", "Einsum", "Rearrange")

# Layers in which the rows of each `kernel` stand for the input's features.
_TAKE_FEATURES = (keras.layers.Dense, keras.layers.RNN, keras.layers.Bidirectional)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How a tensor of the graph differs from PyTorch's.

    Attributes:
        is_image: Its channels are last, and PyTorch's are first.
        order: The order of a flattened image's features.
        makers: The layers that made these features, should they become an image.
    """

    is_image: bool = False
    order: Order | None = None
    makers: tuple[keras.Layer, ...] = ()


def of(target: Target) -> Orders:
    """Returns the axes of the target's variables that PyTorch has in another order."""
    return _Walk(target).orders if target.keras_model is not None else {}


def applied(conversion: Conversion, orders: Orders, selection: Selection) -> Conversion:
    """Returns a conversion that also reorders, unless the source's transform has done so."""
    variable, inputs, convert = conversion
    if variable not in orders or selection.is_reordered(inputs[0]):
        return conversion
    indices = {axis: order(variable.shape[axis]) for axis, order in orders[variable].items()}
    if any(index is None for index in indices.values()):
        raise ValueError(
            f"{variable.name!r} seems to follow a flattened image, whose channels PyTorch puts "
            "first, and its order cannot be worked out. If the model has its own call, write that "
            f"with Keras's layers and keras.ops. Or exclude {inputs[0].name!r}, and load it from a "
            'second Source with layout="keras", a rename, and a transform into Keras\'s order.'
        )

    def reordered(*arrays: np.ndarray) -> np.ndarray:
        array = convert(*arrays)
        for axis, index in indices.items() if array.shape == variable.shape else ():
            array = array.take(np.asarray(index), axis)
        return array

    return conversion._replace(convert=reordered)


class _Walk:
    """Follows each tensor's layout from the model's inputs to its outputs."""

    def __init__(self, target: Target) -> None:
        self.orders: Orders = {}
        self._by_id, model = target.by_id, target.keras_model
        # The user's own code is run only in a model that has layers for images.
        self._may_trace = any(hasattr(layer, "data_format") for layer in _layers_of(model))
        graph = layer_graphs.recorded(model)
        if graph is None and self._may_trace and (inputs := _inputs_when_built(model)):
            graph = layer_graphs.traced(model, inputs, {})
        if graph is None:
            self._guess(model, channels=None)
        else:
            self._through(graph, [_Layout(_is_image(tensor.shape)) for tensor in graph.inputs])

    def _through(self, graph: Graph, inputs: Sequence[_Layout]) -> list[_Layout]:
        layouts = dict(zip(map(id, graph.inputs), inputs, strict=False))
        for call in graph.calls:
            before = [layouts.get(id(tensor), _Layout()) for tensor in call.inputs]
            layouts.update(zip(map(id, call.outputs), self._after(call, before), strict=False))
        return [layouts.get(id(tensor), _Layout()) for tensor in graph.outputs]

    def _after(self, call: Call, before: list[_Layout]) -> list[_Layout]:
        operation, shape, result = call.operation, call.inputs[0].shape, call.outputs[0].shape
        if graph := layer_graphs.recorded(operation):
            return self._through(graph, before)
        if isinstance(operation, keras.layers.TimeDistributed):
            inputs, outputs = _one_step(call.inputs[0]), _one_step(call.outputs[0])
            return self._after(Call(operation.layer, [inputs], {}, [inputs], [outputs]), before[:1])
        if not _has_own_call(operation):
            return [self._after_built_in(call, before)]
        if self._may_trace and (graph := layer_graphs.traced(operation, call.args, call.kwargs)):
            return self._through(graph, before)
        channels = self._guess(operation, shape[-1] if before[0].is_image else None)
        dense = [inner for inner in _layers_of(operation) if isinstance(inner, keras.layers.Dense)]
        if dense and before[0].order:
            self._note(dense[0], _unknown, are_outputs=False)
        if len(result) == 2 and _may_be_flattened(result[-1], channels):
            return [_Layout(order=_unknown)]
        if shape == result and not operation.weights:
            return before[:1]
        return [_Layout(is_image=len(result) > 2 and channels is not None)]

    def _after_built_in(self, call: Call, before: list[_Layout]) -> _Layout:
        operation, first = call.operation, before[0]
        shape, result, kind = call.inputs[0].shape, call.outputs[0].shape, type(operation).__name__
        is_first = getattr(operation, "data_format", None) == "channels_first"
        if kind in ("Flatten", "Reshape") and len(shape) > 2 and len(result) == 2:
            # A Flatten that is told of channels first moves them to the end itself.
            if first.is_image == is_first:
                return _Layout()
            return _Layout(order=functools.partial(_flattened, shape[1 if is_first else -1]))
        if kind == "Reshape" and len(shape) == 2 and len(result) > 3:
            return _Layout(order=functools.partial(_flattened, result[-1]), makers=first.makers)
        is_flat = len(shape) == 2 or (len(shape) == 3 and first.order is not None)
        if is_flat and getattr(operation, "weights", None):
            return self._after_weights(operation, first)
        if hasattr(operation, "data_format") and len(result) > 2 and not is_flat:
            for layer in first.makers if not is_first else ():
                self._note(layer, first.order, are_outputs=True)
            return _Layout(is_image=not is_first)
        if len(result) > 2 and (kind in _TRANSPOSING or (len(result) == 3 and _mixes(operation))):
            return _Layout()
        return _passed_on(call, before)

    def _after_weights(self, layer: keras.Layer, before: _Layout) -> _Layout:
        """A layer that takes flat features: a norm, which keeps their order, or one that mixes."""
        if not _mixes(layer):
            self._note(layer, before.order, are_outputs=True)
            return _Layout(order=before.order, makers=(*before.makers, layer))
        if before.order:
            order = before.order if isinstance(layer, _TAKE_FEATURES) else _unknown
            self._note(layer, order, are_outputs=False)
        return _Layout(makers=(layer,))

    def _note(self, layer: keras.Layer, order: Order | None, are_outputs: bool) -> None:
        """Notes the order of a layer's outputs, or of its inputs, on the variables that have it."""
        for weight in layer.weights if order else ():
            has_inputs = weight.name in ("kernel", "lora_kernel_a")
            has_outputs = weight.name != "lora_kernel_a" and weight.shape
            if order and (has_outputs if are_outputs else has_inputs):
                axes = self.orders.setdefault(self._by_id[id(weight)], {})
                axes[-1 if are_outputs else 0] = order

    def _guess(self, layer: keras.Layer, channels: int | None) -> int | None:
        """Without a graph, goes by the order in which the layers were made.

        Marks as unknown each dense layer that may take a flattened image. Returns the channels of
        the image that the last layer makes, if it makes one.
        """
        for inner in _layers_of(layer):
            shape = (inner.get_build_config() or {}).get("input_shape")
            if isinstance(inner, keras.layers.Flatten) and shape and _is_image(shape):
                channels = shape[-1]
            elif isinstance(inner, keras.layers.Dense) and inner.built:
                if _may_be_flattened(inner.weights[0].shape[0], channels):
                    self._note(inner, _unknown, are_outputs=False)
                channels = None
            elif type(inner).__name__.startswith("Global"):
                channels = None
            elif getattr(inner, "data_format", None) == "channels_last":
                channels = getattr(inner, "filters", None) or channels
        return channels


def _passed_on(call: Call, before: list[_Layout]) -> _Layout:
    """Returns the layout after an operation that moves no feature, such as a sum or a dropout."""
    shapes, result = [tensor.shape for tensor in call.inputs], call.outputs[0].shape
    is_joined = type(call.operation).__name__ == "Concatenate" and shapes[0][-1] != result[-1]
    if is_joined and len(result) < 4 and any(layout.order for layout in before):
        parts = [(layout.order, shape[-1]) for layout, shape in zip(before, shapes, strict=True)]
        return _Layout(order=lambda _: _joined(parts))
    # With three axes, what is joined with a sequence of tokens is such a sequence.
    is_image = (all if len(result) == 3 else any)(layout.is_image for layout in before)
    if is_image and len(shapes[0]) == len(result):
        return _Layout(is_image=True)
    alike = [layout for layout, s in zip(before, shapes, strict=True) if s[-1:] == result[-1:]]
    return next((layout for layout in alike if layout.order or layout.makers), _Layout())


def _mixes(operation: keras.Operation) -> bool:
    """Whether it makes new features of the old ones, as a kernel does."""
    has_matrix = any(len(weight.shape) > 1 for weight in getattr(operation, "weights", ()))
    return has_matrix and not isinstance(operation, keras.layers.PReLU)


def _one_step(sequence: keras.KerasTensor) -> keras.KerasTensor:
    return keras.KerasTensor((sequence.shape[0], *sequence.shape[2:]), sequence.dtype)


def _layers_of(model: keras.Layer) -> list[keras.Layer]:
    return [layer for _, layer in layer_places.walk(model)]


def _has_own_call(operation: keras.Operation) -> bool:
    is_users = not type(operation).call.__module__.startswith("keras.")
    is_layer = isinstance(operation, keras.Layer) and not isinstance(operation, keras.layers.Dense)
    return is_layer and (is_users or isinstance(operation, keras.layers.Lambda))


def _inputs_when_built(model: keras.Layer) -> list[object]:
    config = model.get_build_config() or {}
    shapes = (
        [config["input_shape"]]
        if "input_shape" in config
        else [*config.get("shapes_dict", {}).values()]
    )
    return [keras.tree.map_shape_structure(keras.KerasTensor, s) for s in shapes if s is not None]


def _is_image(shape: Sequence[int | None]) -> bool:
    """Whether an input is an image with its channels last, as far as its shape tells."""
    has_channels_first = len(shape) > 3 and shape[1] in (1, 3) and (shape[-1] or math.inf) > 4
    return len(shape) > 3 and not has_channels_first


def _may_be_flattened(width: int | None, channels: int | None) -> bool:
    return bool(width and channels and 1 < channels < width and width % channels == 0)


def _flattened(channels: int, width: int) -> np.ndarray:
    return np.arange(width).reshape(channels, -1).T.reshape(-1)


def _joined(parts: Sequence[tuple[Order | None, int]]) -> np.ndarray | None:
    indices, start = [], 0
    for order, width in parts:
        if (index := order(width) if order else np.arange(width)) is None:
            return None
        indices.append(start + index)
        start += width
    return np.concatenate(indices)


def _unknown(width: int) -> None:
    return None
