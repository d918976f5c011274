"""The only place where optimizers move variables: on each device, as on one."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import applying
from distdispatch.compat import keras as keras_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices import scopes
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import TraceCache, specs_of
from distdispatch.step import optimizers
from distdispatch.step.context import Context
from distdispatch.step.memory import UpdateGate
from distdispatch.step.parts import (
    Bucket,
    Gradient,
    Pack,
    Part,
    SparseRows,
    Table,
    specs_with_any_rows,
)
from distdispatch.step.tasks import Variable, identities, unique

# On a CPU, XLA hands an update's parts to other threads, which costs more than a small one takes.
_FEWEST_COMPILED = 65_536

# A scalar for each row of a `Table`, or none where the update has no use for it.
Squares = list[tf.Tensor]
Gates = list[tf.Operation]
_Row = TypeVar("_Row")


class Updater:
    """Traces each part's update once, for all devices and all entries that train it.

    Args:
        scale: What the reduced gradients are multiplied by.
    """

    def __init__(self, context: Context, traces: TraceCache, scale: float) -> None:
        self._replicas, self._jit_compile = context.replicas, context.options.jit_compile
        self._traces, self._scale = traces, scale
        self.gate = UpdateGate(context.replicas)
        self._of_parts: dict[Hashable, Replicated] = {}

    def apply(
        self, buckets: Sequence[Bucket], given: Sequence[keras.Optimizer], is_lone: bool
    ) -> None:
        """Updates the variables by their reduced gradients. `given` are the picks' optimizers."""
        gates = self.gate.open([bucket.squares for bucket in buckets])
        has_scaler = any(map(optimizers.scaler_of, given))
        total = self._total(buckets if has_scaler else [])
        updaters = unique(bucket.part.optimizer for bucket in buckets)
        own = {
            id(o): [bucket for bucket in buckets if bucket.part.optimizer is o] for o in updaters
        }
        to_clip = {id(o): self._total(own[id(o)] if _clip_limit(o) else []) for o in updaters}
        for group in _groups(buckets, is_lone):
            parts, tables = _joined(group)
            squares = [to_clip[id(part.optimizer)] for part in parts]
            key = "update", *(part.key for part in parts), has_scaler
            move = functools.partial(self._move, parts, gates)
            self._traces.call(key, move, tables, squares, total, specs=specs_with_any_rows)
        idle = [_idle(optimizer, own[id(optimizer)]) for optimizer in updaters]
        finish = functools.partial(self._finish, updaters, given, gates)
        self._traces.call(("count", identities([*updaters, *given])), finish, idle, total)

    def _total(self, buckets: Sequence[Bucket]) -> Squares:
        totals = []
        for slot, squares in enumerate(zip(*(bucket.squares for bucket in buckets), strict=True)):
            with self._replicas.on(slot):
                totals.append(tf.add_n(list(squares)))
        return totals

    def _move(
        self,
        parts: Sequence[Part],
        gates: Gates,
        tables: list[Table],
        squares: list[Squares],
        total: Squares,
    ) -> None:
        def on_one(tables: list[Table], squares: list[Squares], total: Squares) -> None:
            def move() -> None:
                for part, (gradients,), some in zip(parts, tables, squares, strict=True):
                    self._of_part(part, gradients, some).on(0, gradients, some)

            # Under loss scaling, a step whose gradients have overflowed is left out.
            tf.cond(tf.math.is_finite(total[0]), move, lambda: None) if total else move()

        def of_slot(slot: int) -> tuple[list[Table], list[Squares], Squares]:
            own = [_row(slot, table) for table in tables]
            return own, [_row(slot, some) for some in squares], _row(slot, total)

        variables, owner = [v for part in parts for v in part.variables], parts[0].owner
        is_large = sum(math.prod(variable.shape) for variable in variables) >= _FEWEST_COMPILED
        is_compiled = self._jit_compile and (self._replicas.on_gpus or is_large)
        specs = specs_with_any_rows(of_slot(0))
        function = Replicated.of(self._replicas, on_one, specs, jit_compile=is_compiled)
        for slot in range(len(self._replicas.ids)) if owner is None else [owner]:
            with self._replicas.on(slot):
                arguments = of_slot(slot)
                if slot and self._replicas.share_memory:
                    # Or the gate's signal would travel back to the first device to release them.
                    arguments = tf.nest.map_structure(tf.identity, arguments)
                with tf.control_dependencies(_row(slot, gates)):
                    function.on(slot, *arguments)
        if owner is not None:
            self._copy_from(owner, variables)

    def _of_part(self, part: Part, gradients: list[Gradient], squares: Squares) -> Replicated:
        if part.key not in self._of_parts:
            specs = specs_with_any_rows([gradients, squares])
            update = functools.partial(self._update, part)
            self._of_parts[part.key] = Replicated.of(self._replicas, update, specs)
        return self._of_parts[part.key]

    def _update(self, part: Part, packed: list[Gradient], squares: Squares) -> None:
        """Clips and applies one part's gradients."""
        optimizer, factor = part.optimizer, self._factor(part.optimizer, squares)
        unpack = functools.partial(_unpacked, optimizer, factor)
        unpacked = itertools.chain.from_iterable(map(unpack, part.packs, packed))
        # An optimizer that sees all gradients at once may expect them in its own order.
        triples = sorted(
            zip(part.indices, part.variables, unpacked, strict=True), key=lambda t: t[0]
        )
        indices, variables, gradients = zip(*triples, strict=True)
        with _on_first_copies(optimizer, variables) as targets:
            counts = optimizers.own_counts(optimizer, indices)
            applying.apply(optimizer, [*gradients], targets, counts, on_gpus=self._replicas.on_gpus)

    def _factor(self, optimizer: keras.Optimizer, squares: Squares) -> tf.Tensor | None:
        if not squares:
            return None if self._scale == 1 else tf.constant(self._scale, tf.float64)
        norm, limit = (
            self._scale * tf.sqrt(squares[0]),
            tf.constant(_clip_limit(optimizer), tf.float64),
        )
        # As in Keras, an infinite norm gives NaN and not a silent 0.
        return self._scale * limit / tf.maximum(norm, limit) + (norm - norm)

    def _copy_from(self, owner: int, variables: Sequence[Variable]) -> None:
        copies = [scopes.copies(variable)[0] for variable in variables]

        def assign(values: Sequence[tf.Tensor]) -> None:
            for copy, value in zip(copies, values, strict=True):
                copy.assign(value, read_value=False)

        with self._replicas.on(owner):
            values = [scopes.copies(variable)[owner].value() for variable in variables]
        function = Replicated.of(self._replicas, assign, [specs_of(values)])
        for slot in (slot for slot in range(len(self._replicas.ids)) if slot != owner):
            with self._replicas.on(slot):
                function.on(slot, values)

    def _finish(
        self,
        updaters: Sequence[keras.Optimizer],
        given: Sequence[keras.Optimizer],
        gates: Gates,
        idle: list[tf.Tensor],
        total: Squares,
    ) -> None:
        """Counts the step, and lets loss scaling adjust its scale."""

        def on_one(idle: list[tf.Tensor], total: Squares) -> None:
            steps = tf.cast(tf.math.is_finite(total[0]) if total else 1, tf.int64)
            for optimizer, mask in zip(updaters, idle, strict=True):
                optimizers.missed_steps(optimizer).value.assign_add(steps * mask, read_value=False)
            for optimizer in unique([*updaters, *map(optimizers.without_scaler, given)]):
                is_router = optimizers_compat.is_router(optimizer)
                if is_router or optimizers_compat.works_by_variable(optimizer):
                    applying.count_step(optimizer, steps)
            for scaler in filter(None, map(optimizers.scaler_of, given)):
                with _on_first_copies(scaler, []):
                    optimizers_compat.adjust_loss_scale(scaler, total[0])

        function = Replicated.of(self._replicas, on_one, specs_of([idle, total[:1]]))
        for slot in range(len(self._replicas.ids)):
            with self._replicas.on(slot), tf.control_dependencies(_row(slot, gates)):
                function.on(slot, idle, _row(slot, total))


