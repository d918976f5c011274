"""Picks that are spaced evenly, for any weights."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from distdispatch.policies.base import Policy, Sampler


def even() -> Policy:
    """Follows the weights without chance, and spaces each entry's picks evenly.

    At any step, every count is within ⌈log₂ entries⌉ / 2 of its share. The seed plays no part.

    >>> import distdispatch as dd
    >>> "".join(dd.plan({"a": 0.5, "b": 0.25}, 9, policy=dd.policies.even()))
    'abaabaaba'
    """
    return Even()


@dataclasses.dataclass(frozen=True)
class Even(Policy):
    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        return weights

    def same_until(self, step: int) -> None:
        return None

    def make_sampler(self, weights: Mapping[str, float], seed: int, per_step: int) -> Sampler:
        return _EvenSampler(self, weights, seed, per_step)


class _EvenSampler(Sampler):
    def picks(self, start: int, steps: int) -> np.ndarray:
        return _spaced(_whole(self.values), start * self.per_step, steps * self.per_step)


def _whole(weights: np.ndarray) -> list[int]:
    """Returns whole numbers in exact proportion, so that no rounding adds up over a long run."""
    fractions = [weight.as_integer_ratio() for weight in weights.tolist()]
    common = math.lcm(*(denominator for _, denominator in fractions))
    return [numerator * common // denominator for numerator, denominator in fractions]


def _spaced(weights: list[int], start: int, count: int) -> np.ndarray:
    """Returns `count` picks from `start`, by dealing them to two halves of the entries in turn.

    Of any first n picks, the left half gets its share of n, rounded. So each halving puts a count
    off by half a pick at most, and no earlier pick has to be known.
    """
    picks = np.zeros(count, np.int32)
    if len(weights) == 1 or not count:
        return picks
    middle = (len(weights) + 1) // 2
    left, total = sum(weights[:middle]), sum(weights)
    left_before, remainder = divmod(2 * left * start + total, 2 * total)
    fits_int64 = 2 * total * (count + 1) < 2**63
    offsets = np.arange(count + 1, dtype=np.int64 if fits_int64 else object)
    goes_left = np.diff((remainder + 2 * left * offsets) // (2 * total)) > 0
    lefts = int(goes_left.sum())
    picks[goes_left] = _spaced(weights[:middle], left_before, lefts)
    picks[~goes_left] = middle + _spaced(weights[middle:], start - left_before, count - lefts)
    return picks
