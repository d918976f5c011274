"""An entry in one mode: its programs, one for each kind of batch, and its metrics."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import batches, randomness
from distdispatch.devices.batches import Batch, LocalBatches, Specs
from distdispatch.engines.tracing import BySignature, blame_entry, specs_of, tracing_lock, widened
from distdispatch.step import outcome, shards
from distdispatch.step.backward import Pass
from distdispatch.step.context import Context
from distdispatch.step.cut import draws
from distdispatch.step.cut.kinds import NotRowByRow
from distdispatch.step.metrics import MetricStore
from distdispatch.step.program import Program
from distdispatch.step.shards import Shards
from distdispatch.step.tasks import Mode, Task, identities

_MOST_TRACES, _MOST_COMPILATIONS = 4, 16
UNCUT = "runs uncut on one device, and gains no speed from the others"
_DECLARE = "If it does treat each row by itself, say so with dd.per_row on its layer or function."


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """An entry's program for batches of these specs."""

    entry: "Entry"
    specs: Specs
    program: Program


@dataclasses.dataclass(frozen=True)
class Work:
    """One pick: a batch and its program.

    Attributes:
        batch: A global batch, which may be flat outside a graph, or `Shards`.
        micro_batches: Into how many parts each shard is split.
        is_largest: Whether its entry has had no batch as large, so that it may not fit.
    """

    variant: Variant
    batch: Batch
    micro_batches: int = 1
    is_largest: bool = False


