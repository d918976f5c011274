"""As uniform as a limit on repeats allows (Chung et al., 2023)."""

import dataclasses

import numpy as np

from distdispatch.checks import positive_number
from distdispatch.policies.base import Policy


def unimax(*, budget: float, max_epochs: float) -> Policy:
    """Weights are dataset sizes, and `budget` is the run's length in the same unit.

    From the smallest up, each entry takes min(budget left / entries left, max_epochs * size).

    >>> import distdispatch as dd
    >>> policy = dd.policies.unimax(budget=1000, max_epochs=2)
    >>> dd.probabilities({"en": 9000, "ru": 3000, "sw": 100}, policy=policy)
    {'en': 0.4, 'ru': 0.4, 'sw': 0.2}

    Args:
        budget: How much the run trains on in all, in the weights' unit.
        max_epochs: The most passes over any entry's data.

    Raises:
        ValueError: `budget` or `max_epochs` is not above 0.
    """
    return Unimax(positive_number("budget", budget), positive_number("max_epochs", max_epochs))


@dataclasses.dataclass(frozen=True)
class Unimax(Policy):
    budget: float
    max_epochs: float

    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        order = np.argsort(weights, kind="stable")
        limits = self.max_epochs * weights[order]
        spent = np.concatenate([[0.0], np.cumsum(limits[:-1])])
        even_shares = (self.budget - spent) / np.arange(len(limits), 0, -1)
        # Once one entry can take its even share, every larger entry takes the same.
        level = even_shares[even_shares <= limits][:1].tolist() or [np.inf]
        return np.asarray(np.minimum(self.max_epochs * weights, level[0]))

    def same_until(self, step: int) -> None:
        return None
