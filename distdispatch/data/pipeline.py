"""Inspects the stages of a tf.data pipeline, to decide how it can be resumed."""

import functools
import graphlib
import math
import zlib
from collections.abc import Iterable
from typing import TypeAlias

import tensorflow as tf

from distdispatch.compat import dataset_copies
from distdispatch.compat import datasets as data_compat
from distdispatch.compat.datasets import inputs_of, kind_of, length_of, settings_of, stages_of
from distdispatch.devices.randomness import is_stateful_random

Stage: TypeAlias = tf.data.Dataset

_STATEFUL_PYTHON = {"PyFunc", "EagerPyFunc"}
_CHANGES_STATE = ("Assign", "ResourceScatter", "Rng", "StatefulUniform", "IteratorGet")
_IN_MEMORY = {"Tensor", "TensorSlice", "SparseTensorSlice", "Range", "Random"}
_ONE_FOR_ONE = {"Map", "ParallelMap", "Prefetch", "Options", "Restructured"}
_BATCHING = {"Batch", "ParallelBatch", "PaddedBatch"}
_OPENS_FILES = {"FlatMap", "Interleave", "ParallelInterleave"}
_OPENS_INPUTS_ONCE = {
    *_ONE_FOR_ONE,
    *_BATCHING,
    "Shuffle",
    "Zip",
    "Take",
    "Skip",
    "Shard",
    "Unbatch",
    "Filter",
    "AssertCardinality",
    *_OPENS_FILES,
    "GroupByWindow",
}
# TensorFlow ends the process if a record passes 2 GB.
_LARGEST_BUFFERS = 1 << 30
_BYTES_OF_UNKNOWN_SIZE = 1 << 16
_MOST_FILES = 1 << 14


class Pipeline:
    """The stages of a dataset.

    Attributes:
        last: The stage that gives the batches.
        stages: Every stage, after its inputs.
        shuffles: The stages that shuffle anew in each epoch.
        caches: The stages that cache, in memory or in files.
        cached: The stages behind a cache, whose order the cache keeps.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        found = stages_of(dataset)
        self.dataset = dataset
        self.last = found[0]
        order = graphlib.TopologicalSorter({stage: inputs_of(stage) for stage in found})
        self.stages = list(order.static_order())
        self.shuffles = [s for s in found if kind_of(s) == "Shuffle" and _counts_epochs(s)]
        self.caches = [stage for stage in found if kind_of(stage) == "Cache"]
        self.cached = _behind(self.caches)
        self._ops: dict[Stage, set[str]] = {}
        self._code: dict[Stage, int] = {}
        for stage in found:
            nodes = data_compat.nodes_of(stage)
            self._ops[stage] = {node.op for node in nodes}
            # A sum, since the order and names of traced functions differ from run to run.
            constants = [n.attr["value"].SerializeToString() for n in nodes if n.op == "Const"]
            self._code[stage] = sum(map(zlib.crc32, [*constants, *(n.op.encode() for n in nodes)]))
        self._all_ops = set().union(*self._ops.values())

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with any stage, setting, function, dtype, shape or length; not with values."""
        parts = [
            (kind_of(s), settings_of(s), self._code[s], length_of(s), _outline(s.element_spec))
            for s in stages_of(self.dataset)
        ]
        return f"{zlib.crc32(repr(parts).encode()):08x}"

    @property
    def runs_python(self) -> bool:
        return bool(self._all_ops & {*_STATEFUL_PYTHON, "PyFuncStateless"})

    @property
    def has_python_state(self) -> bool:
        return bool(self._all_ops & _STATEFUL_PYTHON)

    @property
    def reads_files(self) -> bool:
        sources = {kind_of(stage) for stage in self.stages if not inputs_of(stage)}
        return bool(sources - _IN_MEMORY) or any(
            op == "ReadFile" or "Dataset" in op for op in self._all_ops
        )

    @property
    def is_random(self) -> bool:
        """Whether another process may get other batches, or the same ones in another order."""
        return (
            any(is_unseeded(s) or settings_of(s).get("deterministic") == 0 for s in self.stages)
            or any(map(is_stateful_random, self._all_ops))
            or self.dataset.options().deterministic is False
        )

    def epoch_counters(self) -> list[Stage]:
        """The stages that count their epochs, less those whose order a cache keeps."""
        return [s for s in self.stages if _counts_epochs(s) and s not in self.cached]

    def can_replace(self, replaced: Iterable[Stage]) -> bool:
        """Whether every stage that follows these ones can be made again."""
        changed = set(replaced)
        for stage in self.stages:
            if changed.intersection(inputs_of(stage)):
                changed.add(stage)
        return all(map(dataset_copies.can_remake, changed))

    def late_shuffles(self) -> set[Stage]:
        """The shuffles of a chain that open only when read, and start at their second epoch.

        Stored runs were trained in that order, so it has to stay.
        """
        if len(self.shuffles) < 2:
            return set()
        late = _behind(stage for stage in self.stages if kind_of(stage) == "Shuffle")
        for stage in self.stages:
            if kind_of(stage) == "Concatenate":
                late.update(stages_of(inputs_of(stage)[1]))
        if any(self._has_state(stage) for stage in self.stages if stage not in late):
            return set()
        return late.intersection(self.shuffles)

    def inputs_per_element(self, stage: Stage) -> int | None:
        """How many elements of its input make one of `stage`, if they can be skipped there."""
        if self._has_state(stage) or not dataset_copies.can_remake(stage):
            return None
        if kind_of(stage) in _BATCHING:
            return settings_of(stage)["batch_size"]
        return 1 if kind_of(stage) in _ONE_FOR_ONE else None

    def period(self, stage: Stage) -> int | None:
        """The length of a repeat's passes, if each takes just one epoch of each of its shuffles."""
        if kind_of(stage) != "Repeat":
            return None
        [repeated] = inputs_of(stage)
        shuffled: set[Stage] = set()
        opened: list[Stage] = []
        inside = set(stages_of(repeated))
        for part in filter(inside.__contains__, self.stages):
            inputs = [one for one in inputs_of(part) if one in shuffled]
            opened += inputs
            if self._has_state(part) or data_compat.hides_stages(part):
                return None
            if inputs or _counts_epochs(part):
                if kind_of(part) not in _OPENS_INPUTS_ONCE:
                    return None
                shuffled.add(part)
        length = length_of(repeated)
        if len(set(opened)) < len(opened) or not length or length == math.inf:
            return None
        return int(length)

    @functools.cached_property
    def needs_record(self) -> bool:
        """Whether a resume would read ever more again, and tf.data's own record would be small."""
        stage = self.last
        while self.inputs_per_element(stage):
            [stage] = inputs_of(stage)
        ends = kind_of(stage) != "Repeat" and length_of(stage) not in (None, math.inf)
        if ends or self.period(stage) or self.has_cache:
            return False
        if any(map(self._has_state, self.stages)):
            return False
        opened = _behind(stage for stage in self.stages if kind_of(stage) in _OPENS_FILES)
        buffers = [
            _buffered_bytes(stage)
            for stage in self.stages
            if kind_of(stage) == "Shuffle" and not (stage in opened and _may_list_files(stage))
        ]
        return sum(buffers) <= _LARGEST_BUFFERS

    @property
    def has_cache(self) -> bool:
        return (
            bool(self.caches)
            or any(op.startswith("CacheDataset") for op in self._all_ops)
            or any(map(data_compat.hides_stages, self.stages))
        )

    @property
    def has_inner_shuffles(self) -> bool:
        return any(op.startswith("Shuffle") for op in self._all_ops)

    def _has_state(self, stage: Stage) -> bool:
        return any(
            op in _STATEFUL_PYTHON or is_stateful_random(op) or op.startswith(_CHANGES_STATE)
            for op in self._ops[stage]
        )


