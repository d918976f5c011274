"""Traces an entry's forward and backward pass on one shard."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import keras as keras_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices import batches, scopes
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines.replicated import mirrored_on, trace_as_one_device
from distdispatch.engines.stages import Wiring
from distdispatch.engines.tracing import specs_of
from distdispatch.step import metrics, shards
from distdispatch.step.context import Context
from distdispatch.step.cut import draws
from distdispatch.step.cut.kinds import NotRowByRow
from distdispatch.step.cut.partition import Partition, writes_of
from distdispatch.step.cut.place import Place
from distdispatch.step.parts import Gradient, Pack
from distdispatch.step.tasks import Mode, Output, Task, Variable, unique

_ROW = tf.TensorSpec([], tf.int32)


class Contribution(NamedTuple):
    """What one shard adds to a step.

    Attributes:
        sums: The scalars to report as a vector, the predictions, and the next value of each
            variable that the forward pass changes.
    """

    sums: list[tf.Tensor]
    gradients: list[Gradient]


@dataclasses.dataclass
class Layout:
    """What the tensors of a `Contribution` stand for, and what else the trace has shown.

    Attributes:
        predictions: Their specs, in their structure.
        changed: The variables whose next values are among the sums.
        written: All variables with a copy on each device that the pass writes, metrics' included.
        used: The variables that the pass reads or writes, besides the metrics'.
        needs_alike_shards: Whether shards must have the same sizes besides their rows.
        waits_midway: The op after which layers wait for the whole batch's statistics, if any.
        metric_joins: How a batch changes each variable of the metrics.
    """

    scalars: list[str]
    predictions: Specs
    packs: list[Pack] = dataclasses.field(default_factory=list)
    changed: list[tf.Variable] = dataclasses.field(default_factory=list)
    written: list[tf.Variable] = dataclasses.field(default_factory=list)
    used: list[tf.Variable] = dataclasses.field(default_factory=list)
    needs_alike_shards: bool = False
    waits_midway: str | None = None
    metric_joins: dict[int, str | None] = dataclasses.field(default_factory=dict)


class Pass:
    """An entry's pass as a function of a shard, its first row and the whole batch's rows.

    Args:
        is_cut: Whether the shard is a part of the batch. Otherwise it is the whole.

    Raises:
        NotRowByRow: It is to be cut, and cannot be.
    """

    layout: Layout

    def __init__(
        self, task: Task, mode: Mode, context: Context, specs: Specs, is_cut: bool, for_xla: bool
    ) -> None:
        self._task, self._mode, self._context, self.is_cut = task, mode, context, is_cut
        self.trace = trace_as_one_device(self._contribute, [specs, _ROW, _ROW], for_xla=for_xla)
        graph = self.trace.concrete.graph
        definition = graph.as_graph_def()
        if self._draw_arguments:
            draws.Draws(graph, self._cuts, for_xla).rewrite(definition.node, self._draw_arguments)
        self.wiring = Wiring(graph, self._place.all_reduces, definition, bool(self._draw_arguments))

    def _contribute(
        self, shard: Batch, first_row: tf.Tensor, total_rows: tf.Tensor
    ) -> Contribution:
        task, graph = self._task, tf.compat.v1.get_default_graph()
        seed = self._context.seeds.state.value.read_value()
        self._place = place = Place(first_row, tf.maximum(shards.rows_of(shard), 1), total_rows)
        with _as_on_one_device(self._context):
            output = task.forward(shard, self._mode)
        self.layout = Layout(list(output.scalars), specs_of(output.predictions))
        results, changes = _results_of(output), list[tuple[tf.Tensor, tf.Tensor]]()
        variables = self._variables_by_handle()
        in_metrics = _handles_of(task.metrics, variables)
        self.layout.metric_joins = metrics.joins_of(writes_of(graph), in_metrics)
        self._cuts: dict[draws.Path, draws.Cut] = {}
        if self.is_cut:
            _require_mirrored(writes_of(graph), variables)
            partition = Partition(
                tf.nest.flatten(shard), place, _handles_of(task.trackers, variables)
            )
            results, changes, self._cuts = (
                partition.terms(results),
                partition.changes,
                partition.cuts,
            )
            self.layout.waits_midway = partition.waits_midway
            self.layout.needs_alike_shards = place.has_open_width
        objective = None if output.objective is None else results.pop()
        is_trained = objective is not None and self._mode is Mode.TRAIN
        gradients = self._gradients(objective) if is_trained else []
        self._prepare_draws(seed)
        variables = self._variables_by_handle()
        written = unique(handle for op in writes_of(graph) for handle in graphs.written_by(op))
        self.layout.used = _used(graph, [*task.metrics, *task.trackers])
        written = [handle for handle in written if handle.name in variables]
        if not self.is_cut and self._context.replicas.count > 1:
            changes = self._final_values(written, variables)
        self.layout.written = [variables[handle.name] for handle in written]
        self.layout.changed = [variables[handle.name] for handle, _ in changes]
        return Contribution([*results, *(value for _, value in changes)], gradients)

    def _gradients(self, objective: tf.Tensor) -> list[Gradient]:
        task, graph = self._task, tf.compat.v1.get_default_graph()
        variables = task.trainable
        handles = [graph.capture(scopes.copies(variable)[0].handle) for variable in variables]
        gradients = tf.gradients(task.optimizer.scale_loss(objective), handles) if handles else []
        pairs = [(v, g) for v, g in zip(variables, gradients, strict=True) if g is not None]
        if not pairs:
            raise ValueError(
                f"The loss of entry {task.name!r} depends on none of the variables that it "
                "trains. Check `trains`, frozen layers and steps without a gradient."
            )
        one = tf.ones([])
        if (scale := task.optimizer.scale_loss(one)) is not one:
            pairs = [(v, _unscaled(gradient, v, scale)) for v, gradient in pairs]
        is_lone = self._context.options.picks_per_step == 1
        self.layout.packs, packed = self._context.parts.pack(task, pairs, is_lone)
        return packed

    def _prepare_draws(self, seed: tf.Tensor) -> None:
        """Makes the tensors that `Draws` needs, if it has anything to do."""
        graph, place = tf.compat.v1.get_default_graph(), self._place
        is_stateful = not draws.op_types(graph).isdisjoint(draws.STATEFUL)
        self._draw_arguments: list[str] = []
        if is_stateful:
            self._context.seeds.next()
        if is_stateful or self._cuts:
            # Only a draw that needs the seed may read it, since a GPU's host would have to wait.
            seed = tf.cast(seed % (2**31 - 1), tf.int32) if is_stateful else tf.zeros([2], tf.int32)
            tensors = place.start, place.own_rows, place.total_rows, seed
            self._draw_arguments = [tensor.name for tensor in tensors]

    def _variables_by_handle(self) -> dict[str, tf.Variable]:
        """Returns the captured variables that have a copy on each device, or will have."""
        graph, replicas = tf.compat.v1.get_default_graph(), self._context.replicas
        in_metrics = metrics.variables_of(self._task.metrics)
        known = {id(scopes.copies(variable)[0].handle): variable for variable in in_metrics}
        found = {
            inner.name: known.get(id(outer), mirrored_on(replicas, outer))
            for outer, inner in graph.captures
        }
        if replicas.count == 1:
            lone = {id(scopes.copies(v)[0].handle): v for v in graphs.variables_used(graph)}
            found |= {
                i.name: lone[id(o)]
                for o, i in graph.captures
                if found[i.name] is None and id(o) in lone
            }
        return {name: variable for name, variable in found.items() if variable is not None}

    def _final_values(
        self, handles: Sequence[tf.Tensor], variables: dict[str, tf.Variable]
    ) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """What the one device that runs an uncut batch has written, for the other copies."""
        return [
            (handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=variables[handle.name].dtype))
            for handle in handles
        ]


def build_variables(task: Task, context: Context, specs: Specs) -> None:
    """Builds, in the strategy's scope, what Keras builds at a first call: layers and optimizers."""

    def forward(batch: Batch) -> None:
        with _as_on_one_device(context):
            if task.runs_own_step():
                task.forward(batch, Mode.TRAIN)
                return
            # In these scopes Keras drops every write, and makes the variables' values at the end.
            with keras.StatelessScope(initialize_variables=False), keras.SymbolicScope():
                task.forward(batch, Mode.TRAIN)
        with graphs.at_top_level(context.replicas.strategy), keras.StatelessScope():
            pass

    trace_as_one_device(forward, [batches.with_any_rows(specs)])


