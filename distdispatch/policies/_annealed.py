"""Sampling that moves from proportional towards uniform (Stickland and Murray, 2019)."""

import dataclasses

import numpy as np

from distdispatch.checks import positive_number, whole_number
from distdispatch.policies.base import Policy, powers


def annealed(
    *, steps: int, start: float = 1.0, end: float = 0.2, stages: int | None = None
) -> Policy:
    """p ∝ weight ** a, where a moves linearly from `start` at step 0 to `end` at `steps`.

    >>> import distdispatch as dd
    >>> policy = dd.policies.annealed(steps=100, end=0)
    >>> [dd.probabilities({"en": 3, "sw": 1}, policy=policy, step=s)["sw"] for s in (0, 100)]
    [0.25, 0.5]

    Args:
        steps: The step at which the exponent reaches `end`. It stays there afterwards.
        start: The first exponent. 1 follows the weights.
        end: The last exponent. 0 gives every entry the same chance.
        stages: Moves the exponent in this many equal stairs, the first at `start` and the last at
            `end`. `None` moves it at every step.

    Raises:
        ValueError: An exponent is negative, or there are more stages than steps.
    """
    steps = whole_number("steps", steps, least=1)
    if stages is not None:
        stages = whole_number("stages", stages, least=2)
        if stages > steps:
            raise ValueError(f"stages={stages} is more than steps={steps}. Use fewer stages.")
    start = positive_number("start", start, zero=True)
    return Annealed(steps, start, positive_number("end", end, zero=True), stages)


@dataclasses.dataclass(frozen=True)
class Annealed(Policy):
    steps: int
    start: float
    end: float
    stages: int | None

    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        if self.stages is None:
            done = step / self.steps
        else:
            done = (step * self.stages // self.steps) / (self.stages - 1)
        return powers(weights, self.start + (self.end - self.start) * min(done, 1.0))

    def same_until(self, step: int) -> int | None:
        if step >= self.steps:
            return None
        if self.stages is None:
            return step + 1
        next_stage = step * self.stages // self.steps + 1
        return -(-next_stage * self.steps // self.stages)
