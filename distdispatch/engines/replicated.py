"""One device's code, traced once and then called on every device with that device's variables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch, Specs
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.stages import Wiring
from distdispatch.engines.tracing import Trace, tensors_in

Arguments: TypeAlias = Sequence[Batch]
# Takes a list of tensors for each replica in this process, and returns their sums for each.
AllSum: TypeAlias = Callable[[list[list[tf.Tensor]]], Sequence[Sequence[tf.Tensor]]]

# TensorFlow copies a called function into its caller, and optimizes all the copies together. That
# makes steps a little faster, and is worth the slower start up to so many copies or ops in them.
_MOST_COPIES, _MOST_COPIED_OPS = 2, 2000


def trace_as_one_device(
    function: Callable[..., Batch], specs: Sequence[Specs], *, for_xla: bool = False
) -> Trace:
    """Traces `function` with no strategy in sight, on the first copy of each variable."""

    def alone(*arguments: Batch) -> Batch:
        with graphs.as_one_device():
            return function(*arguments)

    with graphs.at_top_level():
        return Trace(alone, tuple(specs), jit_compile=for_xla)


class Replicated:
    """Adds calls of a trace from `trace_as_one_device` to the graph being traced.

    Args:
        wiring: Where the trace has all-reduces, or has been edited.
        jit_compile: Whether XLA compiles it, where it can.
        recomputes: Whether each stage starts afresh, for `stage_on`.
        frees_inputs: Whether it is always copied into its caller. A call keeps its inputs alive.
        stand_ins: Pairs of a variable that the trace uses, and one to use in its place.
    """

    def __init__(
        self,
        replicas: Replicas,
        trace: Trace,
        wiring: Wiring | None = None,
        *,
        jit_compile: bool = False,
        recomputes: bool = False,
        frees_inputs: bool = False,
        stand_ins: Sequence[tuple[tf.Variable, tf.Variable]] = (),
    ) -> None:
        self._replicas, self._trace, self._graph = replicas, trace, trace.concrete.graph
        self._stand_ins = {id(scopes.copies(old)[0].handle): new for old, new in stand_ins}
        wiring = wiring or Wiring(self._graph)
        self.stages = wiring.stages(recomputes)
        # The lists that a loop keeps for its gradient cannot leave XLA code.
        handed_on = (tensor for stage in self.stages[:-1] for tensor in stage.graph.outputs)
        self.is_compiled = jit_compile and not any(t.dtype == tf.variant for t in handed_on)
        devices, nodes = len(replicas.ids), wiring.definition.node
        # Grappler takes minutes over copies of stages that hand one another many tensors.
        is_dear = devices > _MOST_COPIES or (len(self.stages) > 1 and not recomputes)
        is_large = is_dear and not frees_inputs and len(nodes) * devices > _MOST_COPIED_OPS
        function = functools.partial(
            graphs.Function,
            is_compiled=self.is_compiled,
            stays_apart=is_large,
            is_optimized_once=is_large and not _gains_from_its_device(wiring.definition),
        )
        self._functions = [function(stage.graph) for stage in self.stages]

    @staticmethod
    def of(
        replicas: Replicas,
        function: Callable[..., Batch],
        specs: Sequence[Specs],
        *,
        jit_compile: bool = False,
    ) -> "Replicated":
        """Traces `function`, which returns a nest of tensors and waits for no other replica."""
        trace = trace_as_one_device(function, specs, for_xla=jit_compile)
        return Replicated(replicas, trace, jit_compile=jit_compile)

    def on(self, slot: int, *arguments: Batch) -> Batch:
        """Calls it for one replica, on the current device. It must have one stage."""
        return self.stage_on(0, slot, arguments, [])

    def on_all(self, arguments: Sequence[Arguments], all_sum: AllSum | None = None) -> list[Batch]:
        """Calls it for the first replicas in this process, each on its device, stage by stage."""
        values = [self._inputs(slot, mine) for slot, mine in enumerate(arguments)]
        for number, stage in enumerate(self.stages):
            for slot, mine in enumerate(values):
                with self._replicas.on(slot):
                    self._run(number, mine)
            if stage.all_reduces:
                assert all_sum is not None
                sent = [[mine[one.sent.name] for one in stage.all_reduces] for mine in values]
                names = [one.received.name for one in stage.all_reduces]
                for mine, received in zip(values, all_sum(sent), strict=True):
                    mine.update(zip(names, received, strict=True))
        return list(map(self._result, values))

    def stage_on(
        self, number: int, slot: int, arguments: Arguments, received: Sequence[tf.Tensor]
    ) -> Batch:
        """Calls a stage that starts afresh, given the sums that all earlier ones asked for.

        Returns what it sends, or after the last stage the function's result.
        """
        earlier = [one.received.name for stage in self.stages[:number] for one in stage.all_reduces]
        values = self._inputs(slot, arguments) | dict(zip(earlier, received, strict=True))
        self._run(number, values)
        sent = [values[one.sent.name] for one in self.stages[number].all_reduces]
        return sent or self._result(values)

    def _run(self, number: int, values: dict[str, tf.Tensor]) -> None:
        """Adds a stage's outputs to `values`, which holds tensors by their names in the trace."""
        stage = self.stages[number]
        outputs = self._functions[number]([values[name] for name in stage.inputs])
        for name, tensor in zip(stage.outputs, outputs, strict=True):
            tensor.set_shape(self._graph.get_tensor_by_name(name).shape)
            values[name] = tensor

    def _result(self, values: Mapping[str, tf.Tensor]) -> Batch:
        return self._trace.as_output([values[tensor.name] for tensor in self._graph.outputs])

    def _inputs(self, slot: int, arguments: Arguments) -> dict[str, tf.Tensor]:
        given = tensors_in(arguments)
        given += (self._own(capture, slot) for capture in self._trace.concrete.captured_inputs)
        return {one.name: value for one, value in zip(self._graph.inputs, given, strict=True)}

    def _own(self, capture: tf.Tensor, slot: int) -> tf.Tensor:
        """Swaps the handle of a variable's first copy for that of this replica's."""
        variable = self._stand_ins.get(id(capture))
        if variable is None:
            variable = mirrored_on(self._replicas, capture)
        return capture if variable is None else self._replicas.component(variable, slot).handle


def mirrored_on(replicas: Replicas, handle: tf.Tensor) -> tf.Variable | None:
    """Returns the variable that has a copy on each replica, given its first copy's handle."""
    variable = graphs.mirrored_variable(handle)
    if variable is None or scopes.copies(variable)[0].handle is not handle:
        return None
    return variable if variable.distribute_strategy is replicas.strategy else None


def _gains_from_its_device(graph: tf.compat.v1.GraphDef) -> bool:
    """Whether Grappler rewrites it much once it knows the device: layouts, or half precision."""
    options = tf.config.optimizer.get_experimental_options()
    halves = any(on for name, on in options.items() if name.startswith("auto_mixed_precision"))
    called = (node for function in graph.library.function for node in function.node_def)
    return halves or any("Conv" in node.op for node in (*graph.node, *called))
