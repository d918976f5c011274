"""The last stage of a step: the optimizers move the variables, on each device as on one.

An update is traced in parts, one for each set of variables that the same entries train. So a trunk
has one trace, however many entries share it and whichever of them a step picks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import keras
import tensorflow as tf

from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import specs_of
from distdispatch.step import optimizers
from distdispatch.step.gradients import Gradients, Layout
from distdispatch.step.tasks import Task, Variable, identities, unique

# On a CPU, XLA hands an update's parts to other threads, which costs more than a small one takes.
_FEWEST_COMPILED = 65_536


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """Variables that one optimizer moves, and that a step either all trains or all leaves still."""

    mover: keras.Optimizer
    variables: list[Variable]

    @functools.cached_property
    def key(self) -> tuple[Hashable, ...]:
        return identities([self.mover, *self.variables])


class Updates:
    """Traces the updates of a run's entries, and keeps the parts that they share."""

    def __init__(self, replicas: Replicas, jit_compile: bool) -> None:
        self._replicas = replicas
        self._jit_compile = jit_compile
        self._trained_by: dict[int, frozenset[str]] = {}
        self._order: dict[int, int] = {}
        self._idle: dict[str, set[int]] = {}
        self._moves: dict[tuple[Hashable, ...], tuple[Part, Replicated]] = {}

    def expect(self, tasks: Sequence[Task]) -> None:
        """Notes which entries may train each variable."""
        names: dict[int, set[str]] = {}
        for task in tasks:
            for variable in task.trainable:
                names.setdefault(id(variable), set()).add(task.name)
        self._trained_by = {key: frozenset(some) for key, some in names.items()}
        self._order = {key: place for place, key in enumerate(names)}
        for name, idle in self._idle.items():
            self._set_aside(name, idle)
        # A trace holds on to its optimizer's state, which is as large as the weights.
        in_use = {id(m) for t in tasks for o in t.optimizers for m in optimizers_compat.family(o)}
        self._moves = {key: move for key, move in self._moves.items() if key[0] in in_use}

    def found(self, task: Task, variables: Iterable[Variable]) -> None:
        """Notes that an entry's loss reaches only these of its variables."""
        self._idle[task.name] = set(map(id, task.trainable)) - set(map(id, variables))
        self._set_aside(task.name, self._idle[task.name])

    def forget(self, task: Task) -> None:
        """Drops what `found` noted of an entry that has changed. `expect` must follow."""
        self._idle.pop(task.name, None)

    def parts(self, optimizer: keras.Optimizer, variables: Iterable[Variable]) -> list[Part]:
        groups: dict[Hashable, Part] = {}
        # Entries may list the same variables in other orders.
        for variable in sorted(variables, key=lambda variable: self._order[id(variable)]):
            mover = optimizers.mover_of(optimizer, variable)
            key = id(mover), self._trained_by.get(id(variable))
            groups.setdefault(key, Part(mover, [])).variables.append(variable)
        return list(groups.values())

    def is_compiled(self, variables: Iterable[Variable], in_switch: bool = False) -> bool:
        """Whether XLA compiles an update. In a switch even a small one is, to be one op to skip."""
        is_small = sum(math.prod(variable.shape) for variable in variables) < _FEWEST_COMPILED
        return self._jit_compile and (in_switch or self._replicas.on_gpus or not is_small)

    def of_entry(
        self, task: Task, layout: Layout, terms: Sequence[Gradients], in_switch: bool
    ) -> Replicated:
        """Traces a function that adds up `terms`, applies them and returns the gradient's norm."""

        def update(slot: int, *terms: Gradients) -> tf.Tensor:
            return self._update(slot, task.optimizer, layout, _added(terms))

        is_compiled = self.is_compiled([*layout.dense, *layout.sparse], in_switch)
        return Replicated.of(self._replicas, update, specs_of(terms), jit_compile=is_compiled)

    def move(self, slot: int, part: Part, gradients: Sequence[tf.Tensor]) -> None:
        """Adds the update of one part, from clipped gradients, to the graph being traced."""
        flat = [(g.values, g.indices) if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        specs = specs_of([_with_any_rows(one) for one in flat])
        key = (*part.key, *(one[1].dtype if isinstance(one, tuple) else None for one in flat))
        if key not in self._moves:
            function = functools.partial(self._move, part)
            self._moves[key] = part, Replicated.of(self._replicas, function, [specs])
        self._moves[key][1].on(slot, flat)

    def finish(self, slot: int, optimizer: keras.Optimizer) -> None:
        """Counts a step of an optimizer whose parts have moved."""
        if optimizers_compat.is_router(optimizer) or optimizers_compat.works_by_variable(optimizer):
            with optimizers.on_replica(optimizer, [], self._replicas, slot):
                optimizers_compat.finish_step(optimizer)

    def adjust_scale(self, slot: int, scaler: keras.Optimizer, norm: tf.Tensor) -> None:
        with optimizers.on_replica(scaler, [], self._replicas, slot):
            optimizers_compat.adjust_loss_scale(scaler, norm)

    def _set_aside(self, name: str, idle: set[int]) -> None:
        for key in idle & self._trained_by.keys():
            self._trained_by[key] -= {name}

    def _update(
        self, slot: int, optimizer: keras.Optimizer, layout: Layout, summed: Gradients
    ) -> tf.Tensor:
        mover_of = functools.partial(optimizers.mover_of, optimizer)
        owners = [mover_of(layout.dense[group[0]]) for group in layout.packing.groups]
        owners += map(mover_of, layout.sparse)
        tensors = [*summed.packs]
        for variable, (values, indices) in zip(layout.sparse, summed.rows, strict=True):
            rows = tf.IndexedSlices(values, indices, tf.constant([*variable.shape], indices.dtype))
            keeps = optimizers.takes_repeated_rows(mover_of(variable))
            tensors.append(rows if keeps else tf.convert_to_tensor(rows))
        squares = {
            id(mover): sum_of_squares(t for t, o in zip(tensors, owners, strict=True) if o is mover)
            for mover in unique(owners)
        }
        norm = tf.sqrt(tf.add_n(list(squares.values())))

        def apply() -> None:
            factors = {id(m): clip_factor(m, squares[id(m)]) for m in unique(owners)}
            clipped = [scaled(t, factors[id(o)]) for t, o in zip(tensors, owners, strict=True)]
            packs = len(summed.packs)
            unpacked = [*layout.packing.unpack(clipped[:packs]), *clipped[packs:]]
            variables = [*layout.dense, *layout.sparse]
            self._apply(
                slot, optimizer, variables, dict(zip(identities(variables), unpacked, strict=True))
            )

        if scaler := optimizers.scaler_of(optimizer):
            tf.cond(tf.math.is_finite(norm), apply, lambda: None)
            self.adjust_scale(slot, scaler, norm)
        else:
            apply()
        return tf.cast(norm, tf.float32)

    def _apply(
        self,
        slot: int,
        optimizer: keras.Optimizer,
        variables: Sequence[Variable],
        gradients: Mapping[Hashable, tf.Tensor],
    ) -> None:
        parts = as_applied(self.parts(optimizer, variables))
        for part in parts:
            self.move(slot, part, [gradients[id(variable)] for variable in part.variables])
        for member in unique(
            [*(part.mover for part in parts), optimizers.without_scaler(optimizer)]
        ):
            self.finish(slot, member)

    def _move(self, part: Part, slot: int, flat: Sequence[tf.Tensor]) -> None:
        gradients = [
            tf.IndexedSlices(*one, tf.constant([*variable.shape], one[1].dtype))
            if isinstance(one, tuple)
            else one
            for variable, one in zip(part.variables, flat, strict=True)
        ]
        apply: Callable[..., None] = part.mover.apply
        if optimizers_compat.works_by_variable(part.mover):
            on_gpus = self._replicas.on_gpus
            apply = functools.partial(optimizers_compat.apply_to_part, part.mover, on_gpus=on_gpus)
        with (
            optimizers.on_replica(part.mover, part.variables, self._replicas, slot) as targets,
            optimizers_compat.without_loss_scale(part.mover),
            optimizers_compat.with_one_rate(part.mover),
        ):
            apply(gradients, targets)


def as_applied(parts: Sequence[Part]) -> list[Part]:
    """Joins the parts of each optimizer that must see all its gradients at once."""
    applied = []
    for mover in unique(part.mover for part in parts):
        mine = [part for part in parts if part.mover is mover]
        if optimizers_compat.works_by_variable(mover):
            applied += mine
        else:
            wanted = {id(variable): variable for part in mine for variable in part.variables}
            order = {id(v): i for i, v in enumerate(optimizers_compat.optimized_variables(mover))}
            applied.append(Part(mover, sorted(wanted.values(), key=lambda v: order.get(id(v), 0))))
    return applied


def sum_of_squares(gradients: Iterable[tf.Tensor]) -> tf.Tensor:
    """Returns it as float64, so that it can be added to that of other dtypes."""
    halves: dict[tf.DType, list[tf.Tensor]] = {}
    for gradient in gradients:
        values = _rows_summed(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient
        if values.dtype != tf.float64:
            values = tf.cast(values, tf.float32)  # The squares would overflow float16.
        halves.setdefault(values.dtype, []).append(tf.nn.l2_loss(values))
    return 2 * tf.add_n([tf.cast(tf.add_n(some), tf.float64) for some in halves.values()])


def clip_factor(mover: keras.Optimizer, squares: tf.Tensor) -> tf.Tensor | None:
    """Returns what `global_clipnorm` multiplies by, unless the optimizer clips by itself."""
    limit = mover.global_clipnorm
    if not limit or limit < 0 or not optimizers_compat.works_by_variable(mover):
        return None
    norm = tf.sqrt(squares)
    # As in Keras, an infinite norm gives NaN and not a silent 0.
    return limit / tf.maximum(norm, tf.constant(limit, tf.float64)) + (norm - norm)


def scaled(gradient: tf.Tensor, factor: tf.Tensor | None) -> tf.Tensor:
    return gradient if factor is None else gradient * tf.cast(factor, gradient.dtype)


def _added(terms: Sequence[Gradients]) -> Gradients:
    if len(terms) == 1:
        return terms[0]
    packs = [tf.add_n(list(column)) for column in zip(*(t.packs for t in terms), strict=True)]
    rows = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *(t.rows for t in terms))
    return Gradients(terms[0].scalars, packs, rows)


def _rows_summed(rows: tf.IndexedSlices) -> tf.Tensor:
    """Adds up the values of equal indices. `tf.unique` would make the host wait for a GPU."""
    indices = tf.cast(rows.indices, tf.int64)
    order = tf.argsort(indices)
    ordered = tf.gather(indices, order)
    is_new = tf.concat([ordered[:1], ordered[:-1]], 0) != ordered
    places = tf.cumsum(tf.cast(is_new, tf.int64))
    return tf.math.unsorted_segment_sum(tf.gather(rows.values, order), places, tf.size(indices))


def _with_any_rows(gradient: tf.Tensor | tuple[tf.Tensor, tf.Tensor]) -> object:
    if isinstance(gradient, tuple):
        return tuple(tf.TensorSpec([None, *one.shape[1:]], one.dtype) for one in gradient)
    return gradient
