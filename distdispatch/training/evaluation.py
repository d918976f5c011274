"""One pass over held-out data, which leaves the training state as it was."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.data.stream import Cancelled, IsCancelled, ShardedStream, Stream
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch, on_host
from distdispatch.devices.cluster.messages import Exchange, fingerprint
from distdispatch.step.launcher import Launcher
from distdispatch.step.tasks import Variable
from distdispatch.training.reporting.report import Metrics


def evaluate(
    launchers: Mapping[str, Launcher],
    streams: Mapping[str, Stream],
    exchange: Exchange,
    cancelled: IsCancelled | None,
) -> Metrics:
    """Reads each stream once, and runs all the entries that share it on each batch."""
    readers: dict[Stream, list[str]] = {}
    for name, stream in streams.items():
        readers.setdefault(stream, []).append(name)
    results = {}
    for stream, names in readers.items():
        outcomes: dict[str, list[np.ndarray]] = {name: [] for name in names}
        try:
            for batch in _batches(stream, exchange, cancelled):
                for name in names:
                    step = launchers[name].step
                    with step.blamed(), on_host():
                        outcomes[name].append(step.run(*launchers[name].ready(batch))[0].numpy())
        except BaseException as error:
            exchange.blame_peers(error)
            for name in names:
                launchers[name].step.forget_metrics()
            raise
        for name in names:
            results[name] = launchers[name].step.summarise(outcomes[name]).metrics
    return {name: results[name] for name in streams}


@contextlib.contextmanager
def unchanged(variables: Sequence[Variable]) -> Iterator[None]:
    """Puts back seeds and statistics, which a loss function changes even when it is evaluated."""
    copies = [c for v in variables if not scopes.storage(v).trainable for c in scopes.copies(v)]
    before = []
    for copy in copies:
        with tf.device(copy.device):
            before.append(copy.read_value())
    try:
        yield
    finally:
        for copy, value in zip(copies, before, strict=True):
            with tf.device(copy.device):
                copy.assign(value, read_value=False)


def _batches(stream: Stream, exchange: Exchange, cancelled: IsCancelled | None) -> Iterator[Batch]:
    if exchange.replicas.in_cluster:
        cancelled = None  # One worker alone must not leave.
    while True:
        if cancelled is not None and cancelled():
            raise Cancelled("The evaluation was given up.")
        batch = stream.next(cancelled)
        if isinstance(stream, ShardedStream):
            if all(exchange.share(batch is None)):
                return
            batch = batch or stream.nothing()
        elif exchange.replicas.in_cluster:
            exchange.require_same_batches({stream.label: fingerprint(batch)})
        if batch is None:
            return
        yield batch
