"""Where the time of the steps goes."""

import collections
import logging
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from distdispatch.data.stream import Stream

# A pick, the seconds of its step, and those of the wait for its batch if they are known.
Timing: TypeAlias = tuple[int, float, float | None]

_logger = logging.getLogger("distdispatch")
_LEAST_WAIT = 0.5  # Seconds. Less is not worth a line, and may be chance.
_FOR_PYTHON = (
    "It runs Python code. Prepare its batches beforehand, or on several threads with dd.Feeder."
)
_FOR_TF_DATA = (
    "End its pipeline with prefetch(tf.data.AUTOTUNE), give map num_parallel_calls, or cache() it."
)


class StepClock:
    """Divides the time from the end of one step to the end of the next.

    On GPUs batches are read while the step before is running. Only what outlasts it is a wait.
    """

    def __init__(self) -> None:
        self._last_end = time.perf_counter()

    def timings(self, picks: Sequence[int], reads: Sequence[float], end: float) -> list[Timing]:
        """Takes the next step. Its picks share its time equally, and each has its own wait.

        Args:
            picks: The step's.
            reads: When the first read began, and when each ended.
            end: When the step's outcome was on the host.
        """
        start, self._last_end = self._last_end, end
        edges = [max(moment, start) for moment in reads]
        step = (end - start - (edges[-1] - edges[0])) / len(picks)
        return [(pick, step, edges[i + 1] - edges[i]) for i, pick in enumerate(picks)]


def by_entry(timings: Iterable[Timing]) -> dict[int, list[Timing]]:
    found = collections.defaultdict(list)
    for timing in timings:
        found[timing[0]].append(timing)
    return dict(sorted(found.items()))


def mean_seconds(timings: Sequence[Timing]) -> dict[str, float]:
    means = {"step": statistics.fmean(step for _, step, _ in timings)}
    if waits := [wait for _, _, wait in timings if wait is not None]:
        means["input"] = statistics.fmean(waits)
    return means


class SlowSources:
    """Names, once, each source that has taken over a third of the time so far.

    Args:
        streams: By the index of the entry. Entries may share one.
    """

    def __init__(self, streams: Mapping[int, Stream]) -> None:
        self._streams = streams
        self._waits = dict.fromkeys(streams.values(), 0.0)  # Of those that have not been named.
        self._total = 0.0

    def add(self, timings: Iterable[Timing]) -> None:
        for pick, step, wait in timings:
            self._total += step + (wait or 0)
            if (stream := self._streams[pick]) in self._waits:
                self._waits[stream] += wait or 0
        for stream, waited in list(self._waits.items()):
            if waited > max(self._total / 3, _LEAST_WAIT):
                del self._waits[stream]
                _logger.warning(
                    "%s keeps the devices waiting for %.0f%% of the time. %s",
                    stream.label,
                    100 * waited / self._total,
                    _FOR_PYTHON if stream.may_block else _FOR_TF_DATA,
                )
