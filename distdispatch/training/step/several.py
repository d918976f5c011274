"""A step of several picks: gradients pick by pick, then their sum, their weights and one update.

Python strings the stages together. Each is traced for one entry or for one part of the variables,
and never for a combination of picks.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.devices.batches import Batch, on_host
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import Trace, specs_of
from distdispatch.text import listing
from distdispatch.training.step import optimizers, outcome, surgery, update
from distdispatch.training.step.launcher import Launcher, Ready
from distdispatch.training.step.packing import Packing
from distdispatch.training.step.setting import Setting
from distdispatch.training.step.shards import Shards
from distdispatch.training.step.stages import all_sum
from distdispatch.training.step.step import Step
from distdispatch.training.step.tasks import Task, Variable, unique
from distdispatch.training.step.update import Part

# A gradient for each replica in this process, by the id of its variable.
Copies: TypeAlias = dict[int, list[tf.Tensor]]
# For each variable of a part, its gradient on each replica.
Table: TypeAlias = list[list[tf.Tensor]]


class Combined(NamedTuple):
    """Each pick's outcome, and the Gram matrix of their gradients if `combine` needed it."""

    outcomes: list[np.ndarray]
    gram: np.ndarray | None


def check_entries(tasks: Sequence[Task]) -> None:
    """Raises unless any of these entries can be picked in one step."""
    movers: dict[int, tuple[Task, keras.Optimizer]] = {}
    for task in tasks:
        if task.runs_own_step():
            raise ValueError(
                f"Entry {task.name!r} has its own train_step, whose gradients cannot be combined "
                "with other picks'. Make it a dd.Objective, or use picks_per_step=1."
            )
        for variable in task.trainable:
            mover = optimizers.mover_of(task.optimizer, variable)
            other, others = movers.setdefault(id(variable), (task, mover))
            if others is not mover:
                raise ValueError(
                    f"Entries {listing([other.name, task.name])} both train {variable.name!r}, "
                    "with different optimizers. With several picks per step it is moved once, so "
                    "give them the same optimizer."
                )


