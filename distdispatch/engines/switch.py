"""The graph engine: every entry is traced, and a switch runs the picked one."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices.batches import on_host
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.tracing import Trace

_Result = TypeVar("_Result")


def switch(index: tf.Tensor, branches: Mapping[int, Callable[[], _Result]]) -> _Result:
    """Runs `branches[index]`. Entries may share a branch, and those never picked need none."""
    distinct = list(dict.fromkeys(branches.values()))
    if len(distinct) == 1:
        with tf.control_dependencies([index]):
            return distinct[0]()
    places = np.zeros(max(branches) + 1, np.int32)
    for entry, branch in branches.items():
        places[entry] = distinct.index(branch)
    if not np.array_equal(places, np.arange(len(places))):
        with on_host():
            index = tf.gather(places, index)
    result: _Result = tf.switch_case(index, distinct)
    return result


def call_from_host(
    trace: Trace, inputs: Sequence[tf.Tensor], replicas: Replicas
) -> list[tf.Tensor]:
    """Adds a call of `trace` as one op, so that a switch does not visit all the ops of its body."""
    captures = trace.concrete.captured_inputs
    function = graphs.Function(trace.concrete.graph, stays_apart=True)
    outputs = function([*inputs, *(_hidden(captures) if replicas.share_memory else captures)])
    for output, traced in zip(outputs, trace.concrete.outputs, strict=True):
        output.set_shape(traced.shape)
    return outputs


def _hidden(captures: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the tensors, taken out of one opaque value for each virtual CPU.

    A loop would otherwise span the devices of the variables, and send each handle at every turn.
    """
    found: dict[int, tf.Tensor] = {}
    for device in {tensor.device for tensor in captures}:
        group = [tensor for tensor in captures if tensor.device == device]
        with graphs.at_top_level():
            with tf.device(device):
                opaque = tf.raw_ops.OptionalFromValue(components=group)
            with on_host():
                opaque = tf.identity(opaque)
        taken_out = tf.raw_ops.OptionalGetValue(
            optional=opaque,
            output_types=[tensor.dtype for tensor in group],
            output_shapes=[tensor.shape for tensor in group],
        )
        found.update(zip(map(id, group), taken_out, strict=True))
    return [found[id(tensor)] for tensor in captures]
