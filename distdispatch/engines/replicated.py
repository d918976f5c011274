"""One replica's code, traced once and then called on every device with that device's variables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import randomness, scopes
from distdispatch.devices.batches import Batch, Specs
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.meetings import Host, LiveMeetings, MarkedMeetings, Meetings
from distdispatch.engines.tracing import Trace, tensors_in
from distdispatch.engines.wiring import Stage, Wiring

_Facts = TypeVar("_Facts")
# Takes the replica's place in this process and the arguments. Returns a nest of tensors, and what
# else the caller wants to know of the trace.
ReplicaCode: TypeAlias = Callable[..., tuple[Batch, _Facts]]
Arguments: TypeAlias = Sequence[Batch]

# TensorFlow copies a called function into its caller, and optimizes all the copies together. That
# makes steps a little faster, and is worth the slower start up to so many copies or ops in them.
_MOST_COPIES, _MOST_COPIED_OPS = 2, 2000


class Recording(Generic[_Facts]):
    """A trace of `code` as one replica runs it.

    Attributes:
        facts: What `code` returned beside its tensors.
        meetings: Where it needed the other replicas.
    """

    facts: _Facts
    meetings: Meetings
    graph: tf.Graph

    def __init__(
        self,
        replicas: Replicas,
        code: ReplicaCode[_Facts],
        specs: Sequence[Specs],
        *,
        for_xla: bool = False,
        follows: "Recording[_Facts] | None" = None,
    ) -> None:
        self.replicas, self.code, self.specs, self.for_xla = replicas, code, specs, for_xla
        self.slot: int = follows.slot + 1 if follows else 0
        self._first_seed = graphs.seeds_handed_out(follows.graph) if follows else 0
        with graphs.at_top_level():
            signature = (tf.TensorSpec([], tf.int32), *specs)
            self.trace = Trace(self._record, signature, jit_compile=for_xla)
        self.graph = self.trace.concrete.graph

    @functools.cached_property
    def wiring(self) -> Wiring:
        return Wiring(self.graph, self.meetings.held)

    @functools.cached_property
    def captures(self) -> dict[str, tf.Tensor]:
        """The handles and constants that the graph has captured, by their names in it."""
        captured = self.trace.concrete.captured_inputs
        names = [tensor.name for tensor in self.graph.inputs]
        return dict(zip(names[len(names) - len(captured) :], captured, strict=True))

    @property
    def serves_all(self) -> bool:
        """Whether other replicas can run this trace: it names no device and holds no seed."""
        home = tf.DeviceSpec.from_string(self.replicas.devices[self.slot] or "")

        def is_tied(node: tf.compat.v1.NodeDef) -> bool:
            if node.device:
                device = tf.DeviceSpec.from_string(node.device)
                if (device.device_type, device.device_index) == (
                    home.device_type,
                    home.device_index,
                ):
                    return True
            return randomness.is_seeded(node)

        return self.replicas.count == 1 or not any(map(is_tied, self.wiring.every_node))

    def _record(self, replica: tf.Tensor, *arguments: Batch) -> Batch:
        replicas, strategy = self.replicas, self.replicas.strategy
        graphs.skip_seeds(tf.compat.v1.get_default_graph(), self._first_seed)
        self.meetings = MarkedMeetings(replicas, self.slot, tensors_in((replica, arguments)))
        with (
            strategy.scope(),
            graphs.LoneReplica(strategy, replicas.ids[self.slot], replica, self.meetings),
            self.meetings.in_use(),
        ):
            outputs, self.facts = self.code(self.slot, *arguments)
        return outputs


class Replicated:
    """Adds calls of a recording to the graph being traced.

    A recording that cannot serve all replicas is repeated for each. One that calls `merge_call`
    is traced again under `strategy.run` at every call.

    Args:
        jit_compile: Whether XLA compiles it, where it can.
        stand_ins: Pairs of a variable that the recording uses, and one to use in its place.
    """

    def __init__(
        self,
        recording: Recording[_Facts],
        *,
        jit_compile: bool = False,
        stand_ins: Sequence[tuple[tf.Variable, tf.Variable]] = (),
    ) -> None:
        self._replicas = replicas = recording.replicas
        self._code = recording.code
        self.needs_real_replicas = recording.meetings.has_merged and replicas.is_distributed
        self.meets = self.needs_real_replicas or bool(recording.meetings.held)
        self.is_compiled = False
        if self.needs_real_replicas:
            return
        recordings = [recording]
        while len(recordings) < len(replicas.ids) and not recording.serves_all:
            last = recordings[-1]
            recordings.append(
                Recording(replicas, last.code, last.specs, for_xla=last.for_xla, follows=last)
            )
        programs = [_Program(one, jit_compile) for one in recordings]
        self.is_compiled = programs[0].is_compiled
        self._programs = programs * (len(replicas.ids) // len(programs))
        self._stand_ins = {
            id(copy.handle): stand_in
            for variable, stand_in in stand_ins
            for copy in scopes.copies(variable)
        }

    @staticmethod
    def of(
        replicas: Replicas,
        function: Callable[..., Batch],
        specs: Sequence[Specs],
        *,
        jit_compile: bool = False,
    ) -> "Replicated":
        """Traces `function(slot, *arguments)`, which returns a nest of tensors."""

        def code(slot: int, *arguments: Batch) -> tuple[Batch, None]:
            return function(slot, *arguments), None

        recording = Recording(replicas, code, specs, for_xla=jit_compile)
        return Replicated(recording, jit_compile=jit_compile)

    def on(self, slot: int, *arguments: Batch) -> Batch:
        """Calls it for one replica, on the current device. Its replicas must not meet."""
        program = self._programs[slot]
        values = self._inputs(slot, arguments)
        program.run_stage(0, values)
        return program.result(values)

    def on_all(self, arguments: Sequence[Arguments], host: Host | None = None) -> list[Batch]:
        """Calls it for each replica in this process, on its device. `host` holds the meetings."""
        replicas = self._replicas
        if self.needs_real_replicas:
            assert host is not None
            return replicas.run(lambda slot: self._run_live(host, slot, arguments[slot]))
        values = []
        for slot, mine in enumerate(arguments):
            with replicas.on(slot):
                values.append(self._inputs(slot, mine))
        for stage in range(len(self._programs[0].stages)):
            for slot, program in enumerate(self._programs):
                with replicas.on(slot):
                    program.run_stage(stage, values[slot])
            if host is not None:
                self._meet(stage, values, host)
        return [program.result(mine) for program, mine in zip(self._programs, values, strict=True)]

    def _meet(self, stage: int, values: Sequence[dict[str, tf.Tensor]], host: Host) -> None:
        held = self._programs[0].recording.meetings.held
        for alike in zip(*(p.stages[stage].meetings for p in self._programs), strict=True):
            sent = [mine[meeting.sent.name] for mine, meeting in zip(values, alike, strict=True)]
            origin = held.index(alike[0].origin) if alike[0].origin else None
            received = host.hold(held.index(alike[0]), alike[0].kind, sent, origin)
            for mine, meeting, tensor in zip(values, alike, received, strict=True):
                mine[meeting.received.name] = tensor

    def _run_live(self, host: Host, slot: int, arguments: Arguments) -> Batch:
        with LiveMeetings(host, slot, tensors_in(arguments)).in_use():
            return self._code(slot, *arguments)[0]

    def _inputs(self, slot: int, arguments: Arguments) -> dict[str, tf.Tensor]:
        recording = self._programs[slot].recording
        given = [tf.constant(self._replicas.ids[slot]), *tensors_in(arguments)]
        given += (self._own(c, slot) for c in recording.trace.concrete.captured_inputs)
        return {one.name: value for one, value in zip(recording.graph.inputs, given, strict=True)}

    def _own(self, capture: tf.Tensor, slot: int) -> tf.Tensor:
        """Swaps the handle of a variable's first copy for that of this replica's."""
        variable = self._stand_ins.get(id(capture))
        if variable is None:
            variable = graphs.mirrored_variable(capture)
            if variable is None or scopes.copies(variable)[0].handle is not capture:
                return capture
            if variable.distribute_strategy is not self._replicas.strategy:
                return capture
        return self._replicas.component(variable, slot).handle


class _Program:
    """The stages of a recording as functions."""

    def __init__(self, recording: Recording[_Facts], jit_compile: bool) -> None:
        self.recording = recording
        self.stages: list[Stage] = recording.wiring.stages()
        # The lists that a loop keeps for its gradient cannot leave XLA code.
        handed_on = (tensor for stage in self.stages[:-1] for tensor in stage.graph.outputs)
        self.is_compiled = jit_compile and not any(t.dtype == tf.variant for t in handed_on)
        devices = len(recording.replicas.ids)
        is_large = (
            devices > _MOST_COPIES and len(recording.wiring.nodes) * devices > _MOST_COPIED_OPS
        )
        function = functools.partial(
            graphs.Function,
            is_compiled=self.is_compiled,
            stays_apart=is_large,
            is_optimized_once=is_large and not _gains_from_its_device(recording.wiring),
        )
        self._functions = [function(stage.graph) for stage in self.stages]

    def run_stage(self, number: int, values: dict[str, tf.Tensor]) -> None:
        """Adds a stage's outputs to `values`, which holds tensors by their recorded names."""
        stage = self.stages[number]
        outputs = self._functions[number]([values[name] for name in stage.inputs])
        for name, tensor in zip(stage.outputs, outputs, strict=True):
            tensor.set_shape(self.recording.graph.get_tensor_by_name(name).shape)
            values[name] = tensor

    def result(self, values: Mapping[str, tf.Tensor]) -> Batch:
        outputs = self.recording.graph.outputs
        return self.recording.trace.as_output([values[tensor.name] for tensor in outputs])


def _gains_from_its_device(wiring: Wiring) -> bool:
    """Whether Grappler rewrites it much once it knows the device: layouts, or half precision."""
    options = tf.config.optimizer.get_experimental_options()
    halves = any(on for name, on in options.items() if name.startswith("auto_mixed_precision"))
    return halves or any("Conv" in node.op for node in wiring.every_node)
