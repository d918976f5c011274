"""Brings the checkpoints of older run directories up to date. No other module knows of them.

Each `_from_N` turns a manifest of format N into one of format N + 1, in memory. The files stay as
they are. docs/formats.md lists the differences.
"""

import enum
import io
import itertools
import math
import re
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distdispatch import run_format
from distdispatch.compat import datasets as data_compat
from distdispatch.compat import shuffle_states
from distdispatch.data.dataset_stream import DatasetStream
from distdispatch.data.pipeline import Pipeline
from distdispatch.data.reader import Reader, Record
from distdispatch.data.stream import ShardedStream, SourceStream, Stream, StreamState
from distdispatch.devices.batches import on_host
from distdispatch.run_format import Manifest
from distdispatch.training.saving.keys import is_learning_rate, keys_of, kind_of

_NO_FINGERPRINT = "format 1"
_MOST_BATCHES_COMPARED = 2000
_BATCHES_COMPARED = 8  # At the least, and into the next pass.

_Digest = list[int]  # A hash for each tensor of a batch.


def upgraded_manifest(file: run_format.Checkpoint) -> Manifest:
    """Returns a checkpoint's whole manifest, in today's format.

    Raises:
        DamagedError: It lacks what its format has.
    """
    manifest = file.full_manifest()
    with file.parsing():
        if manifest["format"] < 2:
            _from_1(manifest, file)
        if manifest["format"] < 3 and "best" not in manifest:
            _from_2(manifest, file)
    return manifest


def upgraded_position(state: StreamState, stream: Stream) -> StreamState:
    """Finishes the upgrade of a position of format 1, which takes the source itself.

    Such a position has no fingerprint. For a dataset it is tf.data's own record, and only reading
    on from that tells whether a count can replace it.
    """
    if state["source"] != _NO_FINGERPRINT:
        return state
    source = stream.inner if isinstance(stream, ShardedStream) else stream
    assert isinstance(source, SourceStream)
    old: dict[str, Any] = dict(state)
    state = state.copy()
    state["source"] = source.fingerprint
    if not isinstance(source, DatasetStream):
        if "parts" in old:
            state["source"] = "a dataset"
    elif old["position"] is not None and old["repeats"] == source.repeats:
        # The iterator's state, and then a state for each shuffle that it may lack.
        first, *shuffles = map(io.BytesIO(old["position"]).read, old["parts"])
        record = Record(first, old["taken"], 0, list(map(shuffle_states.epoch_in, shuffles)))
        with on_host():
            verdict = _judge(record, source)
        if verdict is _Verdict.RECORD:
            state["record"] = {**vars(record), "is_needed": True}
        elif verdict is _Verdict.CHANGED:
            state["source"] = "another dataset"
    return state


def _from_1(manifest: Manifest, file: run_format.Checkpoint) -> None:
    records = manifest["variables"]
    rates: dict[str | None, dict[str, float]] = {}
    for index, key in enumerate(keys_of(records, manifest["models"])):
        record = records[index]
        record["key"] = key
        if is_learning_rate(record):
            record["settings"] = None
            rates.setdefault(record["entry"], {})[key] = float(file.array(index))
    for state in itertools.chain(*manifest["sources"].values()):
        state["source"] = _NO_FINGERPRINT
    means = {"metrics": manifest["metrics"], "gradient_norms": {}, "cosines": {}}
    loop = {"means": means, "rows": {}, "picks": {}, "steps": 0, "seconds": 0.0}
    manifest.update(
        optimizers={entry: {"generation": 0, "variables": None} for entry in manifest["entries"]},
        learning_rates={entry: own for entry, own in rates.items() if len(own) == 1},
        hooks={"windows": {"loop": loop}},
        owed=[],
    )


def _from_2(manifest: Manifest, file: run_format.Checkpoint) -> None:
    records, hooks = manifest["variables"], manifest.pop("hooks")
    _name_optimizer_kinds(records)
    for state in itertools.chain(*manifest["sources"].values()):
        key = state.pop("position")
        position = None if key is None else file.member(f"positions/{key}")
        state["checksums"] = []
        if state["source"] == _NO_FINGERPRINT:
            state["position"] = position
        elif "record" in state:
            state["record"]["state"] = position
    windows, validation = hooks.pop("windows"), hooks.pop("validation", None)
    for window in windows.values():
        window.update(metric_states={}, timed_picks={})
        window["means"]["seconds"] = {}
    for name, callback in hooks.items():
        indices = [i for i, r in enumerate(records) if r["key"].startswith(f"callback/{name}/")]
        if indices:
            arrays = [file.array(index).copy() for index in indices]
            callback["state"]["own"] = {
                attribute: _with_arrays(value, arrays)
                for attribute, value in callback["state"]["own"].items()
            }
    manifest["state"] = {
        "totals": {key: manifest[key] for key in ("step", "counts", "planned_counts", "metrics")},
        "picker": manifest.pop("picker"),
        "phases": {key: manifest.pop(key) for key in ("optimizers", "learning_rates")},
        "positions": manifest.pop("sources"),
        "schedule": {"windows": windows, "pending": manifest.pop("owed")},
        "callbacks": hooks,
        "validation": validation and {**validation, "data": None},
    }


