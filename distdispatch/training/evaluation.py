"""One pass over held-out data, which leaves the training state as it was."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from distdispatch.devices import scopes
from distdispatch.devices.cluster.messages import Exchange, fingerprint
from distdispatch.training.data.stream import ShardedStream, Stream
from distdispatch.training.step.step import Step


def evaluate(
    steps: Mapping[str, Step], streams: Mapping[str, Stream], exchange: Exchange
) -> dict[str, dict[str, Any]]:
    """Reads each stream once, and runs all the entries that share it on each batch."""
    replicas = exchange.replicas
    readers: dict[Stream, list[str]] = {}
    for name, stream in streams.items():
        readers.setdefault(stream, []).append(name)
    results = {}
    for stream, names in readers.items():
        outputs: dict[str, list[Any]] = {name: [] for name in names}
        try:
            for batch in _batches(stream, exchange):
                for name in names:
                    with steps[name].blamed(), replicas.one_thread_at_a_time():
                        outputs[name].append(steps[name].traces(batch).numpy())
        except BaseException as error:
            exchange.blame_peers(error)
            for name in () if replicas.in_cluster else names:
                steps[name].forget_metrics()
            raise
        results.update({name: steps[name].take_metrics(outputs[name]) for name in names})
    return {name: results[name] for name in streams}


@contextlib.contextmanager
def unchanged(variables: Sequence[Any]) -> Iterator[None]:
    """Puts back seeds and statistics, which a loss function changes even when it is evaluated."""
    copies = [c for v in variables if not scopes.storage(v).trainable for c in scopes.copies(v)]
    before = [tf.identity(copy) for copy in copies]
    try:
        yield
    finally:
        for copy, value in zip(copies, before, strict=True):
            copy.assign(value, read_value=False)


def _batches(stream: Stream, exchange: Exchange) -> Iterator[Any]:
    while True:
        batch = stream.next()
        if isinstance(stream, ShardedStream):
            if all(exchange.share(batch is None)):
                return
            batch = batch or stream.nothing()
        elif exchange.replicas.in_cluster:
            exchange.require_same_batches({stream.label: fingerprint(batch)})
        if batch is None:
            return
        yield batch
