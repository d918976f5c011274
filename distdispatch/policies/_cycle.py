"""Fixed rounds."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from distdispatch.policies import draws
from distdispatch.policies.base import Policy, Sampler

_LONGEST_ROUND = 2**62
_LONGEST_SORTED_ROUND = 2**16
_MIXING_PASSES = 8


def cycle(*, shuffle: bool = False) -> Policy:
    """Whole-number weights are counts: `{"critic": 5, "generator": 1}` gives five, then one.

    >>> import distdispatch as dd
    >>> "".join(dd.plan({"a": 2, "b": 1}, 6, policy=dd.policies.cycle()))
    'aabaab'

    Args:
        shuffle: Whether each round has a new, seeded order.

    Raises:
        ValueError: Where the policy is used, if a weight is not a whole number.
    """
    if not isinstance(shuffle, bool):
        raise TypeError(f"shuffle must be True or False; got {shuffle!r}.")
    return Cycle(shuffle)


@dataclasses.dataclass(frozen=True)
class Cycle(Policy):
    shuffle: bool

    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        return weights

    def same_until(self, step: int) -> None:
        return None

    def make_sampler(self, weights: Mapping[str, float], seed: int, per_step: int) -> Sampler:
        for name, weight in weights.items():
            if not weight.is_integer():
                raise ValueError(
                    f"Entry {name!r} has weight {weight}, and cycle() reads weights as counts. "
                    "Use whole numbers, or the weighted() policy."
                )
        if sum(map(int, weights.values())) > _LONGEST_ROUND:
            raise ValueError("The weights add up to more than 2**62 picks a round. Use less.")
        return _CycleSampler(self, weights, seed, per_step)


class _CycleSampler(Sampler):
    policy: Cycle

    def picks(self, start: int, steps: int) -> np.ndarray:
        start, count = start * self.per_step, steps * self.per_step
        ends = np.cumsum(self.values.astype(np.int64))
        length = int(ends[-1])
        turns, places = np.divmod(start + np.arange(count, dtype=np.int64), length)
        if self.policy.shuffle and count:
            for turn in range(int(turns[0]), int(turns[-1]) + 1):
                part = slice(max(turn * length - start, 0), (turn + 1) * length - start)
                places[part] = _shuffled(places[part], length, self.seed, turn)
        return np.searchsorted(ends, places, side="right").astype(np.int32)


def _shuffled(places: np.ndarray, length: int, seed: int, turn: int) -> np.ndarray:
    if length <= _LONGEST_SORTED_ROUND:
        return np.asarray(draws.permutation(seed, turn, length)[places])
    # A long round is never laid out: a Feistel network permutes the next power of four, and is
    # applied again to whatever lands outside the round.
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = draws.raw_bits(seed, 0, _MIXING_PASSES, stream=turn + 1)
    places = places.astype(np.uint64)
    outside = np.ones(len(places), bool)
    while outside.any():
        left, right = places[outside] >> half, places[outside] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        places[outside] = (left << half) | right
        outside = places >= length
    return places.astype(np.int64)