class SeveralPicks:
    def __init__(self, setting: Setting, combine: surgery.Combine, seed: int) -> None:
        self._setting, self._combine, self._seed = setting, combine, seed
        self._replicas, self._updates = setting.sums.replicas, setting.updates
        self._slots = range(len(self._replicas.ids))
        self._traces: dict[Hashable, Trace] = {}
        self._variables: dict[Trace, list[Variable]] = {}

    def launcher(self, step: Step) -> Launcher:
        return Launcher(step, functools.partial(self._trace_pick, step))

    def forget_traces(self) -> None:
        """Lets go of the optimizers that entries had before they changed."""
        self._traces.clear()

    def run(self, number: int, steps: Sequence[Step], batches: Sequence[Ready]) -> Combined:
        """Does step `number`, with an entry and a batch for each pick."""
        trained = [self._variables[ready.trace] for ready in batches]
        parts, takers = self._parts(steps, trained)
        compares = self._combine not in ("sum", "mean")
        contested = [
            part
            for part in parts
            if compares and len({steps[pick] for pick in takers[part.key]}) > 1
        ]
        apart = {id(variable) for part in contested for variable in part.variables}
        outcomes, carried, separate = self._gradients(steps, batches, apart)

        weights = np.full(len(steps), 1 / len(steps) if self._combine == "mean" else 1.0)
        summed, squares, gram = {}, {}, None
        if compares:
            tables, gram = self._compare(contested, takers, separate)
            weights = surgery.pick_weights(self._combine, gram, seed=self._seed, step=number)
            for part in contested:
                mine = tf.constant(weights[takers[part.key]])
                table, squares[part.key] = self._call(_mix, part, tables.pop(part.key), mine)
                summed.update(zip(map(id, part.variables), table, strict=True))
        for part in (part for part in parts if part.key not in squares):
            table, squares[part.key] = self._call(_total, part, _take(carried, part))
            summed.update(zip(map(id, part.variables), table, strict=True))

        with self._replicas.on(0):
            numbers = tf.concat([*outcomes, *squares.values()], 0).numpy()
        *read, rest = np.split(numbers, np.cumsum([len(one) for one in outcomes]))
        scale = weights[0] if self._combine == "mean" else 1.0
        found = dict(zip(squares, rest * scale**2, strict=True))
        self._apply(steps, parts, summed, found, scale)
        norms = [
            np.sqrt(sum(found[part.key] for part in parts if pick in takers[part.key]))
            for pick in range(len(steps))
        ]
        return Combined(list(map(outcome.with_norm, read, norms)), gram)

    def _parts(
        self, steps: Sequence[Step], trained: Sequence[Sequence[Variable]]
    ) -> tuple[list[Part], dict[Hashable, list[int]]]:
        """Returns the parts that the picks train, and the picks that train each."""
        parts: dict[Hashable, Part] = {}
        takers: dict[Hashable, list[int]] = {}
        for pick, (step, variables) in enumerate(zip(steps, trained, strict=True)):
            for part in self._updates.parts(step.task.optimizer, variables):
                parts.setdefault(part.key, part)
                takers.setdefault(part.key, []).append(pick)
        return list(parts.values()), takers

    def _gradients(
        self, steps: Sequence[Step], batches: Sequence[Ready], apart: set[int]
    ) -> tuple[list[tf.Tensor], Copies, list[Copies]]:
        """Returns the outcomes, the sums over the picks, and each pick's gradients of `apart`."""
        outcomes: list[tf.Tensor] = []
        carried: Copies = {}
        separate: list[Copies] = []
        for step, (trace, inputs) in zip(steps, batches, strict=True):
            variables = self._variables[trace]
            before = [
                t for v in variables for t in carried.pop(id(v), None) or self._zeros(v.dtype)
            ]
            with step.blamed():
                result, table = trace.as_output(step.run(trace, inputs + before))
            del before
            outcomes.append(result)
            separate.append({})
            for key, copies in zip(map(id, variables), table, strict=True):
                (separate[-1] if key in apart else carried)[key] = copies
        return outcomes, carried, separate

    def _compare(
        self, parts: Sequence[Part], takers: dict[Hashable, list[int]], separate: Sequence[Copies]
    ) -> tuple[dict[Hashable, list[Table]], np.ndarray]:
        """Sums each pick's gradients over the replicas, and returns them with their Gram matrix."""
        tables, blocks = {}, []
        for part in parts:
            mine = [_take(separate[pick], part) for pick in takers[part.key]]
            tables[part.key], block = self._call(_products, part, mine)
            blocks.append(block)
        gram = np.zeros((len(separate), len(separate)))
        for part, block in zip(parts, blocks, strict=True):
            gram[np.ix_(takers[part.key], takers[part.key])] += block.numpy()
        return tables, gram

    def _apply(
        self,
        steps: Sequence[Step],
        parts: Sequence[Part],
        summed: Copies,
        squares: dict[Hashable, float],
        scale: float,
    ) -> None:
        given = unique(step.task.optimizer for step in steps)
        scalers = list(filter(None, map(optimizers.scaler_of, given)))
        norm = tf.constant(np.sqrt(sum(squares.values())), tf.float64)
        if not scalers or np.isfinite(norm):
            applied = update.as_applied(parts)
            for part in applied:
                own = sum(squares[other.key] for other in parts if other.mover is part.mover)
                numbers = tf.constant([own, scale], tf.float64)
                self._call(_move, part, _take(summed, part), numbers)
            inner = map(optimizers.without_scaler, given)
            for optimizer in unique([*(part.mover for part in applied), *inner]):
                self._on_each(self._updates.finish, optimizer)
        for scaler in scalers:
            self._on_each(self._updates.adjust_scale, scaler, norm)

    def _trace_pick(self, step: Step, specs: Shards, is_sharded: bool) -> Trace:
        """Traces a function that adds an entry's gradients to those of earlier picks."""
        stages, replicas = step.stages(specs.specs), self._replicas
        variables = stages.layout.dense
        # The first pick of a variable adds to a scalar, so the shapes are left open.
        open_specs = [tf.TensorSpec(None, variable.dtype) for variable in variables]
        exact = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
        add = Replicated.of(replicas, _added, [exact, open_specs])

        def pick(shards: Shards, carried: Table) -> tuple[tf.Tensor, Table]:
            terms = stages.contribute(shards, is_sharded)
            summed = all_sum(self._setting, [(t.gradients.scalars, t.changes) for t in terms])
            for slot, (_, changes) in enumerate(summed):
                with replicas.on(slot):
                    stages.settle(slot, changes)
            mine = zip((t.gradients.packs for t in terms), _transposed(carried), strict=True)
            with replicas.on(0):
                result = tf.cast(outcome.pack(shards.rows, summed[0][0]), tf.float64)
            return result, _transposed(add.on_all(list(mine)))

        trace = Trace(pick, (specs, [[spec] * len(self._slots) for spec in open_specs]))
        self._variables[trace] = variables
        return trace

    def _call(self, stage: Callable[..., Batch], part: Part, *arguments: Batch) -> Batch:
        """Runs `stage(setting, part, *arguments)`, which it traces the first time."""
        key = stage, part.key, len(arguments[0])
        if key not in self._traces:
            function = functools.partial(stage, self._setting, part)
            self._traces[key] = Trace(function, specs_of(arguments))
        return self._traces[key](*arguments)

    def _on_each(
        self, work: Callable[..., None], optimizer: keras.Optimizer, *arguments: tf.Tensor
    ) -> None:
        key, specs = (work, id(optimizer)), specs_of(arguments)
        if key not in self._traces:
            once = Replicated.of(self._replicas, lambda slot, *a: work(slot, optimizer, *a), specs)
            self._traces[key] = Trace(lambda *a: once.on_all([a] * len(self._slots))[0], specs)
        self._traces[key](*arguments)

    @functools.cached_property
    def _zeros(self) -> Callable[[str], list[tf.Tensor]]:
        @functools.cache
        def on_each_device(dtype: str) -> list[tf.Tensor]:
            zeros = []
            for slot in self._slots:
                with self._replicas.on(slot):
                    zeros.append(tf.zeros([], dtype))
            return zeros

        return on_each_device


