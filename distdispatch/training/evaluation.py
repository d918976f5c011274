"""Passes over held-out data, which leave the training state as it was."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.data.stream import Cancelled, IsCancelled, ShardedStream, Stream
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch, on_host
from distdispatch.devices.cluster.messages import Exchange, fingerprint
from distdispatch.step.entry import Entry, Variant
from distdispatch.step.step import Step
from distdispatch.step.tasks import Variable
from distdispatch.training.outputs import as_arrays, joined
from distdispatch.training.reporting.report import Metrics


def evaluate(
    step: Step,
    entries: Mapping[str, Entry],
    streams: Mapping[str, Stream],
    exchange: Exchange,
    cancelled: IsCancelled | None,
) -> Metrics:
    """Reads each stream once, and runs all the entries that share it on each batch."""
    outcomes: dict[str, list[np.ndarray]] = {name: [] for name in streams}
    outputs: dict[str, list[Batch]] = {name: [] for name in streams}
    seen: set[Variant] = set()
    results: Metrics = {}
    for stream, names in readers_of(streams).items():
        with contextlib.ExitStack() as stack, on_host():
            for name in names:
                stack.callback(entries[name].forget_metrics)
            stack.enter_context(blaming_peers(exchange))
            trace_for([entries[name] for name in names], stream)
            for batch in batches_of(stream, exchange, cancelled):
                for name in names:
                    work = entries[name].work(batch)
                    layout = work.variant.program.layout
                    if work.variant not in seen:
                        seen.add(work.variant)
                        stack.enter_context(unchanged(layout.written))
                    outcome, *tensors = step.prepare([work])().tensors
                    outcomes[name].append(outcome.numpy())
                    outputs[name].append(as_arrays(layout.predictions, tensors))
            results |= {name: entries[name].summarise(outcomes[name]).metrics for name in names}
        for name in names:
            results[name] |= entries[name].task.scores(joined(outputs.pop(name)))
    return {name: results[name] for name in streams}


def trace_for(entries: Iterable[Entry], stream: Stream) -> None:
    """Token ids of an open length would be traced for the first length, and then for any."""
    specs = [] if stream.signature is None else tf.nest.flatten(stream.signature)
    if any(spec.dtype.is_integer and spec.shape[1:].as_list() == [None] for spec in specs):
        for entry in entries:
            entry.expect(stream.signature)


def readers_of(streams: Mapping[str, Stream]) -> dict[Stream, list[str]]:
    """Returns the entries that read each stream."""
    readers: dict[Stream, list[str]] = {}
    for name, stream in streams.items():
        readers.setdefault(stream, []).append(name)
    return readers


@contextlib.contextmanager
def blaming_peers(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        exchange.blame_peers(error)
        raise


@contextlib.contextmanager
def unchanged(variables: Sequence[Variable]) -> Iterator[None]:
    """Puts back seeds and statistics, which a pass may write even when it does not train."""
    copies = [copy for variable in variables for copy in scopes.copies(variable)]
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


def batches_of(
    stream: Stream, exchange: Exchange, cancelled: IsCancelled | None = None
) -> Iterator[Batch]:
    """Yields a stream's batches, in step with the other workers."""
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