@contextlib.contextmanager
def _as_on_one_device(context: Context) -> Iterator[None]:
    """Makes the user's code see one replica, and gives what it builds a copy on each device."""

    def create(next_creator: Callable[..., tf.Variable], **settings: object) -> tf.Variable:
        if tf.is_symbolic_tensor(settings.get("initial_value")):
            return next_creator(**settings)
        with graphs.at_top_level(context.replicas.strategy), context.replicas.on(0):
            return tf.Variable(**settings)

    with (
        graphs.counting_one_replica(),
        keras_compat.global_seeds_from(context.seeds),
        tf.variable_creator_scope(create),
    ):
        yield


def _results_of(output: Output) -> list[tf.Tensor]:
    scalars = [tf.cast(value, tf.float32) for value in output.scalars.values()]
    results = [tf.stack(scalars) if scalars else tf.zeros([0])]
    results += (t for t in tf.nest.flatten(output.predictions, True) if t is not None)
    return results if output.objective is None else [*results, output.objective]


def _handles_of(
    some: Sequence[keras.Metric], variables: dict[str, tf.Variable]
) -> dict[str, tf.Variable]:
    state = set(map(id, metrics.variables_of(some)))
    return {handle: variable for handle, variable in variables.items() if id(variable) in state}


def _used(graph: tf.Graph, left_out: Sequence[keras.Metric]) -> list[tf.Variable]:
    state = {id(scopes.copies(variable)[0]) for variable in metrics.variables_of(left_out)}
    return [v for v in graphs.variables_used(graph) if id(scopes.copies(v)[0]) not in state]


def _require_mirrored(writes: Sequence[tf.Operation], variables: dict[str, tf.Variable]) -> None:
    for op in writes:
        if any(handle.name not in variables for handle in graphs.written_by(op)):
            raise NotRowByRow.at(op, "writes a variable that was made outside the strategy's scope")


def _unscaled(gradient: tf.Tensor, variable: Variable, scale: tf.Tensor) -> tf.Tensor:
    if optimizers_compat.takes_its_gradient(variable):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        values = _unscaled(gradient.values, variable, scale)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    # A scale can exceed float16's range, and its inverse cannot.
    return gradient * tf.cast(1 / scale, gradient.dtype)
