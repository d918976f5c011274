"""The picks of one run: a policy bound to entries and a seed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distdispatch.checks import checked_seed
from distdispatch.policies._weighted import weighted
from distdispatch.policies.base import Policy
from distdispatch.registry import as_weights

_BLOCK = 512


class Picker:
    """Says which entry runs at a step. Indices count every entry, in the registry's order."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        policy: Policy | None,
        seed: int,
        *,
        has_losses: bool = False,
    ) -> None:
        self.weights = as_weights(weights)
        self.names = list(self.weights)
        self.seed = checked_seed(seed)
        self.policy = weighted() if policy is None else policy
        if not isinstance(self.policy, Policy):
            raise TypeError(
                f"policy must be made by a call such as dd.policies.cycle(), or be an instance "
                f"of a dd.policies.Policy subclass; got {policy!r}."
            )
        positive = {name: weight for name, weight in self.weights.items() if weight}
        self._sampler = self.policy._sampler(positive, self.seed)
        if self._sampler.needs_losses and not has_losses:
            raise ValueError(
                "The bandit learns from training losses, and there are none here. Use it with "
                "a Trainer, or choose another policy."
            )
        self._active = np.flatnonzero(list(self.weights.values())).astype(np.int32)
        self._dropped: list[int] = []
        self._block: tuple[int, list[int]] = (0, [])

    def pick(self, step: int) -> int:
        """Returns one step's pick, from a block that is drawn ahead where the policy allows."""
        start, picks = self._block
        if not 0 <= step - start < len(picks):
            stop = min(self._sampler.same_until(step) or step + _BLOCK, step + _BLOCK)
            start, picks = self._block = (step, self.picks(step, stop - step).tolist())
        return picks[step - start]

    def picks(self, start: int, count: int) -> np.ndarray:
        return np.asarray(self._active[self._sampler.picks(start, count)])

    def horizon(self, step: int) -> int | None:
        """The first step whose pick depends on losses that are still to come, if there is one."""
        return self._sampler.same_until(step) if self._sampler.needs_losses else None

    def observe(self, start: int, indices: np.ndarray, losses: np.ndarray) -> None:
        """Takes the losses of the steps from `start`."""
        self._sampler.observe(start, np.searchsorted(self._active, indices), losses)

    def probabilities(self, step: int) -> np.ndarray:
        return self._for_all(self._sampler.probabilities(step))

    def expected_counts(self, start: int, stop: int) -> np.ndarray:
        return self._for_all(self._sampler.expected_counts(start, stop))

    def drop(self, index: int) -> None:
        """Shares out an entry's picks among the others from now on."""
        place = int(np.searchsorted(self._active, index))
        self._sampler.drop(place)
        self._active = np.delete(self._active, place)
        self._dropped.append(index)
        self._block = (0, [])

    @property
    def active(self) -> list[int]:
        """The entries that can still be picked."""
        return list(self._active.tolist())

    def description(self) -> dict[str, Any]:
        """What two processes must share to make the same picks."""
        return {
            "seed": self.seed,
            "entries": self.names,
            "weights": self.weights,
            "policy": self.policy._description(),
        }

    def state(self) -> dict[str, Any]:
        return {
            "dropped": [self.names[index] for index in self._dropped],
            "active": [self.names[index] for index in self._active],
            "learned": self._sampler.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for index in map(self.names.index, state["dropped"]):
            if index in self._active:
                self.drop(index)
        if state["active"] == [self.names[index] for index in self._active]:
            self._sampler.restore(state["learned"])

    def _for_all(self, values: np.ndarray) -> np.ndarray:
        spread = np.zeros(len(self.names))
        spread[self._active] = values
        return spread
