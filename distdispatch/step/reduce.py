"""Sums the replicas' contributions, so that each has the whole batch's."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from distdispatch.devices.replicas import Replicas
from distdispatch.engines.collectives import Collectives
from distdispatch.engines.replicated import Replicated
from distdispatch.step.parts import Gradient, Part, SparseRows, Table, specs_with_any_rows


def reduce(
    collectives: Collectives,
    sums: Sequence[Sequence[tf.Tensor]],
    parts: Sequence[Part],
    tables: Sequence[Table],
) -> tuple[list[list[tf.Tensor]], list[Table]]:
    """Reduces each replica's `sums`, and a table for each part, in as few all-reduces as it can."""
    replicas = collectives.replicas
    packs = [pack for part in parts for pack in part.packs]
    columns = [list(column) for table in tables for column in zip(*table, strict=True)]
    is_summed = [pack.index_type is None and not pack.takes_maximum for pack in packs]
    summed = list(itertools.compress(columns, is_summed))
    totals = collectives.all_sum(
        [[*mine, *(column[slot] for column in summed)] for slot, mine in enumerate(sums)]
    )
    waiting = zip(*(mine[len(sums[0]) :] for mine in totals), strict=True)
    reduced = (
        next(waiting) if is_sum else _not_a_sum(collectives, column)
        for column, is_sum in zip(columns, is_summed, strict=True)
    )
    distinct = 1 if replicas.share_memory else len(replicas.ids)
    by_part = [list(zip(*itertools.islice(reduced, len(p.packs)), strict=True)) for p in parts]
    tables = [list(map(list, table[:distinct])) for table in by_part]
    return [mine[: len(sums[0])] for mine in totals], tables


def squared_norms(
    replicas: Replicas, parts: Sequence[Part], tables: Sequence[Table]
) -> list[list[tf.Tensor]]:
    """Takes a reduced table for each part, and returns its squared norm for each of its rows."""

    def squares(gradients: Sequence[Sequence[Gradient]]) -> list[tf.Tensor]:
        return [
            tf.zeros([], tf.float64) if part.packs[0].takes_maximum else sum_of_squares(some)
            for part, some in zip(parts, gradients, strict=True)
        ]

    if not parts:
        return []
    by_replica = [[list(mine)] for mine in zip(*tables, strict=True)]
    found = Replicated.of(replicas, squares, specs_with_any_rows(by_replica[0])).on_all(by_replica)
    return list(map(list, zip(*found, strict=True)))


def sum_of_squares(gradients: Sequence[Gradient]) -> tf.Tensor:
    """Returns it as float64, so that it can be added to that of other dtypes."""
    halves: dict[tf.DType, list[tf.Tensor]] = {}
    for gradient in gradients:
        values = _rows_summed(gradient) if isinstance(gradient, SparseRows) else gradient
        if values.dtype != tf.float64:
            values = tf.cast(values, tf.float32)  # The squares would overflow float16.
        halves.setdefault(values.dtype, []).append(tf.nn.l2_loss(values))
    return 2 * tf.add_n([tf.cast(tf.add_n(some), tf.float64) for some in halves.values()])


def _not_a_sum(collectives: Collectives, column: Sequence[Gradient]) -> Sequence[Gradient]:
    """Joins sparse gradients, which leaves their table alone, and takes the maximum of scales."""
    if isinstance(column[0], SparseRows):
        joined = map(collectives.all_gather, zip(*column, strict=True))
        return list(map(SparseRows, *joined))
    replicas, stacked, maxima = collectives.replicas, [], []
    for slot, value in enumerate(column):
        with replicas.on(slot):
            stacked.append(tf.expand_dims(value, 0))
    for slot, every in enumerate(collectives.all_gather(stacked)):
        with replicas.on(slot):
            maxima.append(tf.reduce_max(every, 0))
    return maxima


def _rows_summed(rows: SparseRows) -> tf.Tensor:
    """Adds up the values of equal indices. `tf.unique` would make the host wait for a GPU."""
    indices = tf.cast(rows.indices, tf.int64)
    order = tf.argsort(indices)
    ordered = tf.gather(indices, order)
    is_new = tf.concat([ordered[:1], ordered[:-1]], 0) != ordered
    places = tf.cumsum(tf.cast(is_new, tf.int64))
    return tf.math.unsorted_segment_sum(tf.gather(rows.values, order), places, tf.size(indices))
