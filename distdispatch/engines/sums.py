"""Sums and joins over the replicas, as ops of the graph being traced."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import local
from distdispatch.devices.batches import on_host
from distdispatch.devices.cluster import watchdog
from distdispatch.devices.replicas import Replicas

# Clusters count apart, because their workers must agree and may have local jobs too.
_group_keys = {False: itertools.count(2_000_000, 2), True: itertools.count(1_000_000_000, 2)}
# No all-reduce on a GPU takes bfloat16, and one of int32 aborts a cluster's collectives.
_SUMMED_DTYPES = (tf.float32, tf.float16, tf.float64, tf.int64)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one replica's elements lie in a joined tensor, counted as if it were flat.

    Attributes:
        own: The start and the length of what the replica brought.
        seen: The start and the length of what it got back.
        total: The length of all replicas' elements.
        shape: The shape of what it brought.
    """

    own: tuple[tf.Tensor, tf.Tensor]
    seen: tuple[tf.Tensor, tf.Tensor]
    total: tf.Tensor
    shape: tf.Tensor


class Sums:
    """One job's all-reduces. They have a group of their own, so other jobs need no lock.

    Lists hold a value for each replica in this process. Every worker must make its `Sums` in the
    same order, and run the same sums in the same order.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self._group_key = next(_group_keys[replicas.in_cluster])

    def across_devices(self, tensors: Sequence[tf.Tensor], slot: int) -> list[tf.Tensor]:
        """One replica's side of an all-reduce of each tensor, on the current device."""
        replicas = self.replicas
        token = replicas.component(self._device_token, slot)
        hint = "nccl" if replicas.on_gpus and local.has_nccl() else "auto"
        sums: list[tf.Tensor] = []
        for tensor in tensors:
            # A cast waits for its turn, or all the wider copies would be held at once.
            with tf.control_dependencies([] if tensor.dtype in _SUMMED_DTYPES else sums[-1:]):
                sums.append(self._all_reduce(tensor, replicas.count, self._group_key, token, hint))
        return sums

    def total(self, values: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """Sums each replica's list of tensors, and returns the sums on each replica's device."""
        replicas = self.replicas
        if replicas.count == 1:
            return [list(values[0])]
        if replicas.share_memory:
            with replicas.on(0):
                return [list(map(_add, zip(*values, strict=True)))] * len(values)
        totals = []
        for slot, tensors in enumerate(values):
            with replicas.on(slot):
                totals.append(self.across_devices(tensors, slot))
        return totals

    def table(self, rows: Sequence[tf.Tensor]) -> tf.Tensor:
        """Stacks every replica's vector of int32, on the host. It reads from no GPU."""
        replicas = self.replicas
        with on_host():
            mine = tf.stack(list(rows))
            if not replicas.in_cluster:
                return mine
            around = [[replicas.ids[0], replicas.count - 1 - replicas.ids[-1]], [0, 0]]
            workers, key = replicas.place[1], self._group_key + 1
            return self._all_reduce(tf.pad(mine, around), workers, key, self._host_token, "auto")

    def join(self, values: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], list[Place], tf.Tensor]:
        """Joins the replicas' tensors along axis 0, on each replica's device.

        Returns also each one's place, and whether their other axes agree. If they do not, each
        replica gets its own tensor back.
        """
        shapes = []
        for slot, value in enumerate(values):
            with self.replicas.on(slot):
                shapes.append(tf.shape(value))
        with on_host():
            table = self.table(shapes)
            lengths = tf.reduce_prod(table, 1)
            starts, total = tf.cumsum(lengths, exclusive=True), tf.reduce_sum(lengths)
            agree = tf.reduce_all(table[:, 1:] == table[:1, 1:])
            whole = tf.concat([[tf.reduce_sum(table[:, 0])], table[0, 1:]], 0)
            places, results = [], []
            for replica, shape in zip(self.replicas.ids, shapes, strict=True):
                own = starts[replica], lengths[replica]
                seen = tf.where(agree, 0, own[0]), tf.where(agree, total, own[1])
                places.append(Place(own, seen, total, shape))
                results.append(tf.where(agree, whole, shape))
        moves = [(p.own, p.seen, p.total, shape) for p, shape in zip(places, results, strict=True)]
        return self._overlay(values, moves), places, agree

    def share_out(self, values: Sequence[tf.Tensor], places: Sequence[Place]) -> list[tf.Tensor]:
        """The gradient of `join`: gives each replica its own rows of the sum of `values`."""
        return self._overlay(values, [(p.seen, p.own, p.total, p.shape) for p in places])

    def _overlay(
        self, values: Sequence[tf.Tensor], moves: Sequence[tuple[tf.Tensor, ...]]
    ) -> list[tf.Tensor]:
        """Lays each value at its place among zeros, sums them, and cuts out another place."""
        padded, results = [], []
        for slot, (value, (put, _, total, _)) in enumerate(zip(values, moves, strict=True)):
            with on_host():
                around = put[0][None], (total - put[0] - put[1])[None]
            with self.replicas.on(slot):
                # Not `tf.pad`, which has no GPU kernel for int64.
                before, after = (tf.zeros(length, value.dtype) for length in around)
                padded.append([tf.concat([before, tf.reshape(value, [-1]), after], 0)])
        for slot, (summed,) in enumerate(self.total(padded)):
            _, cut, _, shape = moves[slot]
            with on_host():
                start, length = cut[0][None], cut[1][None]
            with self.replicas.on(slot):
                results.append(tf.reshape(tf.slice(summed, start, length), shape))
        return results

    def _all_reduce(
        self, tensor: tf.Tensor, members: int, group_key: int, token: tf.Variable, hint: str
    ) -> tf.Tensor:
        dtype = _summed_dtype(tensor.dtype)
        flat = tf.reshape(tf.cast(tensor, dtype), [-1])
        # A key fixes a shape and a dtype, and TensorFlow never forgets one. So the key is made of
        # those two, which all workers agree on however often each has traced. The token keeps
        # all-reduces in order, so two of one key never overlap.
        key = tf.size(flat) * len(_SUMMED_DTYPES) + _SUMMED_DTYPES.index(dtype)

        def reduce(sent: tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.CollectiveReduceV2(
                input=sent,
                group_size=members,
                group_key=group_key,
                instance_key=key,
                ordering_token=[token.handle],
                merge_op="Add",
                final_op="Id",
                communication_hint=hint,
            )

        summed = watchdog.counted(reduce, flat, token) if self.replicas.in_cluster else reduce(flat)
        result = tf.cast(tf.reshape(summed, tf.shape(tensor)), tensor.dtype)
        result.set_shape(tensor.shape)
        return result

    @functools.cached_property
    def _device_token(self) -> tf.Variable:
        with graphs.at_top_level(self.replicas.strategy):
            return watchdog.new_counter()

    @functools.cached_property
    def _host_token(self) -> tf.Variable:
        with graphs.at_top_level(), on_host():
            return watchdog.new_counter()


def _summed_dtype(dtype: tf.DType) -> tf.DType:
    if dtype in _SUMMED_DTYPES:
        return dtype
    return tf.float32 if dtype.is_floating else tf.int64


def _add(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    if terms[0].dtype == tf.bool:
        return functools.reduce(tf.logical_or, terms)
    return tf.add_n(list(terms))
