"""A step of several picks: gradients pick by pick, then their sum, their weights and one update.

Python strings the stages together. Each is traced for one entry or for one part of the variables,
and never for a combination of picks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices.batches import on_host
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import Trace, specs_of
from distdispatch.step import optimizers, outcome, several_stages, surgery, update
from distdispatch.step.launcher import Launcher, Ready
from distdispatch.step.setting import Setting
from distdispatch.step.several_stages import Table, Tensors, flat, rows_of
from distdispatch.step.shards import Shards
from distdispatch.step.stages import all_sum
from distdispatch.step.step import Step
from distdispatch.step.tasks import Task, Variable, unique
from distdispatch.step.update import Part
from distdispatch.text import listing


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


class _Route(NamedTuple):
    """A part that a pick trains, and the places of its gradients among all of that pick's."""

    part: Part
    places: list[int]


@dataclasses.dataclass
class _Pile:
    """One part's gradients, on their way through a step.

    Attributes:
        picks: The places in the step of the picks that train it.
        is_contested: Whether surgery acts on it.
        tensors: The picks' gradients so far, added up unless it is contested. Later, their sums.
        squares: The squared norm of the combined gradient, once that is known.
    """

    part: Part
    picks: list[int] = dataclasses.field(default_factory=list)
    is_contested: bool = False
    tensors: list[tf.Tensor] = dataclasses.field(default_factory=list)
    squares: tf.Tensor | None = None

    def take(self) -> list[tf.Tensor]:
        """Hands over the tensors, so that their memory is free once they have been used."""
        tensors, self.tensors = self.tensors, []
        return tensors


