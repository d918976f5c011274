"""The inside of tf.data's datasets and iterators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def length_of(dataset: tf.data.Dataset) -> float | None:
    """A dataset's elements: an int, `math.inf`, or None if only reading can tell."""
    with tf.device("CPU:0"):
        size = int(dataset.cardinality())
    if size == tf.data.INFINITE_CARDINALITY:
        return math.inf
    return None if size == tf.data.UNKNOWN_CARDINALITY else size


def flat_reader(iterator: Any) -> Callable[[], Sequence[tf.Tensor]]:
    """Reads a tf.data iterator without rebuilding each batch's nest, the slow part of `next`."""
    return functools.partial(
        tf.raw_ops.IteratorGetNext,
        iterator=iterator._iterator_resource,
        output_types=iterator._flat_output_types,
        output_shapes=iterator._flat_output_shapes,
    )


def save_position(iterator: Any) -> bytes:
    """Returns a tf.data iterator's state. The public way writes files, one set per iterator."""
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.FAIL.value,
    )
    return bytes(tf.io.serialize_tensor(state).numpy())


def restore_position(iterator: Any, state: bytes) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


def dataset_traits(dataset: Any) -> tuple[set[str], bool]:
    """Returns the stateful ops in a dataset's functions, and whether a stage is random by itself.

    The public way is to serialise the dataset, which copies all of its arrays.
    """
    ops, unseeded = set(), False
    for stage in _stages(dataset):
        for wrapper in stage._functions():
            graph = wrapper.function.graph.as_graph_def()
            nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
            ops |= {node.op for node in nodes}
        if hasattr(stage, "_seed2"):
            unseeded |= not (int(stage._seed) or int(stage._seed2))
        unseeded |= getattr(stage, "_deterministic", None) == "false"
    return ops, unseeded or dataset.options().deterministic is False


def shuffles_in(dataset: Any) -> list[Any]:
    """The stages of a dataset that shuffle anew in each epoch."""
    return [s for s in _stages(dataset) if getattr(s, "_reshuffle_each_iteration", False)]


def open_shuffles(position: bytes) -> int:
    """How many shuffles, at least, have their epoch count in a saved position."""
    return position.count(b"epoch_num_random_samples")


def _stages(dataset: Any) -> list[Any]:
    found, waiting = {}, [dataset]
    while waiting:
        if id(stage := waiting.pop()) not in found:
            found[id(stage)] = stage
            waiting += stage._inputs()
    return list(found.values())
