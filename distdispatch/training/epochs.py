"""Counts a run in passes over its sources."""

import math
from collections.abc import Mapping

from distdispatch.checks import positive_number
from distdispatch.data.stream import Stream
from distdispatch.devices.cluster.messages import Exchange


class Lengths:
    """The batches in each entry's source. Where workers read shards, the longest one counts."""

    def __init__(self, streams: Mapping[str, Stream], exchange: Exchange) -> None:
        self._streams = streams
        self._lengths: dict[Stream, float | None] = {}
        distinct = list(dict.fromkeys(streams.values()))
        by_worker = exchange.share([stream.length for stream in distinct])
        for stream, *lengths in zip(distinct, *by_worker, strict=True):
            self._lengths[stream] = None if None in lengths else max(lengths)

    def steps_for(self, epochs: float, picks_per_step: int) -> int:
        """Returns the steps that take `epochs` times as many batches as all sources have.

        Raises:
            ValueError: A source never ends, or does not say how long it is.
        """
        epochs = positive_number("epochs", epochs, zero=True)
        total = 0.0
        for stream, length in self._lengths.items():
            if length is None:
                raise ValueError(
                    f"{stream.label} does not say how many batches it has, so it has no epochs. "
                    "Train for a number of steps, or state its length, as with "
                    "dataset.apply(tf.data.experimental.assert_cardinality(batches))."
                )
            if length == math.inf:
                raise ValueError(
                    f"{stream.label} never ends, so it has no epochs. Train for a number of "
                    "steps, or give one pass of it: no repeat(), and epochs=1 for slices."
                )
            total += length
        return math.ceil(round(epochs * total / picks_per_step, 6))  # 1.1 * 10 is above 11.

    def passes(self, counts: Mapping[str, int]) -> dict[str, float]:
        """Returns each entry's passes over its source, where the length is known."""
        lengths = {name: self._lengths[stream] for name, stream in self._streams.items()}
        return {name: counts[name] / n for name, n in lengths.items() if n and n != math.inf}
