"""What a loop is given, and what it hands back."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from distdispatch.data.stream import Stream
from distdispatch.step import outcome
from distdispatch.step.entry import Entry
from distdispatch.training.loops.timing import Timing


class Source(NamedTuple):
    """An entry, and where its batches come from."""

    entry: Entry
    stream: Stream


@dataclasses.dataclass
class Span:
    """The steps from `start` up to at most `stop`, filled in as they finish.

    Attributes:
        names: The entries' names, by index.
        on_step: Called with the number of steps done, after each.
        is_profiled: Whether the profiler is recording, so that each step needs its name.
        step: The number of the first step that has not finished.
        picks: The picks of the finished steps, flat.
        outcomes: One for each of `picks`.
        grams: A step's picks and the Gram matrix of their gradients, where it was computed.
        timings: For the picks of the steps that traced nothing and were no entry's first.
        exhausted: The entry whose source ended the span.
        is_sound: False once a step has begun and failed, so that the state cannot be trusted.
    """

    names: Sequence[str]
    start: int
    stop: int
    on_step: Callable[[int], None]
    is_profiled: bool = False
    step: int = dataclasses.field(init=False)
    picks: list[int] = dataclasses.field(default_factory=list)
    outcomes: list[np.ndarray] = dataclasses.field(default_factory=list)
    grams: list[tuple[Sequence[int], np.ndarray]] = dataclasses.field(default_factory=list)
    timings: list[Timing] = dataclasses.field(default_factory=list)
    exhausted: int | None = None
    was_stopped: bool = False
    is_sound: bool = True

    def __post_init__(self) -> None:
        self.step = self.start

    def add(
        self, picks: Sequence[int], outcomes: Sequence[np.ndarray], gram: np.ndarray | None = None
    ) -> None:
        """Takes the next step's results.

        Raises:
            FloatingPointError: A loss is not finite.
        """
        for pick, loss in zip(picks, map(outcome.loss_of, outcomes), strict=True):
            if not math.isfinite(loss):
                self.is_sound = False
                raise FloatingPointError(
                    f"The loss of entry {self.names[pick]!r} is {loss} at step {self.step}. No "
                    "checkpoint is replaced. Check its data, and try a lower learning rate or "
                    "gradient clipping."
                )
        self.picks += picks
        self.outcomes += outcomes
        if gram is not None:
            self.grams.append((picks, gram))
        self.step += 1
        self.on_step(self.step)


class Loop(Protocol):
    """Repeats the step."""

    def run(self, span: Span) -> None:
        """Adds steps to `span`, until it is full or says why not. It may also return sooner."""

    def set_stopping(self, stopping: bool) -> None:
        """Makes `run` return after the current step. Any thread may call it."""
