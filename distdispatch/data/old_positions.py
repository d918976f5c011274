"""Positions in run directories of version 1, which are tf.data's own records."""

import enum
import io
import itertools

import numpy as np
import tensorflow as tf

from distdispatch.compat import datasets as data_compat
from distdispatch.compat import shuffle_states
from distdispatch.data.pipeline import Pipeline
from distdispatch.data.reader import Reader, Record
from distdispatch.data.stream import State

_MOST_BATCHES_COMPARED = 2000
_BATCHES_COMPARED = 8  # At the least, and into the next pass.

Digest = list[int]  # A hash for each tensor of a batch.


class Verdict(enum.Enum):
    """How to go on from a record."""

    COUNT = "the count gives the same batches"
    RECORD = "only the record gives them"
    CHANGED = "the pipeline or its values are not those of the record"


def record_of(state: State, position: bytes) -> Record:
    """A position is the iterator's state, and then a state for each shuffle that it may lack."""
    first, *shuffles = map(io.BytesIO(position).read, state["parts"])
    return Record(first, state["taken"], 0, list(map(shuffle_states.epoch_in, shuffles)))


def judge(record: Record, pipeline: Pipeline, first_epochs: list[int], length: int) -> Verdict:
    """Reads on from the record and from the count. `length` is a pass's, or 0 if unknown.

    They differ if something else, such as `evaluate`, took epochs from the old run's shuffles.
    """
    if any(map(data_compat.cache_file_of, pipeline.caches)):
        return Verdict.COUNT  # Such a record names files that have since been merged or deleted.
    if not _buffers_fit(record, pipeline):
        return Verdict.CHANGED
    if not pipeline.can_replace([*pipeline.epoch_counters(), *pipeline.caches]):
        return Verdict.RECORD  # Reading on would move the user's shuffles.
    count = _BATCHES_COMPARED
    if not pipeline.needs_record:
        count = min(count + length, _MOST_BATCHES_COMPARED)
    try:
        reader = Reader(pipeline, first_epochs, has_own_caches=True)
        reader.restore(record)
        recorded = _digests(reader, count)
    except tf.errors.OpError:
        return Verdict.CHANGED
    if pipeline.needs_record:
        return Verdict.RECORD
    counted = _digests(Reader(pipeline, first_epochs, record.read, has_own_caches=True), count)
    if recorded == counted:
        return Verdict.COUNT
    return Verdict.CHANGED if _have_same_order(recorded, counted) else Verdict.RECORD


def _buffers_fit(record: Record, pipeline: Pipeline) -> bool:
    """tf.data takes a buffer of another size without complaint, and then loses elements."""
    shuffles = [s for s in pipeline.stages if data_compat.kind_of(s) == "Shuffle"]
    sizes = {data_compat.settings_of(shuffle)["buffer_size"] for shuffle in shuffles}
    if pipeline.has_inner_shuffles or min(sizes, default=0) < 0:
        return True
    return shuffle_states.largest_buffer(record.state) in {0, *sizes}


def _digests(reader: Reader, count: int) -> list[Digest]:
    def digest(tensor: tf.Tensor) -> int:
        array = np.asarray(tensor)
        return hash(tuple(array.flat) if array.dtype == object else array.tobytes())

    return [
        [digest(t) for t in tf.nest.flatten(batch, expand_composites=True) if t is not None]
        for batch in itertools.islice(reader.iterator, count)
    ]


def _have_same_order(one: list[Digest], other: list[Digest]) -> bool:
    """Whether some tensor, such as the inputs, varies from batch to batch and is equal in both."""
    columns = zip(zip(*one, strict=True), zip(*other, strict=True), strict=False)
    return any(ours == theirs and len(set(ours)) > 2 for ours, theirs in columns)
