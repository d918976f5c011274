"""Cuts a replica's graph into stages, at the places where it waits for the other replicas."""

import dataclasses
import graphlib
from collections.abc import Container, Iterable, Sequence

import tensorflow as tf

from distdispatch.compat import graphs


@dataclasses.dataclass(frozen=True, eq=False)
class AllReduce:
    """A tensor that a replica sends, and the placeholder for its sum over the replicas."""

    sent: tf.Tensor
    received: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Stage:
    """A part of a graph. `inputs` and `outputs` are names of tensors in the whole.

    Attributes:
        all_reduces: Those that take place after it.
    """

    graph: tf.Graph
    inputs: list[str]
    outputs: list[str]
    all_reduces: Sequence[AllReduce] = ()


class Wiring:
    """Which ops of a function's graph depend on which.

    Args:
        definition: The graph's, if the caller has it.
        is_edited: Whether `definition` has been changed since the graph was traced.
    """

    def __init__(
        self,
        graph: tf.Graph,
        all_reduces: Sequence[AllReduce] = (),
        definition: tf.compat.v1.GraphDef | None = None,
        is_edited: bool = False,
    ) -> None:
        self.graph = graph
        self.definition = graph.as_graph_def() if definition is None else definition
        self._nodes = {node.name: node for node in self.definition.node}
        self._all_reduces = {one.received.op.name: one for one in all_reduces}
        self._given = {tensor.op.name for tensor in graph.inputs} | set(self._all_reduces)
        self._is_as_traced = not (is_edited or all_reduces)

    def stages(self, recomputes: bool = False) -> list[Stage]:
        """Each op runs as late as it can, and unused ones never.

        Args:
            recomputes: Whether each stage starts from the graph's inputs again, and takes nothing
                but the sums from the earlier ones.
        """
        graph = self.graph
        results = [tensor.name for tensor in graph.outputs]
        if self._is_as_traced and not any(map(_is_colocated, self._nodes.values())):
            return [Stage(graph, [tensor.name for tensor in graph.inputs], results)]
        ends = [*results, *(op.name for op in graph.control_outputs)]
        rounds = [*self._rounds(ends), []]
        bodies, done = [], set(self._given)
        for some in rounds:
            bodies.append(self._ancestors([one.sent.name for one in some] or ends, known=done))
            if not recomputes:
                # Constants are repeated, so that TensorFlow and XLA still see their values.
                done |= {name for name in bodies[-1] if self._nodes[name].op != "Const"}
        handed_on = {name for body in bodies for name in self._inputs_of(body)}
        stages = []
        for body, some in zip(bodies, rounds, strict=True):
            outputs = [one.sent.name for one in some] or results
            outputs += sorted(name for name in handed_on if _op_name(name) in body)
            effects = [op.name for op in graph.control_outputs if op.name in body]
            stages.append(self._stage(body, outputs, effects, some))
        return stages

    def _stage(
        self,
        body: set[str],
        outputs: list[str],
        effects: Sequence[str],
        all_reduces: Sequence[AllReduce],
    ) -> Stage:
        inputs = self._inputs_of(body)
        renamed = {name: f"stage_input_{number}" for number, name in enumerate(inputs)}
        part = tf.compat.v1.GraphDef(versions=self.definition.versions)
        for name, new_name in renamed.items():
            tensor = self.graph.get_tensor_by_name(name)
            node = part.node.add(name=new_name, op="Placeholder")
            node.attr["dtype"].type = tensor.dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
        for name in sorted(body):
            node = part.node.add()
            node.CopyFrom(self._nodes[name])
            if _is_colocated(node):
                del node.attr["_class"]
                node.device = ""
            kept = (i for i in self._nodes[name].input if not i.startswith("^") or i[1:] in body)
            node.input[:] = [renamed.get(_tensor_name(i), i) for i in kept]
        names = [f"{name}:0" for name in renamed.values()]
        graph = graphs.graph_from(part, self.graph, names, outputs, effects)
        return Stage(graph, inputs, outputs, all_reduces)

    def _ancestors(self, names: Iterable[str], known: Container[str] = ()) -> set[str]:
        """Returns the ops that these ops or tensors need, their own included, up to all-reduces."""
        found: set[str] = set()
        waiting = list(map(_op_name, names))
        while waiting:
            name = waiting.pop()
            if name not in found and name not in known:
                found.add(name)
                waiting += map(_op_name, self._nodes[name].input)
        return found

    def _rounds(self, ends: Sequence[str]) -> list[list[AllReduce]]:
        """Groups the all-reduces that `ends` need by how many others must come before each."""
        inputs: dict[str, list[str]] = {}
        waiting = list(map(_op_name, ends)) if self._all_reduces else []
        while waiting:
            if (name := waiting.pop()) not in inputs:
                one = self._all_reduces.get(name)
                edges = [one.sent.name] if one else self._nodes[name].input
                inputs[name] = list(map(_op_name, edges))
                waiting += inputs[name]
        depths: dict[str, int] = {}
        for name in graphlib.TopologicalSorter(inputs).static_order():
            before = max(map(depths.__getitem__, inputs[name]), default=0)
            depths[name] = before + (name in self._all_reduces)
        rounds: dict[int, list[AllReduce]] = {}
        for name, one in self._all_reduces.items():
            if name in depths:
                rounds.setdefault(depths[name], []).append(one)
        return [rounds[depth] for depth in sorted(rounds)]

    def _inputs_of(self, body: set[str]) -> list[str]:
        edges = (i for name in body for i in self._nodes[name].input if not i.startswith("^"))
        return sorted({_tensor_name(i) for i in edges if _op_name(i) not in body})


def _is_colocated(node: tf.compat.v1.NodeDef) -> bool:
    """Such an op is tied to the device of the first replica's variable."""
    return "_class" in node.attr


def _op_name(name: str) -> str:
    return name.lstrip("^").partition(":")[0]


def _tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"
