"""Reads and edits the ops of a graph that is being traced."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import function_def_to_graph, op_def_registry, ops

NodeDef: TypeAlias = tf.compat.v1.NodeDef
FunctionDef: TypeAlias = function_pb2.FunctionDef
GradientFunction: TypeAlias = Callable[..., Sequence[tf.Tensor | None]]


@contextlib.contextmanager
def marking(mark: str, is_on: bool = True) -> Iterator[None]:
    """Marks the ops that are made inside. Unlike a name, a mark is also on a tape's ops."""
    value = tf.compat.v1.AttrValue(b=is_on)
    with tf.compat.v1.get_default_graph()._attr_scope({f"_{mark}": value}):
        yield


def is_marked(node: NodeDef, mark: str) -> bool:
    return f"_{mark}" in node.attr and bool(node.attr[f"_{mark}"].b)


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def copy_of(node: NodeDef, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds the same op with other inputs to the current graph, and returns its outputs."""
    attributes = {key: value for key, value in node.attr.items() if not key.startswith("_")}
    graph = tf.compat.v1.get_default_graph()
    return list(graph._create_op_internal(node.op, list(inputs), attrs=attributes).outputs)


def input_types(node: NodeDef) -> list[tf.DType]:
    """For an op whose inputs are single tensors, and not lists."""
    arguments = op_def_registry.get(node.op).input_arg
    return [tf.as_dtype(one.type or node.attr[one.type_attr].type) for one in arguments]


def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is None or bool(definition.is_stateful)


def called_functions(node: NodeDef) -> list[tf.compat.v1.NameAttrList]:
    """The references to a call's body, a loop's test and body, or the branches. They can be set."""
    attributes = [node.attr[key] for key in sorted(node.attr) if not key.startswith("_")]
    return [f for one in attributes for f in (one.func, *one.list.func) if f.name]


def definition_of(graph: tf.Graph, name: str) -> FunctionDef:
    """The definition of a function that `graph` calls, at any depth."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name).cached_definition


def graph_of(op: tf.Operation, name: str, arguments: Sequence[tf.Tensor]) -> tf.Graph:
    """A copy of the graph of a function that `op` calls with `arguments`."""
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(
            definition_of(op.graph, name), input_shapes=[one.shape for one in arguments]
        )


def add_function(graph: tf.Graph, definition: FunctionDef) -> None:
    graph._add_function(atomic_function.from_function_def(definition, None))


def has_custom_gradient(node: NodeDef) -> bool:
    return "_gradient_op_type" in node.attr and node.op == "IdentityN"


def wrap_gradient(op: tf.Operation, wrap: Callable[[GradientFunction], GradientFunction]) -> None:
    op._gradient_function = wrap(ops.get_gradient_function(op))
