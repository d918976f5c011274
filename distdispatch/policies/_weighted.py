"""Sampling by weight, with a temperature and a cap."""

import dataclasses
from collections.abc import Callable

import numpy as np

from distdispatch.checks import positive_number
from distdispatch.policies.base import Policy, powers


def weighted(
    *, temperature: float | Callable[[int], float] = 1.0, cap: float | None = None
) -> Policy:
    """p ∝ min(weight, cap) ** (1 / temperature).

    >>> import distdispatch as dd
    >>> dd.probabilities({"en": 900, "sw": 100}, policy=dd.policies.weighted(cap=300))
    {'en': 0.75, 'sw': 0.25}

    Args:
        temperature: A number, or a function of the step. `math.inf` gives every entry the same
            chance.
        cap: The most that a weight counts for.

    Raises:
        ValueError: `temperature` or `cap` is not above 0.
    """
    if not callable(temperature):
        temperature = positive_number("temperature", temperature, inf=True)
    return Weighted(temperature, None if cap is None else positive_number("cap", cap, inf=True))


@dataclasses.dataclass(frozen=True)
class Weighted(Policy):
    temperature: float | Callable[[int], float]
    cap: float | None

    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        temperature = self.temperature
        if callable(temperature):
            temperature = positive_number(f"temperature({step})", temperature(step), inf=True)
        return powers(np.minimum(weights, self.cap or np.inf), 1 / temperature)

    def same_until(self, step: int) -> int | None:
        return step + 1 if callable(self.temperature) else None