class Entry:
    """Traces an entry when a new kind of batch comes, and decides how its batches are cut."""

    def __init__(self, task: Task, mode: Mode, context: Context) -> None:
        self.task, self.mode, self._context = task, mode, context
        self.micro_batch = context.options.micro_batch_of(task.name)
        self.variants: list[Variant] = []
        self._varied = BySignature(lambda signature: self._variant(signature[0]))
        self._stated: Variant | None = None
        self._metrics: MetricStore | None = None
        self._spare_row: Batch = None
        self._largest: list[int] = []
        # An own train_step writes all the weights, of which there is no room for a copy.
        self._can_be_undone = mode is Mode.TRAIN and not task.runs_own_step()
        self._shapes: dict[tuple[tf.TensorShape, ...], Specs] = {}

    def work(self, batch: Batch, stated: Specs = None) -> Work:
        """Takes a batch, or its flat tensors if its source has `stated` their specs."""
        if isinstance(batch, LocalBatches):
            return self._local_work(batch)
        variant = self._varied.find(batch) if stated is None else self.stated(stated)
        if variant.program.is_compiled:
            self._count_shapes(batch)
        rows = int(shards.rows_of(batch)) if self.micro_batch else 0
        parts = self._micro_batches(math.ceil(rows / self._context.replicas.count))
        writes = bool(variant.program.layout.written)
        return Work(variant, batch, parts, writes and self._is_largest(batch))

    def _is_largest(self, batch: Batch) -> bool:
        """Whether a batch is the first, or exceeds the largest so far along some axis."""
        if not self._can_be_undone:
            return False
        sizes = [
            size or 0 for leaf in tf.nest.flatten(batch) if leaf is not None for size in leaf.shape
        ]
        if len(sizes) == len(self._largest) and all(map(operator.le, sizes, self._largest)):
            return False
        self._largest = sizes
        return True

    def stated(self, specs: Specs) -> Variant:
        """For a source that states its shapes, whose batches need no looking at."""
        self._stated = self._stated or self._variant(specs)
        return self._stated

    def expect(self, specs: Specs) -> None:
        """Traces before the first batch, given the specs of one."""
        if isinstance(specs, LocalBatches):
            row = tf.TensorSpec([], tf.int32)
            specs = Shards(list(specs), [row] * len(specs), row)
        if not self.variants:
            self._varied.add(specs)

    def summarise(self, outcomes: Sequence[np.ndarray]) -> outcome.Summary:
        """Returns the metrics of the steps that gave `outcomes`, and starts afresh."""
        assert self._metrics is not None
        scalars = self.variants[0].program.layout.scalars
        return outcome.summarise(scalars, outcomes, self._metrics)

    def forget_metrics(self) -> None:
        """Clears what an interrupted loop has left."""
        if self._metrics is not None:
            self._metrics.forget()

    @contextlib.contextmanager
    def _announced(self) -> Iterator[None]:
        """Says that this entry is being traced."""
        self._context.on_trace(self.task.name)
        try:
            yield
        finally:
            self._context.on_trace(None)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this entry on an exception."""
        try:
            yield
        except Exception as error:
            self.blame(error)
            raise

    def blame(self, error: Exception) -> None:
        blame_entry(error, self.task.name, self._context.options.jit_compile)

    def _local_work(self, parts: LocalBatches) -> Work:
        with batches.on_host():
            if int(shards.rows_of(parts[0])):
                self._spare_row = batches.take_rows(parts[0], 0, 1)
            local = shards.of_local(parts, self._spare_row, self._context.collectives)
        variant = self._varied.find(local.shards)
        program = variant.program
        if not local.are_alike and (program.layout.needs_alike_shards or not program.is_cut):
            raise ValueError(
                f"The shards of entry {self.task.name!r} are not padded alike, and it needs them "
                "side by side as one batch. Pad them to one length."
            )
        if program.is_cut or len(parts) == 1:
            return Work(
                variant, local.shards, self._micro_batches(local.most_rows), self._is_largest(parts)
            )
        with batches.on_host():
            whole = shards.cut(batches.joined(parts), self._context.replicas, is_cut=False)
        return Work(self._varied.find(whole), whole)

    def _micro_batches(self, rows: int) -> int:
        return max(math.ceil(rows / self.micro_batch), 1) if self.micro_batch else 1

    def _variant(self, specs: Specs) -> Variant:
        merge = functools.partial(tf.nest.map_structure, widened)
        of_shard = functools.reduce(merge, specs.parts) if isinstance(specs, Shards) else specs
        variables = len(self.task.variables)
        with tracing_lock, graphs.at_top_level(), self._announced(), self.blamed():
            program = self._program(of_shard, is_sharded=isinstance(specs, Shards))
        if len(self.task.variables) != variables:
            raise ValueError(
                f"Entry {self.task.name!r} made new variables in its first step, too late for "
                "optimizers and checkpoints. Call the model once before making the Trainer."
            )
        self.variants.append(Variant(self, specs, program))
        if len(self.variants) == _MOST_TRACES + 1:
            remedy = "Give all its batches one structure, rank and dtype."
            self._warn_of_changes(
                "is traced again and again", self.variants[-2].specs, specs, remedy
            )
        return self.variants[-1]

    def _program(self, specs: Specs, is_sharded: bool) -> Program:
        """Takes the first way that is exact: on shards, else uncut.

        The batch size is left open on any number of devices, since some layers draw or compute
        otherwise where they know it. Only a model that needs it gets it.
        """
        replicas, any_rows = self._context.replicas, batches.with_any_rows(specs)
        wants_cut = replicas.count > 1 or self.micro_batch is not None
        cause, remedy = "it has its own train_step", _DECLARE.replace("its layer or function", "it")
        try:
            try:
                if wants_cut and not (self.mode is Mode.TRAIN and self.task.updates_unseen):
                    return self._traced(any_rows, is_cut=True)
            except NotRowByRow as error:
                cause, remedy = str(error), _DECLARE
            program = self._traced(any_rows, is_cut=False)
        except Exception as error:
            if specs == any_rows:
                raise
            cause = f"it cannot be traced for any batch size ({type(error).__name__})"
            remedy = "Take the batch size from keras.ops.shape."
            program = self._traced(specs, is_cut=False)
        if not wants_cut:
            return program
        if self.micro_batch is not None:
            raise ValueError(
                f"Entry {self.task.name!r} cannot be split into micro-batches: {cause}. {remedy}"
            )
        if is_sharded and replicas.in_cluster:
            raise ValueError(
                f"Entry {self.task.name!r} needs the whole batch on one device, and each worker "
                f"reads its own shards: {cause}. {remedy} Or give all workers the same source."
            )
        self._context.warn_once(self.task.name, UNCUT, f"{cause}. {remedy}")
        return program

    def _traced(self, specs: Specs, is_cut: bool) -> Program:
        task, context, for_xla = self.task, self._context, self._uses_xla()
        trackers = self._trackers()
        traced = Pass(task, self.mode, context, specs, is_cut, for_xla)
        if trackers != self._trackers():  # The first trace made them, so trace again to reset them.
            traced = Pass(task, self.mode, context, specs, is_cut, for_xla)
        self._check(traced)
        self._metrics = self._metrics or MetricStore(task.metrics, context.replicas)
        self._metrics.joins |= traced.layout.metric_joins
        program = Program(traced, context, self._metrics, self.micro_batch is not None, for_xla)
        if context.options.is_saved and self.mode is Mode.TRAIN:
            task.outside.watch(traced.layout.used)
        ops = draws.op_types(traced.trace.concrete.graph)
        if for_xla and not program.is_compiled:
            if not ops.isdisjoint(draws.SHAPED):  # XLA draws other numbers than TensorFlow.
                raise NotRowByRow("XLA cannot compile its loop on shards that wait midway")
            self._warn_uncompiled("it has both a loop and a loss on the whole batch")
        return program

    def _require_saved_draws(self, traced: Pass) -> None:
        """Refuses the random ops that `draws` cannot replace, in a run that may be resumed."""
        if not (self._context.options.is_saved and self.mode is Mode.TRAIN):
            return
        ops = draws.op_types(traced.trace.concrete.graph) - draws.STATEFUL.keys()
        for op in sorted(filter(randomness.is_stateful_random, ops)):
            remedy = "Use its stateless_ form, with a seed from tf.random.uniform."
            if op.endswith("CandidateSampler"):
                remedy = "Draw with tf.random.categorical, and give a sampled loss sampled_values."
            raise ValueError(
                f"Entry {self.task.name!r} draws with {op}, whose state no checkpoint can hold, so "
                f"a resumed run would repeat its first draws. {remedy}"
            )

    def _trackers(self) -> object:
        is_own = self.task.runs_own_step(self.mode)
        return identities(self.task.trackers) if is_own else None

    def _uses_xla(self) -> bool:
        if not self._context.options.jit_compile:
            return False
        if names := [layer.name for layer in self.task.layers if not layer.supports_jit]:
            self._warn_uncompiled(f"XLA does not support its layer {names[0]!r}")
        elif self.task.runs_own_step(self.mode):
            self._warn_uncompiled(f"it runs its own {self.mode.value}")
        else:
            return True
        return False

    def _check(self, traced: Pass) -> None:
        name, layout = self.task.name, traced.layout
        if self.variants and (known := self.variants[0].program.layout.scalars) != layout.scalars:
            raise ValueError(
                f"Entry {name!r} reports {layout.scalars} for one kind of batch and {known} for "
                "another. Report the same names for all."
            )
        self._require_saved_draws(traced)
        if self.micro_batch is not None and layout.waits_midway:
            raise NotRowByRow(f"{layout.waits_midway} takes statistics of the whole batch")

    def _count_shapes(self, batch: Batch) -> None:
        shapes = tuple(leaf.shape for leaf in tf.nest.flatten(batch) if leaf is not None)
        if shapes in self._shapes or len(self._shapes) > _MOST_COMPILATIONS:
            return
        self._shapes[shapes] = specs_of(batch)
        if len(self._shapes) > _MOST_COMPILATIONS:
            *_, before, now = self._shapes.values()
            remedy = "Pad its batches to a few lengths, or use jit_compile=False."
            self._warn_of_changes("is compiled by XLA again and again", before, now, remedy)

    def _warn_of_changes(self, news: str, before: Specs, now: Specs, remedy: str) -> None:
        pairs = zip(_described(before), _described(now), strict=False)
        old, new = next(((a, b) for a, b in pairs if a != b), ("one structure", "another"))
        detail = f"its batches keep changing, the last time from {old} to {new}. {remedy}"
        self._context.warn_once(self.task.name, news, detail)

    def _warn_uncompiled(self, reason: str) -> None:
        self._context.warn_once(self.task.name, "is not compiled with XLA", f"{reason}.")


def _described(specs: Specs) -> list[str]:
    leaves = [spec for spec in tf.nest.flatten(specs) if isinstance(spec, tf.TypeSpec)]
    return [f"{spec.dtype.name} of shape {spec.shape}" for spec in leaves]