def _groups(buckets: Sequence[Bucket], is_lone: bool) -> list[list[Bucket]]:
    """Says which buckets are updated in one call. Several picks must trace no combination."""
    groups: dict[Hashable, list[Bucket]] = {}
    for bucket in buckets:
        part = bucket.part
        is_apart = optimizers_compat.works_by_variable(part.optimizer)
        key = part.owner if is_lone else part.key if is_apart else id(part.optimizer)
        groups.setdefault(key, []).append(bucket)
    return list(groups.values())


def _joined(buckets: Sequence[Bucket]) -> tuple[list[Part], list[Table]]:
    """Takes the buckets' tables. An optimizer that must see all gradients at once gets one part."""
    found: dict[Hashable, tuple[Part, Table]] = {}
    for bucket in buckets:
        part, (table,) = bucket.part, bucket.take()
        key = (
            part.key if optimizers_compat.works_by_variable(part.optimizer) else id(part.optimizer)
        )
        if key in found:
            first, earlier = found[key]
            part = Part(part.optimizer, first.packs + part.packs)
            table = [a + b for a, b in zip(earlier, table, strict=True)]
        found[key] = part, table
    return [part for part, _ in found.values()], [table for _, table in found.values()]


def _idle(optimizer: keras.Optimizer, buckets: Sequence[Bucket]) -> tf.Tensor:
    """Returns 1 for each of an optimizer's variables that is not in this step, else 0."""
    idle = np.ones(optimizers.missed_steps(optimizer).shape, np.int64)
    for bucket in buckets:
        idle[bucket.part.indices] = 0
    return tf.constant(idle)


