"""One step: backward, reduce, combine, update.

Evaluation and prediction take the same path, with no gradients. One pick is a list of one, and a
whole shard is a list of one micro-batch. Where both lists are one long, `run` is traced into one
graph. Otherwise Python runs it, and each stage is a graph of its own, which is traced for one entry
or one part of the variables, and never for a combination of picks.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines import switch
from distdispatch.engines.tracing import Trace, TraceCache, tensors_in
from distdispatch.step import accumulate, outcome, reduce, shards
from distdispatch.step.backward import Contribution
from distdispatch.step.combine import combine
from distdispatch.step.context import Context
from distdispatch.step.entry import Variant, Work
from distdispatch.step.memory import OutOfMemoryError
from distdispatch.step.parts import Bucket, Gradient, Pack, Part, Table, specs_with_any_rows
from distdispatch.step.program import Program
from distdispatch.step.shards import Shards
from distdispatch.step.tasks import unique
from distdispatch.step.update import Updater

Sums = list[list[tf.Tensor]]  # A list for each local replica.
_NUMBER = tf.TensorSpec([], tf.int32)


class Result(NamedTuple):
    """What a step gives, on the first device.

    Attributes:
        tensors: Each pick's outcome, and then the flat predictions.
        gram: The Gram matrix of the picks' gradients, if `combine` needed it.
    """

    tensors: Sequence[tf.Tensor]
    gram: np.ndarray | None = None


class Step:
    """Runs steps, and keeps their graphs. Entries that change need a new one."""

    def __init__(self, context: Context) -> None:
        options = context.options
        self._context, self._replicas = context, context.replicas
        self._traces = TraceCache()
        self._scale = 1 / options.picks_per_step if options.combine == "mean" else 1.0
        self._updater = Updater(context, self._traces, self._scale)
        self._whole_steps: dict[Variant, tuple[Trace | None, Trace]] = {}
        self._zeros: dict[Hashable, list[Contribution]] = {}

    def run(self, works: Sequence[Work], number: int = 0) -> Result:
        """Does step `number`, or adds it to the graph being traced."""
        is_lone, buckets = len(works) == 1, self._buckets(works)
        every = list(buckets.values())
        reports = []
        for work in works:
            with work.variant.entry.blamed():
                rows, sums = self._backward(work, buckets, is_lone)
                # A lone pick's numbers travel with its gradients.
                reports.append((rows, *self._reduce(work, sums, every if is_lone else [])))
        for bucket in () if is_lone else every:
            self._reduce(None, [[] for _ in self._replicas.ids], [bucket])
        gram = combine(every, len(works), number, self._context, self._traces)
        if every:
            given = unique(work.variant.entry.task.optimizer for work in works)
            self._updater.apply(every, given, is_lone)
        outcomes = [
            self._outcome(rows, scalars, [b.squares[0] for b in every if pick in b.picks])
            for pick, (rows, scalars, _) in enumerate(reports)
        ]
        return Result([*outcomes, *reports[0][2]], gram)

    def prepare(self, works: Sequence[Work], number: int = 0) -> Callable[[], Result]:
        """Does what can be done while the step before is running, and returns the rest.

        What it returns raises `OutOfMemoryError` if the step does not fit.
        """
        work, whole = works[0], None
        if len(works) == 1 and not work.variant.entry.micro_batch:
            send, whole = self._whole_step(work.variant)
            inputs = tensors_in(work.batch)
            inputs = list(send.run_flat(inputs)) if send else inputs

        def launch() -> Result:
            before = self.snapshots(works)
            try:
                result = Result(whole.run_flat(inputs)) if whole else self.run(works, number)
            except tf.errors.ResourceExhaustedError as error:
                raise OutOfMemoryError(works, self.undo(works, before)) from error
            except Exception as error:
                if whole:
                    work.variant.entry.blame(error)
                raise
            self.count(bool(work.variant.program.layout.packs))
            return result

        return launch

    def call_in_graph(self, work: Work) -> tf.Tensor:
        """Adds a call of a lone pick's step to the graph being traced, and returns its outcome."""
        with graphs.at_top_level():
            send, whole = self._whole_step(work.variant)
        inputs = tensors_in(self._shards(work.variant, work.batch) if send else work.batch)
        return switch.call_from_host(whole, inputs, self._replicas)[0]

    def snapshots(self, works: Sequence[Work]) -> dict[Program, Sums]:
        """Keeps the seeds and statistics that a step writes, if it is likely not to fit."""
        programs = (work.variant.program for work in works if work.is_largest)
        return {
            program: self._read_state(program) for program in programs if program.layout.written
        }

    def undo(self, works: Sequence[Work], snapshots: dict[Program, Sums]) -> bool:
        """Puts back what a failed step has written. Returns False where that is not possible."""
        programs = [work.variant.program for work in works]
        is_lost = any(program.layout.written and program not in snapshots for program in programs)
        if is_lost or self._replicas.in_cluster or self._updater.gate.has_opened():
            return False
        for program, state in snapshots.items():
            self._write_state(program, state)
        return True

    def count(self, updates: int) -> None:
        """Notes that so many more updates have finished."""
        self._updater.gate.finished += updates

    def gradients(self, work: Work) -> list[tuple[Pack, Gradient]]:
        """Returns a pick's reduced gradients, and changes nothing."""
        buckets, program = self._buckets([work]), work.variant.program
        state = self._read_state(program)
        try:
            _, sums = self._backward(work, buckets, is_lone=False)
            self._reduce(work, sums, list(buckets.values()))
        finally:
            self._write_state(program, state)
        pairs = (zip(b.part.packs, b.tables[0][0], strict=True) for b in buckets.values())
        return [pair for some in pairs for pair in some if not pair[0].takes_maximum]

    def _whole_step(self, variant: Variant) -> tuple[Trace | None, Trace]:
        """Returns the graph that copies a lone pick's shards to their GPUs, and its step's."""
        if variant not in self._whole_steps:
            send = functools.partial(self._sent, variant)
            # CPUs gain nothing from a copy ahead, and a second call would cost a small step dearly.
            sender = Trace(send, (variant.specs,)) if self._replicas.on_gpus else None
            specs = sender.output_specs if sender else variant.specs
            step = Trace(lambda batch: self.run([Work(variant, batch)]).tensors, (specs,))
            self._whole_steps[variant] = sender, step
        return self._whole_steps[variant]

    def _buckets(self, works: Sequence[Work]) -> dict[Hashable, Bucket]:
        buckets: dict[Hashable, Bucket] = {}
        compares = self._context.options.combine not in ("sum", "mean")
        for pick, work in enumerate(works):
            for part, _ in self._routes(work):
                bucket = buckets.setdefault(part.key, Bucket(part))
                bucket.picks.append(pick)
                is_another = work.variant.entry is not works[bucket.picks[0]].variant.entry
                bucket.is_shared |= compares and is_another and not part.packs[0].takes_maximum
        return buckets

    def _routes(self, work: Work) -> list[tuple[Part, list[int]]]:
        variant = work.variant
        return self._context.parts.routes(variant.entry.task, variant.program.layout.packs)

    def _backward(
        self, work: Work, buckets: dict[Hashable, Bucket], is_lone: bool
    ) -> tuple[tf.Tensor, Sums]:
        """Adds a pick's gradients to the buckets. Returns its rows, and each replica's sums."""
        program, routes = work.variant.program, self._routes(work)
        received: Sums = [[] for _ in self._replicas.ids]
        if is_lone and not work.variant.entry.micro_batch:
            cut = self._shards(work.variant, work.batch)
            rows, found = cut.total_rows, program.run(cut, 0, received)
        else:
            rows, found = self._accumulated(work, buckets, received)
        for part, places in routes:
            table = [[mine.gradients[place] for place in places] for mine in found]
            buckets[part.key].tables.append(table)
        return rows, [mine.sums for mine in found]

    def _accumulated(
        self, work: Work, buckets: dict[Hashable, Bucket], received: Sums
    ) -> tuple[tf.Tensor, list[Contribution]]:
        """Goes through the micro-batches, each from the same seeds and state."""
        variant, program, call = work.variant, work.variant.program, self._traces.call
        count, repeats = tf.constant(work.micro_batches), work.micro_batches * program.sweeps > 1
        state = self._read_state(program) if repeats else []
        for sweep in range(program.sweeps):
            is_last = sweep == program.sweeps - 1
            found = self._so_far(work, sweep, buckets if is_last else None)
            add = functools.partial(self._add_micro_batch, variant, sweep)
            specs = functools.partial(self._specs_of_sweep, variant, sweep)
            for index in range(work.micro_batches):
                if sweep or index:
                    self._write_state(program, state)
                arguments = work.batch, tf.constant(index), count, received, found
                rows, found = call(("add", variant, sweep), add, *arguments, specs=specs)
                del arguments  # It holds the last sums, which are as large as the gradients.
            if not is_last:
                sums, all_sum = [mine.sums for mine in found], self._context.collectives.all_sum
                specs = functools.partial(self._specs_of_sums, program, sweep)
                totals = call(("sum", program, sweep), all_sum, sums, specs=specs)
                received = [a + b for a, b in zip(received, totals, strict=True)]
        return rows, found

    def _so_far(
        self, work: Work, sweep: int, buckets: dict[Hashable, Bucket] | None
    ) -> list[Contribution]:
        """Returns zeros, with the gradients of earlier picks where this one adds to them."""
        program = work.variant.program
        if (program, sweep) not in self._zeros:
            self._zeros[program, sweep] = accumulate.zeros(program.specs(sweep), self._replicas)
        found = [Contribution(z.sums, list(z.gradients)) for z in self._zeros[program, sweep]]
        for part, places in self._routes(work) if buckets else ():
            bucket = (buckets or {})[part.key]
            for table in () if bucket.is_shared else bucket.take():
                for mine, gradients in zip(found, table, strict=True):
                    for place, gradient in zip(places, gradients, strict=True):
                        mine.gradients[place] = gradient
        return found

    def _add_micro_batch(
        self,
        variant: Variant,
        sweep: int,
        batch: Batch,
        index: tf.Tensor,
        count: tf.Tensor,
        received: Sums,
        before: list[Contribution],
    ) -> tuple[tf.Tensor, list[Contribution]]:
        cut, program = self._shards(variant, batch), variant.program
        cut = shards.micro_batch(cut, index, count) if variant.entry.micro_batch else cut
        found = program.run(cut, sweep, received)
        return cut.total_rows, accumulate.add(found, before, program.layout.packs, self._replicas)

    def _reduce(
        self, work: Work | None, sums: Sums, buckets: Sequence[Bucket]
    ) -> tuple[tf.Tensor | None, list[tf.Tensor]]:
        """Reduces a pick's sums, or gradients, or both. Returns the scalars and the predictions."""
        program = work.variant.program if work else None
        owners = [bucket for bucket in buckets for _ in bucket.tables]
        parts = [bucket.part for bucket in owners]

        def stage(sums: Sums, tables: list[Table]) -> Batch:
            sums, tables = reduce.reduce(self._context.collectives, sums, parts, tables)
            report = program.sync_state(sums) if program else (None, [])
            is_final = not any(bucket.is_shared for bucket in buckets)
            return report, tables, reduce.squared_norms(self._replicas, parts * is_final, tables)

        def specs(arguments: tuple[Batch, ...]) -> tuple[Specs, ...]:
            known = self._specs_of_sums(program, program.sweeps - 1, ())[0] if program else sums
            return known, specs_with_any_rows(arguments[1])

        key = "reduce", program, *((bucket.part.key, bucket.is_shared) for bucket in owners)
        report, tables, squares = self._traces.call(
            key, stage, sums, [table for bucket in buckets for table in bucket.take()], specs=specs
        )
        for bucket, table in zip(owners, tables, strict=True):
            bucket.tables.append(table)
        for bucket, some in zip(owners, squares, strict=False):
            bucket.squares = some
        return report

    def _outcome(self, rows: tf.Tensor, scalars: tf.Tensor, squares: list[tf.Tensor]) -> tf.Tensor:
        def pack(rows: tf.Tensor, scalars: tf.Tensor, squares: list[tf.Tensor]) -> tf.Tensor:
            with self._replicas.on(0):
                scaled = squares if self._scale == 1 else [self._scale**2 * s for s in squares]
                return outcome.pack(rows, scalars, scaled)

        key = "outcome", scalars.shape[0], len(squares)
        return self._traces.call(key, pack, rows, scalars, squares)

    def _read_state(self, program: Program) -> Sums:
        return (
            self._traces.call(("read", program), program.read_state)
            if program.layout.written
            else []
        )

    def _write_state(self, program: Program, state: Sums) -> None:
        if state:
            self._traces.call(
                ("write", program), program.write_state, state, specs=program.state_specs
            )

    def _sent(self, variant: Variant, batch: Batch) -> Shards:
        return shards.sent_ahead(self._shards(variant, batch), self._replicas)

    def _shards(self, variant: Variant, batch: Batch) -> Shards:
        is_ready = isinstance(batch, Shards)
        return batch if is_ready else shards.cut(batch, self._replicas, variant.program.is_cut)

    def _specs_of_sweep(self, variant: Variant, sweep: int, _: object) -> tuple[Specs, ...]:
        program, slots = variant.program, len(self._replicas.ids)
        received = [spec for earlier in range(sweep) for spec in program.specs(earlier).sums]
        before = accumulate.open_specs(program.specs(sweep))
        return variant.specs, _NUMBER, _NUMBER, [received] * slots, [before] * slots

    def _specs_of_sums(self, program: Program, sweep: int, _: object) -> tuple[Specs, ...]:
        return ([program.specs(sweep).sums] * len(self._replicas.ids),)