def _added(slot: int, gradients: list[tf.Tensor], carried: list[tf.Tensor]) -> list[tf.Tensor]:
    sums = [gradient + before for gradient, before in zip(gradients, carried, strict=True)]
    for total, gradient in zip(sums, gradients, strict=True):
        total.set_shape(gradient.shape)
    return sums


def _summed(setting: Setting, table: Table) -> Table:
    """Sums over the replicas. Those that share their memory get one copy between them."""
    replicas, by_replica = setting.sums.replicas, _transposed(table)
    if replicas.share_memory or replicas.count == 1:
        return _transposed(all_sum(setting, by_replica)[:1])
    packing = Packing(by_replica[0])

    def reduce(slot: int, mine: list[tf.Tensor]) -> list[tf.Tensor]:
        return packing.unpack(setting.sums.across_devices(packing.pack(mine), slot))

    once = Replicated.of(replicas, reduce, [specs_of(by_replica[0])])
    return _transposed(once.on_all([[mine] for mine in by_replica]))


def _total(setting: Setting, part: Part, table: Table) -> tuple[Table, tf.Tensor]:
    summed = _summed(setting, table)
    return summed, _squares(setting, summed)


def _products(setting: Setting, part: Part, picks: list[Table]) -> tuple[list[Table], tf.Tensor]:
    summed = [_summed(setting, table) for table in picks]
    blocks = []
    with setting.sums.replicas.on(0):
        for copies in zip(*summed, strict=True):
            rows = tf.stack([tf.reshape(pick[0], [-1]) for pick in copies])
            rows = rows if rows.dtype == tf.float64 else tf.cast(rows, tf.float32)
            block = tf.matmul(rows, rows, transpose_b=True)
            blocks.append(tf.cast(block, tf.float64))
        return summed, tf.add_n(blocks)


def _mix(
    setting: Setting, part: Part, picks: list[Table], weights: tf.Tensor
) -> tuple[Table, tf.Tensor]:
    replicas = setting.sums.replicas

    def mix(slot: int, mine: list[list[tf.Tensor]], factors: list[tf.Tensor]) -> list[tf.Tensor]:
        terms = (map(update.scaled, alike, factors) for alike in zip(*mine, strict=True))
        return [tf.add_n(list(some)) for some in terms]

    with on_host():
        factors = tf.unstack(weights)
    by_replica = list(zip(*map(_transposed, picks), strict=True))
    once = Replicated.of(replicas, mix, specs_of([list(by_replica[0]), factors]))
    mixed = []
    for slot, mine in enumerate(by_replica):
        with replicas.on(slot):
            mixed.append(once.on(slot, list(mine), factors))
    return _transposed(mixed), _squares(setting, _transposed(mixed))


def _move(setting: Setting, part: Part, table: Table, numbers: tf.Tensor) -> None:
    """`numbers` holds the squared norm to clip by, and what to multiply the gradients by first."""
    replicas, updates = setting.sums.replicas, setting.updates
    with on_host():
        clip = update.clip_factor(part.mover, numbers[0])
        factor = numbers[1] if clip is None else numbers[1] * clip

    def move(slot: int, gradients: list[tf.Tensor], factor: tf.Tensor) -> None:
        updates.move(slot, part, [update.scaled(gradient, factor) for gradient in gradients])

    by_replica = _transposed(table)
    specs, is_compiled = specs_of([by_replica[0], factor]), updates.is_compiled(part.variables)
    once = Replicated.of(replicas, move, specs, jit_compile=is_compiled)
    once.on_all([(mine, factor) for mine in by_replica * (len(replicas.ids) // len(by_replica))])


def _squares(setting: Setting, table: Table) -> tf.Tensor:
    with setting.sums.replicas.on(0):
        return update.sum_of_squares(copies[0] for copies in table)[None]


def _take(gradients: Copies, part: Part) -> Table:
    """Removes a part's gradients, so that their memory is free once they have been used."""
    return [gradients.pop(id(variable)) for variable in part.variables]


def _transposed(table: Sequence[Sequence[tf.Tensor]]) -> Table:
    return [list(column) for column in zip(*table, strict=True)]
