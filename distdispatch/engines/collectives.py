"""Sums and joins over the replicas, as ops of the graph being traced."""

import functools
import itertools
from collections.abc import Hashable, Sequence

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import local
from distdispatch.devices.batches import on_host
from distdispatch.devices.cluster import watchdog
from distdispatch.devices.replicas import Replicas
from distdispatch.engines import packing
from distdispatch.engines.replicated import Replicated, trace_as_one_device
from distdispatch.engines.tracing import Trace, specs_of

# Clusters count apart, because their workers must agree and may have local jobs too.
_group_keys = {False: itertools.count(2_000_000, 2), True: itertools.count(1_000_000_000, 2)}
# No all-reduce on a GPU takes bfloat16, and one of int32 aborts a cluster's collectives.
_SUMMED_DTYPES = (tf.float32, tf.float16, tf.float64, tf.int64)


class Collectives:
    """One job's all-reduces. They have a group of their own, so other jobs need no lock.

    Lists hold a value for each replica in this process. Every worker must make its `Collectives`
    in the same order, and run the same sums in the same order.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self._group_key = next(_group_keys[replicas.in_cluster])
        self._reducers: dict[Hashable, Replicated] = {}
        self._tables: dict[int, Trace] = {}

    def all_sum(self, values: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """Sums each replica's list of tensors, and returns the sums on each replica's device.

        Text has no sum, and is taken from this process's first replica.
        """
        replicas = self.replicas
        if replicas.count == 1 or not values[0]:
            return list(map(list, values))
        if replicas.share_memory:
            return [self._on_first_device(values)] * len(values)
        specs = specs_of(list(values[0]))
        if (key := tuple(specs)) not in self._reducers:
            # A collective takes its rank from its device, so one trace serves all replicas.
            trace = trace_as_one_device(self._across_devices, [specs])
            self._reducers[key] = Replicated(replicas, trace, frees_inputs=True)
        return self._reducers[key].on_all([[list(mine)] for mine in values])

    def all_gather(self, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Joins the replicas' tensors along axis 0, on each replica's device."""
        replicas = self.replicas
        if replicas.count == 1 or replicas.share_memory:
            with replicas.on(0):
                return [tf.concat(list(values), 0)] * len(values)
        shapes, padded = [], []
        for slot, value in enumerate(values):
            with replicas.on(slot):
                shapes.append(tf.shape(value))
        with on_host():
            lengths = self._table(tf.stack(shapes)[:, :1])[:, 0]
            around = tf.cumsum(lengths, exclusive=True), tf.cumsum(lengths, 0, True, True)
        for slot, (replica, value) in enumerate(zip(replicas.ids, values, strict=True)):
            with on_host():
                sizes = [tf.stack([rows[replica], *value.shape[1:]]) for rows in around]
            with replicas.on(slot):
                # Not `tf.pad`, which has no GPU kernel for int64.
                before, after = (tf.zeros(size, value.dtype) for size in sizes)
                padded.append([tf.concat([before, value, after], 0)])
                padded[-1][0].set_shape([None, *value.shape[1:]])
        return [joined for (joined,) in self.all_sum(padded)]

    def table(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Takes a row of numbers for each local replica, and returns all replicas' rows, now."""
        if not self.replicas.in_cluster:
            return list(map(list, rows))
        width = len(rows[0])
        if width not in self._tables:
            self._tables[width] = Trace(self._table, (tf.TensorSpec([len(rows), width], tf.int32),))
        with on_host():
            return list(self._tables[width](tf.constant(rows, tf.int32)).numpy().tolist())

    def _table(self, mine: tf.Tensor) -> tf.Tensor:
        """Stacks every worker's rows of int32, on the host. It reads from no GPU."""
        replicas = self.replicas
        if not replicas.in_cluster:
            return mine
        with on_host():
            around = [[replicas.ids[0], replicas.count - 1 - replicas.ids[-1]], [0, 0]]
            workers, key = replicas.place[1], self._group_key + 1
            return self._all_reduce(tf.pad(mine, around), workers, key, self._host_token, "auto")

    def _on_first_device(self, values: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
        """Small tensors travel as one, since each arrival has to wake a thread."""
        sums = list(values[0])
        for group in packing.groups(sums):
            terms = []
            for slot, mine in enumerate(values):
                with self.replicas.on(slot):
                    terms.append(packing.pack([mine[index] for index in group]))
            with self.replicas.on(0):
                parts = packing.unpack(_add(terms), [sums[index].shape for index in group])
            for index, part in zip(group, parts, strict=True):
                sums[index] = part
        return sums

    def _across_devices(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """One replica's side of an all-reduce of each tensor."""
        replicas, sums, last = self.replicas, list(tensors), list[tf.Tensor]()
        token = replicas.component(self._device_token, 0)
        hint = "nccl" if replicas.on_gpus and local.has_nccl() else "auto"
        for group in packing.groups(tensors, for_network=replicas.in_cluster):
            if tensors[group[0]].dtype == tf.string:
                continue
            packed = packing.pack([tensors[index] for index in group])
            # A cast waits for its turn, or all the wider copies would be held at once.
            with tf.control_dependencies([] if packed.dtype in _SUMMED_DTYPES else last):
                last = [self._all_reduce(packed, replicas.count, self._group_key, token, hint)]
            parts = packing.unpack(last[0], [tensors[index].shape for index in group])
            for index, part in zip(group, parts, strict=True):
                sums[index] = part
        return sums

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
    if terms[0].dtype == tf.string:
        return terms[0]
    if terms[0].dtype == tf.bool:
        return functools.reduce(tf.logical_or, terms)
    return tf.add_n(list(terms))