class SeveralPicks:
    def __init__(self, setting: Setting, combine: surgery.Combine, seed: int) -> None:
        self._setting, self._combine, self._seed = setting, combine, seed
        self._replicas, self._updates = setting.sums.replicas, setting.updates
        self._slots = range(len(self._replicas.ids))
        self._traces: dict[Hashable, Trace] = {}
        self._variables: dict[Trace, list[Variable]] = {}
        self._routes: dict[Trace, list[_Route]] = {}
        self._zeros: dict[Trace, list[tf.Tensor]] = {}

    def launcher(self, step: Step) -> Launcher:
        return Launcher(step, functools.partial(self._trace_pick, step))

    def forget_traces(self) -> None:
        """Lets go of the optimizers that entries had before they changed."""
        self._traces.clear()
        self._routes.clear()

    def run(self, number: int, steps: Sequence[Step], batches: Sequence[Ready]) -> Combined:
        """Does step `number`, with an entry and a batch for each pick."""
        piles = self._piles(steps, batches)
        contested = [pile for pile in piles.values() if pile.is_contested]
        scale = 1 / len(steps) if self._combine == "mean" else 1.0
        with on_host():
            outcomes = [self._pick(*pick, piles) for pick in zip(steps, batches, strict=True)]
            gram = self._operate(contested, number, len(steps)) if contested else None
            squares = self._update(steps, list(piles.values()), scale)
        norms = np.zeros(len(steps))
        for pile, square in zip(piles.values(), squares, strict=True):
            norms[pile.picks] += square
        read = (result.numpy() for result in outcomes)
        return Combined(list(map(outcome.with_norm, read, np.sqrt(norms))), gram)

    def _piles(self, steps: Sequence[Step], batches: Sequence[Ready]) -> dict[Hashable, _Pile]:
        piles: dict[Hashable, _Pile] = {}
        compares = self._combine not in ("sum", "mean")
        for pick, (step, ready) in enumerate(zip(steps, batches, strict=True)):
            for part, _ in self._routes_of(step, ready.trace):
                pile = piles.setdefault(part.key, _Pile(part))
                pile.picks.append(pick)
                pile.is_contested |= compares and step is not steps[pile.picks[0]]
        return piles

    def _pick(self, step: Step, ready: Ready, piles: dict[Hashable, _Pile]) -> tf.Tensor:
        """Adds one pick's gradients to the piles, and returns its outcome."""
        routes, carried = self._routes[ready.trace], list(self._zeros[ready.trace])
        for part, places in routes:
            if not (pile := piles[part.key]).is_contested:
                for place, tensor in zip(places, pile.take(), strict=False):
                    carried[place] = tensor
        with step.blamed():
            result, *gradients = step.run(ready.trace, ready.inputs + carried)
        for part, places in routes:
            piles[part.key].tensors += (gradients[place] for place in places)
        return result

    def _operate(self, piles: Sequence[_Pile], number: int, count: int) -> np.ndarray:
        """Combines the picks' gradients by weights from their Gram matrix, which it returns."""
        blocks, gram = [], np.zeros((count, count))
        for pile in piles:
            block, *pile.tensors = self._call(several_stages.products, pile.part, pile.take())
            blocks.append(block)
        for pile, block in zip(piles, blocks, strict=True):
            gram[np.ix_(pile.picks, pile.picks)] += block.numpy()
        weights = surgery.pick_weights(self._combine, gram, seed=self._seed, step=number)
        for pile in piles:
            pile.squares, *pile.tensors = self._call(
                several_stages.mix, pile.part, pile.take(), tf.constant(weights[pile.picks])
            )
        return gram

    def _update(self, steps: Sequence[Step], piles: Sequence[_Pile], scale: float) -> np.ndarray:
        """Moves the variables. Returns each pile's squared norm, before any clipping."""
        given = unique(step.task.optimizer for step in steps)
        scalers = list(filter(None, map(optimizers.scaler_of, given)))
        movers = unique(pile.part.mover for pile in piles)
        # These need the norm or the gradients of all parts before any part can move.
        waiting = [
            mover
            for mover in movers
            if scalers or mover.global_clipnorm or not optimizers_compat.works_by_variable(mover)
        ]
        factor = [] if scale == 1 else [tf.constant(scale, tf.float64)]
        for pile in (pile for pile in piles if not pile.is_contested):
            if pile.part.mover in waiting:
                stage, arguments = several_stages.total, []
            else:
                stage, arguments = several_stages.total_and_move, factor
            pile.squares, *pile.tensors = self._call(stage, pile.part, pile.take(), *arguments)
        squares = scale**2 * np.array([np.asarray(pile.squares) for pile in piles])
        if not scalers or np.isfinite(squares.sum()):
            for mover in movers:
                is_its = [pile.part.mover is mover for pile in piles]
                left = [pile for pile in itertools.compress(piles, is_its) if pile.tensors]
                self._move(left, squares[is_its].sum(), factor)
            for optimizer in unique([*movers, *map(optimizers.without_scaler, given)]):
                self._on_each(self._updates.finish, optimizer)
        for scaler in scalers:
            self._on_each(self._updates.adjust_scale, scaler, tf.constant(np.sqrt(squares.sum())))
        return squares

    def _move(self, piles: Sequence[_Pile], squares: float, factor: Tensors) -> None:
        """Moves one optimizer's parts, whose gradients have this squared norm between them."""
        copies: dict[int, Tensors] = {}
        for pile in piles:
            columns = zip(*rows_of(pile.take(), len(pile.part.variables)), strict=True)
            copies.update(zip(map(id, pile.part.variables), columns, strict=True))
        for part in update.as_applied([pile.part for pile in piles]):
            sums = flat(zip(*(copies.pop(id(v)) for v in part.variables), strict=True))
            self._call(several_stages.move, part, sums, tf.constant(squares, tf.float64), *factor)

    def _routes_of(self, step: Step, trace: Trace) -> list[_Route]:
        if trace not in self._routes:
            variables = self._variables[trace]
            column = {id(variable): place for place, variable in enumerate(variables)}
            starts = [slot * len(variables) for slot in self._slots]
            self._routes[trace] = [
                _Route(part, [start + column[id(v)] for start in starts for v in part.variables])
                for part in self._updates.parts(step.task.optimizer, variables)
            ]
        return self._routes[trace]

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
            mine = zip((t.gradients.packs for t in terms), carried, strict=True)
            with replicas.on(0):
                result = outcome.pack(shards.rows, summed[0][0])
            return result, add.on_all(list(mine))

        trace = Trace(pick, (specs, [open_specs] * len(self._slots)))
        self._variables[trace], self._zeros[trace] = variables, []
        for slot in self._slots:
            with replicas.on(slot):
                zeros = {dtype: tf.zeros([], dtype) for dtype in {v.dtype for v in variables}}
            self._zeros[trace] += (zeros[variable.dtype] for variable in variables)
        self._routes.clear()  # The trace may have found idle variables, which changes the parts.
        return trace

    def _call(
        self, stage: Callable[..., Tensors], part: Part, tensors: Tensors, *numbers: tf.Tensor
    ) -> Tensors:
        """Runs a stage for one part, and traces it the first time."""
        key = stage, part.key, len(tensors)
        if key not in self._traces:
            function = functools.partial(stage, self._setting, part)
            self._traces[key] = Trace(function, specs_of((tensors, *numbers)))
        return self._traces[key].run_flat([*tensors, *numbers])

    def _on_each(
        self, work: Callable[..., None], optimizer: keras.Optimizer, *arguments: tf.Tensor
    ) -> None:
        key = work, id(optimizer)
        if key not in self._traces:
            specs = specs_of(arguments)
            once = Replicated.of(self._replicas, lambda slot, *a: work(slot, optimizer, *a), specs)
            self._traces[key] = Trace(lambda *a: once.on_all([a] * len(self._slots))[0], specs)
        self._traces[key].run_flat(list(arguments))


def _added(slot: int, gradients: Tensors, carried: Tensors) -> Tensors:
    sums = [gradient + before for gradient, before in zip(gradients, carried, strict=True)]
    for total, gradient in zip(sums, gradients, strict=True):
        total.set_shape(gradient.shape)
    return sums