def _row(slot: int, rows: list[_Row]) -> list[_Row]:
    """Returns a list with a replica's row. Replicas that share their memory share one."""
    return rows if len(rows) <= 1 else [rows[slot]]


def _clip_limit(optimizer: keras.Optimizer) -> float | None:
    """Returns `global_clipnorm`, unless the optimizer sees all gradients and clips by itself."""
    limit = optimizer.global_clipnorm
    return limit if limit and limit > 0 and optimizers_compat.works_by_variable(optimizer) else None


def _unpacked(
    optimizer: keras.Optimizer, factor: tf.Tensor | None, pack: Pack, gradient: Gradient
) -> list[tf.Tensor]:
    def scaled(values: tf.Tensor) -> tf.Tensor:
        is_kept = factor is None or pack.takes_maximum
        return values if is_kept else values * tf.cast(factor, values.dtype)

    if not isinstance(gradient, SparseRows):
        return pack.unpack(scaled(gradient))
    shape = tf.constant([*pack.variables[0].shape], gradient.indices.dtype)
    rows = tf.IndexedSlices(scaled(gradient.values), gradient.indices, shape)
    return [rows if optimizers.takes_repeated_rows(optimizer) else tf.convert_to_tensor(rows)]


@contextlib.contextmanager
def _on_first_copies(
    optimizer: keras.Optimizer, variables: Sequence[Variable]
) -> Iterator[list[Variable]]:
    """Makes an optimizer act as on one device. Yields `variables` in the form to give it."""
    members = list(optimizers_compat.family(optimizer))
    state = [*variables, *(variable for member in members for variable in member.variables)]
    copies = [(v, scopes.copies(v)[0]) for v in unique(state) if isinstance(v, keras.Variable)]
    with keras_compat.stored_in(copies), optimizers_compat.on_one_device(members):
        yield [scopes.copies(v)[0] if isinstance(v, tf.Variable) else v for v in variables]