def _name_optimizer_kinds(records: list[run_format.Record]) -> None:
    """Goes by Keras's default names. The kind of an optimizer that the user named stays unknown."""
    kinds = {
        name.lower(): kind_of(value)
        for name, value in vars(keras.optimizers).items()
        if isinstance(value, type) and issubclass(value, keras.Optimizer)
    }
    for record in records:
        if record["role"] == "optimizer":
            folders = record["name"].split("/")[:-1] or [""]
            record["kind"] = kinds.get(re.sub(r"_\d*", "", folders[-1]).lower())


def _with_arrays(value: object, arrays: list[np.ndarray]) -> object:
    """Replaces each `{"array": number}` in a Keras callback's attribute with that array."""
    if isinstance(value, list):
        return [_with_arrays(part, arrays) for part in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    return {kind: arrays[content] if kind == "array" else _with_arrays(content, arrays)}


class _Verdict(enum.Enum):
    """How to go on from a record."""

    COUNT = "the count gives the same batches"
    RECORD = "only the record gives them"
    CHANGED = "the pipeline or its values are not those of the record"


def _judge(record: Record, stream: DatasetStream) -> _Verdict:
    """Reads on from the record and from the count.

    They differ if something else, such as `evaluate`, took epochs from the old run's shuffles.
    """
    pipeline, first_epochs = stream.pipeline, stream.first_epochs or []
    length = 0 if stream.length in (None, math.inf) else int(stream.length or 0)
    stream.close()
    if any(map(data_compat.cache_file_of, pipeline.caches)):
        return _Verdict.COUNT  # Such a record names files that have since been merged or deleted.
    if not _buffers_fit(record, pipeline):
        return _Verdict.CHANGED
    if not pipeline.can_replace([*pipeline.epoch_counters(), *pipeline.caches]):
        return _Verdict.RECORD  # Reading on would move the user's shuffles.
    count = _BATCHES_COMPARED
    if not pipeline.needs_record:
        count = min(count + length, _MOST_BATCHES_COMPARED)
    try:
        reader = Reader(pipeline, first_epochs, has_own_caches=True)
        reader.restore(record)
        recorded = _digests(reader, count)
    except tf.errors.OpError:
        return _Verdict.CHANGED
    if pipeline.needs_record:
        return _Verdict.RECORD
    counted = _digests(Reader(pipeline, first_epochs, record.read, has_own_caches=True), count)
    if recorded == counted:
        return _Verdict.COUNT
    return _Verdict.CHANGED if _have_same_order(recorded, counted) else _Verdict.RECORD


def _buffers_fit(record: Record, pipeline: Pipeline) -> bool:
    """tf.data takes a buffer of another size without complaint, and then loses elements."""
    shuffles = [s for s in pipeline.stages if data_compat.kind_of(s) == "Shuffle"]
    sizes = {data_compat.settings_of(shuffle)["buffer_size"] for shuffle in shuffles}
    if pipeline.has_inner_shuffles or min(sizes, default=0) < 0:
        return True
    return shuffle_states.largest_buffer(record.state) in {0, *sizes}


def _digests(reader: Reader, count: int) -> list[_Digest]:
    def digest(tensor: tf.Tensor) -> int:
        array = np.asarray(tensor)
        return hash(tuple(array.flat) if array.dtype == object else array.tobytes())

    return [
        [digest(t) for t in tf.nest.flatten(batch, expand_composites=True) if t is not None]
        for batch in itertools.islice(reader.iterator, count)
    ]


def _have_same_order(one: list[_Digest], other: list[_Digest]) -> bool:
    """Whether some tensor, such as the inputs, varies from batch to batch and is equal in both."""
    columns = zip(zip(*one, strict=True), zip(*other, strict=True), strict=False)
    return any(ours == theirs and len(set(ours)) > 2 for ours, theirs in columns)
