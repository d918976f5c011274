"""Predictions, through the step's own path, which leave the training state as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from distdispatch.data.stream import Stream
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch, on_host
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.step.averages import Averages
from distdispatch.step.entry import Entry
from distdispatch.step.step import Step
from distdispatch.terminal import progress_bar
from distdispatch.text import listing
from distdispatch.training import evaluation
from distdispatch.training.outputs import as_arrays, joined


def predict_all(
    predict: Callable[[Sequence[str], Stream], Iterator[dict[str, Batch]]],
    streams: Mapping[str, Stream],
    shows_progress: bool,
) -> dict[str, Batch]:
    """Reads each stream once, and returns each entry's outputs for all its rows.

    Args:
        predict: Yields some entries' outputs for each batch of a stream.
        streams: By entry.
        shows_progress: Whether a terminal gets a bar.
    """
    outputs: dict[str, Batch] = {}
    for stream, names in evaluation.readers_of(streams).items():
        found, description = [], f"predicting {listing(names)}"
        with progress_bar(stream.length, is_shown=shows_progress) as advance:
            for batch in predict(names, stream):
                found.append(batch)
                advance(description)
        outputs |= joined(found)
    return {name: outputs[name] for name in streams}


def predict_batches(
    step: Step, entries: Mapping[str, Entry], stream: Stream, exchange: Exchange, averages: Averages
) -> Iterator[dict[str, Batch]]:
    """Yields each entry's outputs for each batch of one stream, as NumPy arrays."""
    # What predicting writes, such as an RNN's state, goes from batch to batch and nowhere else.
    own_state: dict[int, np.ndarray] = {}

    def predict(entry: Entry, batch: Batch) -> Batch:
        work = entry.work(batch)
        layout = work.variant.program.layout
        with evaluation.unchanged(layout.written):
            for variable in (v for v in layout.written if id(v) in own_state):
                scopes.write(variable, own_state[id(variable)])
            _, *tensors = step.prepare([work])().tensors
            own_state.update((id(variable), scopes.read(variable)) for variable in layout.written)
        return as_arrays(layout.predictions, tensors)

    evaluation.trace_for(entries.values(), stream)
    for batch in evaluation.batches_of(stream, exchange):
        with averages.in_use(), evaluation.blaming_peers(exchange), on_host():
            outputs = {name: predict(entry, batch) for name, entry in entries.items()}
        yield outputs
