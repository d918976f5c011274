"""What a step of several picks does with the gradients of one part of the variables.

Each stage adds its ops to the graph being traced. It takes a flat list of tensors and returns one,
since Python calls several stages in each step and nests would cost more than a small one takes.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

from distdispatch.devices.batches import on_host
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import specs_of
from distdispatch.step import update
from distdispatch.step.setting import Setting
from distdispatch.step.stages import all_sum
from distdispatch.step.update import Part

Tensors: TypeAlias = Sequence[tf.Tensor]
# A row for each replica in this process, with a gradient for each variable. Once they have been
# summed, replicas that share their memory have one row between them.
Table: TypeAlias = Sequence[Tensors]


def total(setting: Setting, part: Part, gradients: Tensors) -> Tensors:
    """Returns the squared norm of the sums over the replicas, and then those sums."""
    summed = _summed(setting, rows_of(gradients, len(part.variables)))
    return [_squares(setting, summed), *flat(summed)]


def total_and_move(setting: Setting, part: Part, gradients: Tensors, *scale: tf.Tensor) -> Tensors:
    """`total` and `move` in one call, which returns the squared norm alone."""
    squares, *summed = total(setting, part, gradients)
    _move(setting, part, rows_of(summed, len(part.variables)), *scale)
    return [squares]


def products(setting: Setting, part: Part, gradients: Tensors) -> Tensors:
    """Takes a table for each pick. Returns the Gram matrix of their sums, and then those sums."""
    rows = rows_of(gradients, len(part.variables))
    picks = [_summed(setting, table) for table in rows_of(rows, len(setting.sums.replicas.ids))]
    with setting.sums.replicas.on(0):
        gram = tf.zeros([len(picks)] * 2, tf.float64)
        for alike in zip(*(table[0] for table in picks), strict=True):
            # One variable at a time, or all would be held in float64 at once.
            with tf.control_dependencies([gram]):
                stacked = tf.stack([tf.cast(tf.reshape(g, [-1]), tf.float64) for g in alike])
            gram += tf.matmul(stacked, stacked, transpose_b=True)
    return [gram, *flat(map(flat, picks))]


def mix(setting: Setting, part: Part, sums: Tensors, weights: tf.Tensor) -> Tensors:
    """Takes the sums of `products`. Returns their weighted sum, after its squared norm."""
    replicas = setting.sums.replicas

    def weighted(slot: int, picks: Table, factors: Tensors) -> Tensors:
        terms = (map(update.scaled, alike, factors) for alike in zip(*picks, strict=True))
        return [tf.add_n(list(some)) for some in terms]

    with on_host():
        factors = tf.unstack(weights)
    rows = rows_of(sums, len(part.variables))
    by_replica = list(zip(*rows_of(rows, len(rows) // len(factors)), strict=True))
    once = Replicated.of(replicas, weighted, specs_of([by_replica[0], factors]))
    mixed = []
    for slot, picks in enumerate(by_replica):
        with replicas.on(slot):
            mixed.append(once.on(slot, picks, factors))
    return [_squares(setting, mixed), *flat(mixed)]


def move(
    setting: Setting, part: Part, sums: Tensors, squares: tf.Tensor, *scale: tf.Tensor
) -> Tensors:
    """Applies the sums, times `scale` if one is given. `squares` is the squared norm to clip by."""
    with on_host():
        clip = update.clip_factor(part.mover, squares)
        factors = [*scale] if clip is None else [tf.reduce_prod([clip, *scale])]
    _move(setting, part, rows_of(sums, len(part.variables)), *factors)
    return []


def rows_of(values: Sequence[tf.Tensor], width: int) -> Table:
    return [list(values[start : start + width]) for start in range(0, len(values), width)]


def flat(table: Iterable[Tensors]) -> list[tf.Tensor]:
    return list(itertools.chain.from_iterable(table))


def _summed(setting: Setting, table: Table) -> Table:
    replicas, sums = setting.sums.replicas, all_sum(setting, table)
    return sums[:1] if replicas.share_memory or replicas.count == 1 else sums


def _squares(setting: Setting, sums: Table) -> tf.Tensor:
    with setting.sums.replicas.on(0):
        return update.sum_of_squares(sums[0])


def _move(setting: Setting, part: Part, sums: Table, factor: tf.Tensor | None = None) -> None:
    replicas, updates = setting.sums.replicas, setting.updates

    def apply(slot: int, gradients: Tensors, factor: tf.Tensor | None) -> None:
        updates.move(slot, part, [update.scaled(gradient, factor) for gradient in gradients])

    specs, is_compiled = specs_of([sums[0], factor]), updates.is_compiled(part.variables)
    once = Replicated.of(replicas, apply, specs, jit_compile=is_compiled)
    once.on_all([(row, factor) for row in [*sums] * (len(replicas.ids) // len(sums))])
