"""Turns the user's `data` into a stream for each entry."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import datasets as data_compat
from distdispatch.data.dataset_stream import DatasetStream
from distdispatch.data.python_stream import PythonStream
from distdispatch.data.stream import ShardedStream, Source, SourceStream, Stream
from distdispatch.devices import batches
from distdispatch.devices.replicas import Replicas
from distdispatch.feeding import feeder
from distdispatch.text import listing, suggestion

# A source, or a function that returns a worker's shard as one.
Openable: TypeAlias = Source | Callable[[tf.distribute.InputContext], Source]
Data: TypeAlias = Openable | Mapping[str, Openable]


def open_streams(
    data: Data,
    names: Sequence[str],
    replicas: Replicas,
    *,
    repeats: bool,
    required: Iterable[str] = (),
    must_end: bool = False,
) -> dict[str, Stream]:
    """Returns `{entry: stream}`. Entries that share a source share one stream.

    Args:
        data: `{entry: source}`, or one source for all.
        names: The entries.
        replicas: The devices that the batches are for.
        repeats: Whether a source starts again when it ends.
        required: The entries that must have a source.
        must_end: Whether this is for one pass, as in an evaluation.
    """

    def stream_of(source: Source, label: str, shards: int) -> SourceStream:
        _check(source, label, must_end)
        if isinstance(source, tf.data.Dataset):
            return DatasetStream(label, repeats, source, shards, is_trained=not must_end)
        return PythonStream(label, repeats, source)

    def opened(source: Openable, label: str) -> Stream:
        if not callable(source) or isinstance(source, Iterable):
            return stream_of(source, label, replicas.count)
        worker, workers = replicas.place
        with batches.on_host():
            shard = source(tf.distribute.InputContext(workers, worker, replicas.count))
        return ShardedStream(stream_of(shard, label, 1), len(replicas.ids))

    if not isinstance(data, Mapping):
        return dict.fromkeys(names, opened(data, "The shared source"))
    for name in data:
        if name not in names:
            raise ValueError(
                f"data has {name!r}, which is not an entry. {suggestion(str(name), names)}"
            )
    if missing := [name for name in required if name not in data]:
        raise ValueError(f"data has no source for {listing(missing)}. Give every entry one.")
    streams: dict[str, Stream] = {}
    one_shots: dict[int, Stream] = {}
    for name in filter(data.__contains__, names):
        source = data[name]
        streams[name] = one_shots.get(id(source)) or opened(source, f"The source of {name!r}")
        if isinstance(streams[name], PythonStream) and not feeder.is_restartable(source):
            one_shots[id(source)] = streams[name]
    return streams


def _check(source: Source, label: str, must_end: bool) -> None:
    arrays = (np.ndarray, tf.Tensor)
    if isinstance(source, arrays) or (
        isinstance(source, tuple) and source and any(isinstance(part, arrays) for part in source)
    ):
        raise TypeError(
            f"{label} is arrays, not batches. Use dd.Feeder(dd.slices((x, y)), batch_size=...) "
            "or a batched tf.data.Dataset."
        )
    if isinstance(source, tf.distribute.DistributedDataset):
        raise TypeError(f"{label} is already distributed. Pass the dataset of global batches.")
    if isinstance(source, str) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise TypeError(f"{label} must yield batches; got {source!r}.")
    if must_end and _is_endless(source):
        raise ValueError(f"{label} never ends. Use epochs=1 for slices, and no repeat().")


def _is_endless(source: Source) -> bool:
    if isinstance(source, tf.data.Dataset):
        return data_compat.length_of(source) == math.inf
    if isinstance(source, keras.utils.PyDataset):
        return source.num_batches is None
    return feeder.length_of(source) == math.inf
