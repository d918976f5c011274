"""Makes a stage of a tf.data pipeline again, on other inputs.

The copy runs the stage's own op with the stage's own tensors and traced functions. Calling `map`
again would trace the user's function again, whose closure may have changed since.
"""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.python.data.util import nest, structure
from tensorflow.python.framework import op_def_registry

from distdispatch.compat.datasets import kind_of

_OPS = {
    "AssertCardinality": "AssertCardinalityDataset",
    "Batch": "BatchDatasetV2",
    "Cache": "CacheDatasetV2",
    "Concatenate": "ConcatenateDataset",
    "DirectedInterleave": "DirectedInterleaveDataset",
    "Filter": "FilterDataset",
    "FlatMap": "FlatMapDataset",
    "GroupByWindow": "GroupByWindowDataset",
    "IgnoreErrors": "IgnoreErrorsDataset",
    "Interleave": "InterleaveDataset",
    "Map": "MapDataset",
    "PaddedBatch": "PaddedBatchDatasetV2",
    "ParallelBatch": "ParallelBatchDataset",
    "ParallelInterleave": "ParallelInterleaveDatasetV4",
    "ParallelMap": "ParallelMapDatasetV2",
    "Prefetch": "PrefetchDataset",
    "Random": "RandomDatasetV2",
    "Rebatch": "RebatchDatasetV2",
    "Repeat": "RepeatDataset",
    "Scan": "ScanDataset",
    "Shard": "ShardDataset",
    "Shuffle": "ShuffleDatasetV3",
    "Skip": "SkipDataset",
    "Take": "TakeDataset",
    "TakeWhile": "TakeWhileDataset",
    "Unbatch": "UnbatchDataset",
    "Unique": "UniqueDataset",
    "Window": "WindowDataset",
    "Zip": "ZipDataset",
}


def can_remake(stage: tf.data.Dataset) -> bool:
    is_tensorflows = type(stage).__module__.startswith("tensorflow.python.data.")
    return is_tensorflows and kind_of(stage) in (*_OPS, "Options", "Restructured")


def remade(stage: tf.data.Dataset, inputs: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    """Returns a stage like this one. A shuffle starts at its first epoch, and a cache is empty.

    The caller keeps `stage` alive, since it owns any Python functions that the copy calls.
    """
    if kind_of(stage) == "Options":
        return inputs[0].with_options(stage.options())
    if kind_of(stage) == "Restructured":
        return with_spec_of(stage, inputs[0])
    op = op_def_registry.get(_op_of(stage))
    variants = [dataset._variant_tensor for dataset in inputs]
    special = _special_arguments(stage)
    arguments = {}
    for argument in op.input_arg:
        if argument.type != tf.variant:
            arguments[argument.name] = _argument(stage, argument.name, special)
        else:
            arguments[argument.name] = variants if argument.number_attr else variants.pop(0)
    for attribute in op.attr:
        if (value := _argument(stage, attribute.name, special)) is not None:
            arguments[attribute.name] = value
    variant = getattr(tf.raw_ops, op.name)(**arguments)
    return tf.data.experimental.from_variant(variant, stage.element_spec)


def with_spec_of(stage: tf.data.Dataset, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset`, with its tensors nested as those of `stage` are."""
    return tf.data.experimental.from_variant(dataset._variant_tensor, stage.element_spec)


def _op_of(stage: tf.data.Dataset) -> str:
    if type(stage).__name__ == "ParallelInterleaveDataset":  # Behind `num_parallel_reads`.
        return "LegacyParallelInterleaveDatasetV2"
    return _OPS[kind_of(stage)]


def _argument(stage: tf.data.Dataset, name: str, special: dict[str, object]) -> object:
    """A stage keeps most of its op's arguments under their own names."""
    return special[name] if name in special else getattr(stage, f"_{name}", None)


def _special_arguments(stage: tf.data.Dataset) -> dict[str, object]:
    kind = kind_of(stage)
    found = {**stage._flat_structure, "metadata": None}
    if kind == "GroupByWindow":
        for name in ("key_func", "reduce_func", "window_size_func"):
            function = getattr(stage, f"_{name}").function
            found |= {name: function, f"{name}_other_arguments": function.captured_inputs}
    elif stage._functions():
        function = stage._functions()[0].function
        found |= {"f": function, "predicate": function, "other_arguments": function.captured_inputs}
    if kind in ("Shuffle", "Random"):
        found["seed_generator"] = tf.raw_ops.DummySeedGenerator()
        found["rerandomize_each_iteration"] = getattr(stage, "_rerandomize", None)
    elif kind == "AssertCardinality":
        found["cardinality"] = stage._expected_cardinality
    elif kind == "Cache":
        found["cache"] = tf.raw_ops.DummyMemoryCache()
    elif kind == "PaddedBatch":
        found["padded_shapes"] = nest.flatten(stage._padded_shapes)
        found["padding_values"] = nest.flatten(stage._padding_values)
    elif kind == "Prefetch":
        found["legacy_autotune"] = int(stage._buffer_size) == tf.data.AUTOTUNE
    elif kind == "Scan":
        state = structure.to_tensor_list(stage._state_structure, stage._initial_state)
        found |= {"initial_state": state, "preserve_cardinality": True}
    elif kind == "IgnoreErrors":
        found["log_warning"] = True  # The stage does not remember whether it was asked to.
    return found
