"""The graph of Python objects that a TensorFlow 2 checkpoint is restored by."""

import collections
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from distdispatch.weights.tensors import ATTRIBUTES

_Attribute: TypeAlias = TrackableObjectGraph.TrackableObject.SerializedTensor
_Slot: TypeAlias = TrackableObjectGraph.TrackableObject.SlotVariableReference

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# A layer in a SavedModel lists all that it holds, and those edges say nothing of what is where.
_KERAS_2_LISTS = (
    "variables",
    "trainable_variables",
    "non_trainable_variables",
    "keras_api",
    "signatures",
)


def escaped(edge: str) -> str:
    return edge.replace(".", "..").replace("/", ".S")


def _unescaped(part: str) -> str:
    return ".".join(piece.replace(".S", "/") for piece in part.split(".."))


class ObjectGraph:
    """A checkpoint's objects.

    Attributes:
        routes: The attributes that lead to each node, avoiding optimizers and lists if possible.
    """

    def __init__(self, serialized: bytes) -> None:
        self.nodes = TrackableObjectGraph.FromString(serialized).nodes
        self.routes = {0: ""}
        self.optimizer_state: set[int] = set()
        self.by_key = {
            attribute.checkpoint_key.partition(ATTRIBUTES)[0]: index
            for index, node in enumerate(self.nodes)
            for attribute in node.attributes
        }
        optimizers = self._follow([0], around_optimizers=True, around_lists=True)
        optimizers += self._follow(list(self.routes), around_optimizers=True)
        outside = set(self.routes)
        self._follow(optimizers, around_optimizers=False)
        for index, route in self.routes.items():
            if index not in outside and "/_trainable_variables/" not in f"/{route}":
                self.optimizer_state.add(index)
        for node in self.nodes:
            self.optimizer_state.update(slot.slot_variable_node_id for slot in node.slot_variables)

    def _follow(
        self, starts: Iterable[int], around_optimizers: bool, around_lists: bool = False
    ) -> list[int]:
        """Extends `routes` breadth first, and returns the optimizers that it stopped at."""
        waiting, optimizers = collections.deque(starts), []
        while waiting:
            node = self.nodes[index := waiting.popleft()]
            edges = {child.local_name for child in node.children}
            if around_optimizers and (node.slot_variables or _is_optimizer(edges)):
                optimizers.append(index)
                continue
            skipped = _KERAS_2_LISTS if around_lists and "keras_api" in edges else ()
            for child in node.children:
                if child.node_id not in self.routes and child.local_name not in skipped:
                    route = f"{self.routes[index]}/{escaped(child.local_name)}"
                    self.routes[child.node_id] = route.lstrip("/")
                    waiting.append(child.node_id)
        return optimizers


def _is_optimizer(edges: set[str]) -> bool:
    return {"_iterations", "_variables"} <= edges or {"iter", "learning_rate"} <= edges


class Union:
    """Builds one graph from several, joining their nodes by the names of the edges."""

    def __init__(self) -> None:
        self._graph = TrackableObjectGraph()
        self._edges: dict[tuple[int, str], int] = {}
        self._graph.nodes.add()

    def node_at(self, route: str) -> int:
        index = 0
        for part in filter(None, route.split("/")):
            edge = _unescaped(part)
            if (index, edge) not in self._edges:
                self._link(index, edge, self._new_node())
            index = self._edges[index, edge]
        return index

    def add_value(self, index: int, key: str, attributes: Sequence[_Attribute] = ()) -> None:
        """Makes a node restore from `key`, as the source's node did with its `attributes`."""
        node = self._graph.nodes[index]
        if node.attributes:
            return
        if not attributes:
            node.attributes.add(name="VARIABLE_VALUE", checkpoint_key=key)
        for attribute in attributes:
            copy = node.attributes.add()
            copy.CopyFrom(attribute)
            tail = attribute.checkpoint_key.partition(ATTRIBUTES)[2]
            copy.checkpoint_key = key.partition(ATTRIBUTES)[0] + ATTRIBUTES + tail

    def add_shape(self, source: ObjectGraph, prefix: str, kept: dict[int, int]) -> None:
        """Adds a source's other edges and its slots. `kept` maps its kept values to our nodes."""
        nodes = dict(kept)
        for index, route in source.routes.items():
            if not source.nodes[index].attributes:
                nodes[index] = self.node_at(f"{prefix}/{route}")
        for index, own in nodes.items():
            for child in source.nodes[index].children:
                if child.node_id in nodes and (own, child.local_name) not in self._edges:
                    self._link(own, child.local_name, nodes[child.node_id])
            for slot in source.nodes[index].slot_variables:
                if slot.original_variable_node_id in nodes and slot.slot_variable_node_id in nodes:
                    self._add_slot(own, slot, nodes)

    def detached_node(self, key: str) -> int:
        """The node of a slot variable, which no edge leads to."""
        if (-1, key) not in self._edges:
            self._edges[-1, key] = self._new_node()
        return self._edges[-1, key]

    def serialized(self) -> bytes:
        return bytes(self._graph.SerializeToString())

    def _add_slot(self, optimizer: int, slot: _Slot, nodes: dict[int, int]) -> None:
        if (optimizer, marker := f"\0{nodes[slot.slot_variable_node_id]}") not in self._edges:
            self._edges[optimizer, marker] = optimizer
            self._graph.nodes[optimizer].slot_variables.add(
                original_variable_node_id=nodes[slot.original_variable_node_id],
                slot_name=slot.slot_name,
                slot_variable_node_id=nodes[slot.slot_variable_node_id],
            )

    def _new_node(self) -> int:
        self._graph.nodes.add()
        return len(self._graph.nodes) - 1

    def _link(self, parent: int, edge: str, child: int) -> None:
        self._edges[parent, edge] = child
        self._graph.nodes[parent].children.add(node_id=child, local_name=edge)
