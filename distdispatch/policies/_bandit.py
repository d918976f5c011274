"""A policy that learns which entries are worth training."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from distdispatch.checks import one_of, positive_number, whole_number
from distdispatch.policies.base import Policy, Sampler, SamplerState
from distdispatch.policies.trends import LossTrends

_REWARDS = ("progress", "loss")
_SCORE_MEMORY = 0.8
_SHARPNESS = 3.0


def bandit(*, reward: str = "progress", update_every: int = 50, exploration: float = 0.1) -> Policy:
    """Exp3 with forgetting: p = (1 - e) * softmax(log weight + (3 + log K) * score) + e / K.

    Every `update_every` steps, each of the K scores moves a fifth of the way to the entry's
    importance-weighted reward. Rewards are relative to the entry's own largest loss.

    Args:
        reward: "progress" for the fall in loss per step, or "loss" for the loss that is left.
        update_every: The steps between updates.
        exploration: e, the share of picks that is spread evenly.

    Raises:
        ValueError: `reward` is unknown, or a number is out of range.
    """
    one_of("reward", reward, _REWARDS)
    if positive_number("exploration", exploration) > 1:
        raise ValueError(f"exploration is a share, so at most 1; got {exploration!r}.")
    return Bandit(reward, whole_number("update_every", update_every, least=1), float(exploration))


@dataclasses.dataclass(frozen=True)
class Bandit(Policy):
    reward: str
    update_every: int
    exploration: float

    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        return self.mix(weights, np.zeros(len(weights)))

    def mix(self, weights: np.ndarray, scores: np.ndarray) -> np.ndarray:
        logits = np.log(weights) + (_SHARPNESS + np.log(len(weights))) * scores
        odds = np.exp(logits - logits.max())
        even = self.exploration / len(weights)
        return np.asarray((1 - self.exploration) * odds / odds.sum() + even)

    def same_until(self, step: int) -> int:
        return (step // self.update_every + 1) * self.update_every

    def make_sampler(self, weights: Mapping[str, float], seed: int, per_step: int) -> Sampler:
        return _BanditSampler(self, weights, seed, per_step)


class _BanditSampler(Sampler):
    policy: Bandit
    needs_losses = True

    def __init__(
        self, policy: Bandit, weights: Mapping[str, float], seed: int, per_step: int
    ) -> None:
        super().__init__(policy, weights, seed, per_step)
        self._scores = np.zeros(len(self.names))
        self._recent_picks = np.zeros(len(self.names))
        self._trends = LossTrends(len(self.names))

    def probabilities(self, step: int) -> np.ndarray:
        return self.policy.mix(self.values, self._scores)

    def observe(self, start: int, indices: np.ndarray, losses: np.ndarray) -> None:
        picks = zip(indices, losses, strict=True)
        for done, (index, loss) in enumerate(picks, start * self.per_step + 1):
            self._recent_picks[index] += 1
            if np.isfinite(loss):
                self._trends.add(index, float(loss))
            if done % (self.policy.update_every * self.per_step) == 0:
                self._update(done // self.per_step)

    def horizon(self, step: int) -> int:
        return self.policy.same_until(step)

    def _update(self, step: int) -> None:
        progress = self.policy.reward == "progress"
        rewards = self._trends.relative_fall() if progress else self._trends.relative_level()
        if rewards.max() > 0:
            rewards /= rewards.max()
        expected_picks = self.probabilities(step) * self.policy.update_every * self.per_step
        # The added pick bounds the weight of an entry that was seldom seen, as in Exp3-IX.
        gains = np.minimum(rewards * self._recent_picks / (expected_picks + 1), 1.0)
        self._scores = _SCORE_MEMORY * self._scores + (1 - _SCORE_MEMORY) * gains
        self._recent_picks[:] = 0

    def drop(self, index: int) -> None:
        super().drop(index)
        self._scores = np.delete(self._scores, index)
        self._recent_picks = np.delete(self._recent_picks, index)
        self._trends.table = np.delete(self._trends.table, index, axis=0)

    def get_state(self) -> SamplerState:
        return {
            "scores": self._scores.tolist(),
            "recent_picks": self._recent_picks.tolist(),
            "trends": self._trends.table.tolist(),
        }

    def set_state(self, state: SamplerState) -> None:
        if "scores" in state:  # They are missing when the run so far used another policy.
            self._scores = np.array(state["scores"])
            self._recent_picks = np.array(state["recent_picks"])
            self._trends.table = np.array(state["trends"])
