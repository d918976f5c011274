"""One policy after another."""

import bisect
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from distdispatch.checks import whole_number
from distdispatch.policies.base import Policy, Sampler, SamplerState, checked_policy


def staged(stages: Mapping[int, Policy]) -> Policy:
    """Follows each policy from its first step until the next one's. The first starts at step 0.

    A stage picks what its policy alone would pick at those steps: schedules inside it count from
    the start of the run. Once all of a stage's entries are dropped, the next stage that has some
    takes its steps, or else the last one that has.

    >>> import distdispatch as dd
    >>> policy = dd.policies.staged({0: dd.policies.mixture({"a": 1}), 3: dd.policies.cycle()})
    >>> "".join(dd.plan({"a": 1, "b": 1}, 7, policy=policy))
    'aaababa'

    Args:
        stages: `{first step: policy}`.

    Raises:
        TypeError: `stages` is not `{first step: policy}`.
        ValueError: No stage starts at step 0.
    """
    if not isinstance(stages, Mapping):
        raise TypeError(f"staged takes {{first step: policy}}; got {stages!r}.")
    checked = {
        whole_number("A stage's first step", first): checked_policy(f"Stage {first}", policy)
        for first, policy in stages.items()
    }
    if 0 not in checked:
        raise ValueError("No stage starts at step 0. Add one: staged({0: policy, ...}).")
    firsts = tuple(sorted(checked))
    return Staged(firsts, tuple(checked[first] for first in firsts))


@dataclasses.dataclass(frozen=True)
class Staged(Policy):
    firsts: tuple[int, ...]
    policies: tuple[Policy, ...]

    def stage_at(self, step: int) -> int:
        return bisect.bisect_right(self.firsts, step) - 1

    def next_first(self, step: int) -> int | None:
        """The step at which the stage after this step's starts, if there is one."""
        following = self.stage_at(step) + 1
        return self.firsts[following] if following < len(self.firsts) else None

    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        return self.policies[self.stage_at(step)].probabilities(weights, step)

    def make_sampler(self, weights: Mapping[str, float], seed: int, per_step: int) -> Sampler:
        return _StagedSampler(self, weights, seed, per_step)

    def settings_text(self) -> str:
        texts = (policy.settings_text() for policy in self.policies)
        stages = zip(self.firsts, texts, strict=True)
        return f"Staged({', '.join(f'{first}: {text}' for first, text in stages)})"


class _StagedSampler(Sampler):
    """Has a sampler for each stage, and maps each one's entry indices to its own."""

    policy: Staged

    def __init__(
        self, policy: Staged, weights: Mapping[str, float], seed: int, per_step: int
    ) -> None:
        self._stages = [stage.make_sampler(weights, seed, per_step) for stage in policy.policies]
        pickable = {name for stage in self._stages for name in stage.names}
        super().__init__(policy, {n: float(n in pickable) for n in weights}, seed, per_step)
        self.needs_losses = any(stage.needs_losses for stage in self._stages)
        self._find_places()

    def picks(self, start: int, steps: int) -> np.ndarray:
        parts = [
            self._places[stage][stage.picks(first, stop - first)]
            for stage, first, stop in self._spans(start, start + steps)
        ]
        return np.concatenate(parts) if parts else np.zeros(0, np.int32)

    def probabilities(self, step: int) -> np.ndarray:
        stage, chances = self._stage_at(step), np.zeros(len(self.names))
        chances[self._places[stage]] = stage.probabilities(step)
        return chances

    def expected_counts(self, start: int, stop: int) -> np.ndarray:
        counts = np.zeros(len(self.names))
        for stage, first, end in self._spans(start, stop):
            counts[self._places[stage]] += stage.expected_counts(first, end)
        return counts

    def same_until(self, step: int) -> int | None:
        return _earliest(self._stage_at(step).same_until(step), self.policy.next_first(step))

    def horizon(self, step: int) -> int | None:
        if not self.needs_losses:
            return None
        return _earliest(self._stage_at(step).horizon(step), self.policy.next_first(step))

    def observe(self, start: int, indices: np.ndarray, losses: np.ndarray) -> None:
        for stage, first, stop in self._spans(start, start + len(indices) // self.per_step):
            part = slice((first - start) * self.per_step, (stop - start) * self.per_step)
            stage.observe(first, np.searchsorted(self._places[stage], indices[part]), losses[part])

    def drop(self, index: int) -> None:
        for stage in self._stages:
            if self.names[index] in stage.names:
                stage.drop(stage.names.index(self.names[index]))
        super().drop(index)
        self._find_places()

    def get_state(self) -> SamplerState:
        return {
            f"stage {first}": {"entries": list(stage.names), "learned": stage.get_state()}
            for first, stage in zip(self.policy.firsts, self._stages, strict=True)
            if stage.needs_losses
        }

    def set_state(self, state: SamplerState) -> None:
        for first, stage in zip(self.policy.firsts, self._stages, strict=True):
            saved = state.get(f"stage {first}")
            if saved and saved["entries"] == stage.names:
                stage.set_state(saved["learned"])

    def _find_places(self) -> None:
        place = {name: index for index, name in enumerate(self.names)}
        self._places = {
            stage: np.array([place[name] for name in stage.names], np.int32)
            for stage in self._stages
        }

    def _stage_at(self, step: int) -> Sampler:
        due = self.policy.stage_at(step)
        if self._stages[due].names:
            return self._stages[due]
        substitutes = [*self._stages[due:], *reversed(self._stages[:due])]
        return next((stage for stage in substitutes if stage.names), self._stages[due])

    def _spans(self, start: int, stop: int) -> Iterator[tuple[Sampler, int, int]]:
        while start < stop:
            end = min(self.policy.next_first(start) or stop, stop)
            yield self._stage_at(start), start, end
            start = end


def _earliest(*steps: int | None) -> int | None:
    return min((step for step in steps if step is not None), default=None)
