"""What a loop is given, and what it hands back."""

import dataclasses
import math

import numpy as np

from distdispatch.training.data.stream import Stream
from distdispatch.training.step.step import Step


@dataclasses.dataclass(frozen=True)
class Entry:
    step: Step
    stream: Stream


@dataclasses.dataclass
class Span:
    """The steps from `start` up to at most `stop`, filled in as they finish.

    Attributes:
        outputs: `[rows, loss, ...]` for each step.
        exhausted: The entry whose source ended the span.
        in_flight: Whether a step began and did not finish, so that the state cannot be trusted.
    """

    start: int
    stop: int
    picks: list[int] = dataclasses.field(default_factory=list)
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    exhausted: int | None = None
    was_stopped: bool = False
    in_flight: bool = False

    @property
    def step(self) -> int:
        return self.start + len(self.picks)

    def add(self, pick: int, output: np.ndarray, name: str) -> None:
        if not math.isfinite(output[1]):
            raise FloatingPointError(
                f"The loss of entry {name!r} is {output[1]} at step {self.step}. No checkpoint is "
                "replaced. Check its data, and try a lower learning rate or gradient clipping."
            )
        self.picks.append(pick)
        self.outputs.append(output)
        self.in_flight = False