def is_unseeded(stage: Stage) -> bool:
    settings = settings_of(stage)
    return "seed2" in settings and not (settings["seed"] or settings["seed2"])


def _counts_epochs(stage: Stage) -> bool:
    settings = settings_of(stage)
    return bool(settings.get("reshuffle_each_iteration") or settings.get("rerandomize"))


def _behind(stages: Iterable[Stage]) -> set[Stage]:
    return {part for stage in stages for part in stages_of(stage)[1:]}


def _outline(spec: object) -> object:
    """A spec without the names and `repr`s that differ between versions of TensorFlow."""
    if isinstance(spec, dict):
        return sorted((str(key), _outline(part)) for key, part in spec.items())
    if isinstance(spec, tuple | list):
        return list(map(_outline, spec))
    if isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        sizes = None if spec.shape.rank is None else spec.shape.as_list()
        return type(spec).__name__, spec.dtype.name, sizes
    return type(spec).__name__


def _may_list_files(stage: Stage) -> bool:
    spec, length = stage.element_spec, length_of(stage)
    is_scalar = isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0
    return is_scalar and length is not None and length <= _MOST_FILES


def _buffered_bytes(shuffle: Stage) -> float:
    """An estimate of a shuffle's full buffer: infinite if it holds all of its input."""
    slots, length = settings_of(shuffle)["buffer_size"], length_of(shuffle)
    if slots < 0 or (length is not None and slots >= length):
        return math.inf
    size = 0
    for spec in tf.nest.flatten(shuffle.element_spec):
        is_known = isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string
        if is_known and spec.shape.is_fully_defined():
            size += spec.shape.num_elements() * spec.dtype.size
        else:
            size += _BYTES_OF_UNKNOWN_SIZE
    return slots * size
