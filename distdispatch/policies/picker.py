"""The picks of one run: a policy bound to entries and a seed."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from distdispatch.checks import checked_seed, whole_number
from distdispatch.policies._weighted import weighted
from distdispatch.policies.base import Policy, SamplerState, checked_policy
from distdispatch.registry import as_weights

_BLOCK = 512


class PickerState(TypedDict):
    """What a checkpoint keeps. `learned` holds only while the same entries are `active`."""

    dropped: list[str]
    active: list[str]
    learned: SamplerState


class Picker:
    """Says which entries run at a step. Indices count every entry, in the registry's order.

    Starts, stops and horizons count steps. A step has `picks_per_step` picks.
    """

    def __init__(
        self,
        weights: Mapping[str, object],
        policy: Policy | None,
        seed: int,
        *,
        has_losses: bool = False,
        picks_per_step: int = 1,
    ) -> None:
        self.weights = as_weights(weights)
        self.names = list(self.weights)
        self.seed = checked_seed(seed)
        self.picks_per_step = whole_number("picks_per_step", picks_per_step, least=1)
        self.policy = weighted() if policy is None else checked_policy("policy", policy)
        self._sampler = self.policy.make_sampler(self.weights, self.seed, self.picks_per_step)
        if self._sampler.needs_losses and not has_losses:
            raise ValueError(
                "The bandit learns from training losses, and there are none here. Use it with "
                "a Trainer, or choose another policy."
            )
        pickable = set(self._sampler.names)
        self._active = np.flatnonzero([name in pickable for name in self.names]).astype(np.int32)
        self._dropped: list[int] = []
        self._block: tuple[int, list[int]] = (0, [])

    def pick(self, step: int) -> int:
        """Returns the pick of a step that has only one."""
        return self.picks_at(step)[0]

    def picks_at(self, step: int) -> list[int]:
        """Returns one step's picks, from a block that is drawn ahead where the policy allows."""
        start, picks = self._block
        place = (step - start) * self.picks_per_step
        if not 0 <= place < len(picks):
            stop = min(self._sampler.same_until(step) or step + _BLOCK, step + _BLOCK)
            place, picks = 0, self.picks(step, stop - step).tolist()
            self._block = (step, picks)
        return picks[place : place + self.picks_per_step]

    def picks(self, start: int, steps: int) -> np.ndarray:
        """Returns the picks of `steps` steps from `start`, in one flat array."""
        return np.asarray(self._active[self._sampler.picks(start, steps)])

    def horizon(self, step: int) -> int | None:
        """The first step whose picks depend on losses that are still to come, if there is one."""
        return self._sampler.horizon(step)

    def observe(self, start: int, indices: np.ndarray, losses: np.ndarray) -> None:
        """Takes the picks of whole steps from `start`, flat, and the loss of each."""
        if self._sampler.needs_losses:
            self._sampler.observe(start, np.searchsorted(self._active, indices), losses)
            self._block = (0, [])

    def probabilities(self, step: int) -> np.ndarray:
        return self._for_all(self._sampler.probabilities(step))

    def expected_counts(self, start: int, stop: int) -> np.ndarray:
        return self._for_all(self._sampler.expected_counts(start, stop))

    def drop(self, index: int) -> None:
        """Stops picking an entry. Its share goes to the others."""
        if index not in self._active:  # It may have been picked twice in its last step.
            return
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
        several = {"picks_per_step": self.picks_per_step} if self.picks_per_step > 1 else {}
        return {
            "seed": self.seed,
            "entries": self.names,
            "weights": self.weights,
            "policy": self.policy.settings_text(),
            **several,
        }

    def get_state(self) -> PickerState:
        return {
            "dropped": [self.names[index] for index in self._dropped],
            "active": [self.names[index] for index in self._active],
            "learned": self._sampler.get_state(),
        }

    def set_state(self, state: PickerState) -> None:
        for index in map(self.names.index, state["dropped"]):
            self.drop(index)
        if state["active"] == [self.names[index] for index in self._active]:
            self._sampler.set_state(state["learned"])
            self._block = (0, [])

    def _for_all(self, values: np.ndarray) -> np.ndarray:
        spread = np.zeros(len(self.names))
        spread[self._active] = values
        return spread
