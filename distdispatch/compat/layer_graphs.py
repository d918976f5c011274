"""The operations that a Keras layer runs, in order, with the symbolic tensors between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from distdispatch.compat import layer_places


class Call(NamedTuple):
    """One use of a layer or an operation. `inputs` are the tensors among its arguments."""

    operation: keras.Operation
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]


class Graph(NamedTuple):
    inputs: list[keras.KerasTensor]
    calls: list[Call]
    outputs: list[keras.KerasTensor]


def recorded(layer: keras.Operation) -> Graph | None:
    """Returns the graph of a Functional or a Sequential model."""
    function = layer._functional if isinstance(layer, keras.Sequential) else layer
    if not isinstance(function, keras.Function):
        return None
    calls = [
        Call(
            node.operation,
            node.arguments.args,
            node.arguments.kwargs,
            node.input_tensors,
            node.outputs,
        )
        for _, nodes in sorted(function._nodes_by_depth.items(), reverse=True)
        for node in nodes
        if not node.is_input
    ]
    return Graph(function.inputs, calls, function.outputs)


def traced(layer: keras.Layer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Graph | None:
    """Returns the graph of a layer's own `call`, or None unless it runs on symbolic tensors."""
    inputs = []

    def fresh(value: object) -> object:
        if not isinstance(value, keras.KerasTensor) or not value.shape:
            return value
        shape = (value.shape[0] or 1, *value.shape[1:])  # A `call` may compute with the batch size.
        inputs.append(keras.Input(batch_shape=shape, dtype=value.dtype))
        return inputs[-1]

    args, kwargs = keras.tree.map_structure(fresh, (tuple(args), dict(kwargs)))
    # A symbolic call is recorded on each layer, and must leave no mark on the user's model.
    records = [
        (nodes, len(nodes))
        for _, inner in layer_places.walk(layer)
        for nodes in (inner._inbound_nodes, inner._outbound_nodes)
    ]
    try:
        return recorded(keras.Function(inputs, layer.call(*args, **kwargs)))
    except Exception:  # The user's code may fail in any way on tensors without values.
        return None
    finally:
        for nodes, count in records:
            del nodes[count:]
