"""Which ops of a traced graph depend on which, and parts of it as graphs of their own."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Sequence

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.engines.meetings import Meeting


@dataclasses.dataclass(frozen=True)
class Stage:
    """A part of a graph. `inputs` and `outputs` are names of tensors in the whole.

    Attributes:
        meetings: Those that take place after it.
    """

    graph: tf.Graph
    inputs: list[str]
    outputs: list[str]
    meetings: Sequence[Meeting] = ()


class Wiring:
    """A function's graph, in which each meeting is a placeholder for what is received."""

    def __init__(self, graph: tf.Graph, meetings: Sequence[Meeting]) -> None:
        self.graph = graph
        self.definition = graph.as_graph_def()
        by_name = {node.name: node for node in self.definition.node}
        # In the order of their making, in which every op but the results follows its inputs.
        self.nodes = {op.name: by_name[op.name] for op in graph.get_operations()}
        self.meetings = {meeting.received.op.name: meeting for meeting in meetings}
        self._given = {tensor.op.name for tensor in graph.inputs} | set(self.meetings)

    @functools.cached_property
    def every_node(self) -> list[tf.compat.v1.NodeDef]:
        """The graph's nodes, and those of the functions that it calls."""
        functions = self.definition.library.function
        return [*self.definition.node, *(node for f in functions for node in f.node_def)]

    def ancestors(
        self, names: Iterable[str], *, known: Container[str] = (), data_only: bool = False
    ) -> set[str]:
        """Returns the ops that these ops or tensors need, their own included, up to meetings."""
        found: set[str] = set()
        waiting = list(map(_op_name, names))
        while waiting:
            name = waiting.pop()
            if name not in found and name not in known:
                found.add(name)
                inputs = self.nodes[name].input
                waiting += (_op_name(i) for i in inputs if not (data_only and i.startswith("^")))
        return found

    def stages(self) -> list[Stage]:
        """Cuts the graph at its meetings. Each op runs as late as it can, and unused ones never."""
        graph = self.graph
        results = [tensor.name for tensor in graph.outputs]
        if not self.meetings:
            return [Stage(graph, [tensor.name for tensor in graph.inputs], results)]
        ends = [*results, *(op.name for op in graph.control_outputs)]
        rounds = [*self._rounds(ends), []]
        bodies, done = [], set(self._given)
        for meetings in rounds:
            body = self.ancestors([m.sent.name for m in meetings] or ends, known=done)
            # Constants are repeated, so that TensorFlow and XLA still see their values.
            done |= {name for name in body if self.nodes[name].op != "Const"}
            bodies.append(body)
        wanted = {*results, *(meeting.sent.name for some in rounds for meeting in some)}
        wanted.update(name for body in bodies for name in self._inputs_of(body))
        stages = []
        for body, meetings in zip(bodies, rounds, strict=True):
            outputs = sorted(name for name in wanted if _op_name(name) in body)
            effects = [op.name for op in graph.control_outputs if op.name in body]
            stage = self.part(body, outputs, effects)
            stages.append(dataclasses.replace(stage, meetings=meetings))
        return stages

    def part(self, body: set[str], outputs: Sequence[str], effects: Sequence[str] = ()) -> Stage:
        """Returns these ops as a graph that takes what they need from the others."""
        body = body - self._given
        inputs = self._inputs_of(body)
        renamed = {name: f"stage_input_{number}" for number, name in enumerate(inputs)}
        part = tf.compat.v1.GraphDef(versions=self.definition.versions)
        for name, new_name in renamed.items():
            tensor = self.graph.get_tensor_by_name(name)
            node = part.node.add(name=new_name, op="Placeholder")
            node.attr["dtype"].type = tensor.dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
        for original in (node for name, node in self.nodes.items() if name in body):
            node = part.node.add()
            node.CopyFrom(original)
            node.attr.pop("_class", None)  # It names an op to share a device with.
            kept = (i for i in original.input if not i.startswith("^") or i[1:] in body)
            node.input[:] = [renamed.get(_tensor_name(i), i) for i in kept]
        names = [f"{name}:0" for name in renamed.values()]
        graph = graphs.graph_from(part, self.graph, names, outputs, effects)
        return Stage(graph, inputs, list(outputs))

    def _rounds(self, ends: Sequence[str]) -> list[list[Meeting]]:
        """Groups the meetings that `ends` need by how many others must come before each."""
        depths: dict[str, int] = {}
        for name, node in self.nodes.items():
            if name in self.meetings:
                depths[name] = depths[self.meetings[name].sent.op.name] + 1
                if origin := self.meetings[name].origin:
                    depths[name] = max(depths[name], depths[origin.received.op.name] + 1)
            else:
                depths[name] = max((depths.get(_op_name(i), 0) for i in node.input), default=0)
        needed = self.ancestors(ends)
        for name, meeting in reversed(self.meetings.items()):
            if name in needed:
                before = [meeting.sent, *([meeting.origin.received] if meeting.origin else [])]
                needed |= self.ancestors([tensor.name for tensor in before], known=needed)
        rounds: dict[int, list[Meeting]] = {}
        for name, meeting in self.meetings.items():
            if name in needed:
                rounds.setdefault(depths[name], []).append(meeting)
        return [rounds[depth] for depth in sorted(rounds)]

    def _inputs_of(self, body: set[str]) -> list[str]:
        edges = (i for name in body for i in self.nodes[name].input if not i.startswith("^"))
        return sorted({_tensor_name(i) for i in edges if _op_name(i) not in body})


def _op_name(name: str) -> str:
    return name.lstrip("^").partition(":")[0]


def _tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"
