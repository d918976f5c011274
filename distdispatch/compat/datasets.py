"""The inside of tf.data's datasets and iterators. A stage is one dataset in a pipeline."""

import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

# Some datasets are only a front for another one, which these attributes hold.
_FRONTS = ("_impl", "_mapped_dataset")
_SETTINGS = (
    "batch_size",
    "drop_remainder",
    "buffer_size",
    "count",
    "num_shards",
    "index",
    "seed",
    "seed2",
    "reshuffle_each_iteration",
    "rerandomize",
    "cycle_length",
    "block_length",
    "start",
    "stop",
    "step",
    "size",
    "shift",
    "stride",
    "deterministic",
)


def length_of(dataset: tf.data.Dataset) -> float | None:
    """A dataset's elements: an int, `math.inf`, or None if only reading can tell."""
    with tf.device("CPU:0"):
        size = int(dataset.cardinality())
    if size == tf.data.INFINITE_CARDINALITY:
        return math.inf
    return None if size == tf.data.UNKNOWN_CARDINALITY else size


def flat_reader(iterator: tf.data.Iterator) -> Callable[[], Sequence[tf.Tensor]]:
    """Reads a tf.data iterator without rebuilding each batch's nest, the slow part of `next`."""
    return functools.partial(
        tf.raw_ops.IteratorGetNext,
        iterator=iterator._iterator_resource,
        output_types=iterator._flat_output_types,
        output_shapes=iterator._flat_output_shapes,
    )


def save_position(iterator: tf.data.Iterator) -> bytes:
    """Returns a tf.data iterator's state. The public way writes files, one set per iterator."""
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.FAIL.value,
    )
    return bytes(tf.io.serialize_tensor(state).numpy())


def restore_position(iterator: tf.data.Iterator, state: bytes) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


def stages_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Every stage once, from the last one on. Saved positions list shuffles in this order."""
    found: dict[tf.data.Dataset, None] = {}
    waiting = [_behind_front(dataset)]
    while waiting:
        if (stage := waiting.pop()) not in found:
            found[stage] = None
            waiting += inputs_of(stage)
    return list(found)


def inputs_of(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [_behind_front(dataset) for dataset in stage._inputs()]


def kind_of(stage: tf.data.Dataset) -> str:
    """A stage's class in short, such as "Shuffle" or "ParallelMap"."""
    return type(stage).__name__.lstrip("_").removesuffix("Dataset")


def settings_of(stage: tf.data.Dataset) -> dict[str, int]:
    """The numbers and switches that a stage was made with, by their arguments' names."""
    settings = {}
    for name in _SETTINGS:
        value = getattr(stage, f"_{name}", None)
        if isinstance(value, str):
            settings[name] = int(value != "false")
        elif isinstance(value, int) or (isinstance(value, tf.Tensor) and value.shape.rank == 0):
            settings[name] = int(value)
    if kind_of(stage) == "Shuffle":
        settings.setdefault("reshuffle_each_iteration", True)  # It was given as None.
    return settings


def cache_file_of(stage: tf.data.Dataset) -> bytes:
    """The path that a cache was given. It is empty for a cache in memory."""
    return bytes(stage._filename.numpy())


def nodes_of(stage: tf.data.Dataset) -> list[NodeDef]:
    """The ops of a stage's functions. Serialising the dataset would copy all of its arrays."""
    nodes = []
    for wrapper in stage._functions():
        graph = wrapper.function.graph.as_graph_def()
        nodes += [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return nodes


def hides_stages(stage: tf.data.Dataset) -> bool:
    """Whether a stage reads datasets that are not among its inputs, as a closure over one does."""
    captured = [t for wrapper in stage._functions() for t in wrapper.function.captured_inputs]
    return kind_of(stage) == "Variant" or any(tensor.dtype == tf.variant for tensor in captured)


def _behind_front(dataset: tf.data.Dataset) -> tf.data.Dataset:
    for name in _FRONTS:
        if isinstance(inner := getattr(dataset, name, None), tf.data.Dataset):
            return _behind_front(inner)
    return dataset
