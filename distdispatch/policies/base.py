"""What a policy is, and the rule for drawing from its probabilities."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from distdispatch.policies import draws

SamplerState = dict[str, Any]  # JSON, in a shape that only its sampler knows.

_SUMMED_STEPS = 1000


class Policy(abc.ABC):
    """Decides each entry's chance at a step. Subclass it and write `probabilities`."""

    @abc.abstractmethod
    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        """Returns each entry's chance, from the arguments alone. The chances need not sum to 1.

        Args:
            weights: The positive weights of the entries that can be picked, in the registry's
                order.
            step: The step, counted from 0.
        """

    def same_until(self, step: int) -> int | None:
        """Returns the first later step whose probabilities may differ, or None if there is none.

        Override it so that the picks up to that step are drawn in one go, which is faster.

        Args:
            step: A step of the run, counted from 0.
        """
        return step + 1

    def make_sampler(self, weights: Mapping[str, float], seed: int, per_step: int) -> "Sampler":
        """Returns what makes one run's picks. By default it draws from `probabilities`.

        Args:
            weights: Every entry's weight, 0 included.
            seed: The run's seed.
            per_step: The number of picks in a step.
        """
        return Sampler(self, weights, seed, per_step)

    def settings_text(self) -> str:
        """Returns text that is equal in two processes when their policies are."""
        settings = ", ".join(f"{key}={_stable(value)}" for key, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


def checked_policy(name: str, policy: object) -> Policy:
    """Returns `policy`, or raises unless it is one."""
    if not isinstance(policy, Policy):
        raise TypeError(
            f"{name} must be made by a call such as dd.policies.cycle(), or be an instance "
            f"of a dd.policies.Policy subclass; got {policy!r}."
        )
    return policy


def _stable(value: object) -> str:
    """Returns a repr without memory addresses, which differ between processes."""
    if isinstance(value, (list, tuple, np.ndarray)):
        return f"[{', '.join(map(_stable, np.asarray(value, object).ravel().tolist()))}]"
    if value is None or isinstance(value, (str, int, float)):
        return repr(value)
    return "<function>" if callable(value) else f"<{type(value).__name__}>"


def powers(weights: np.ndarray, exponent: float) -> np.ndarray:
    """Returns numbers in proportion to `weights ** exponent`, without overflow."""
    if exponent == 1:  # Exact, where exp and log round differently from one NumPy to the next.
        return np.asarray(np.ldexp(weights, -np.frexp(weights.max())[1]))
    logs = np.log(weights)
    with np.errstate(under="ignore", over="ignore"):
        return np.asarray(np.exp((logs - logs.max()) * min(exponent, 1e300)))


class Sampler:
    """Makes a policy's picks among `names`, the entries that it can pick. Indices count those.

    Starts and stops count steps, and a step has `per_step` picks.
    """

    needs_losses = False

    def __init__(
        self, policy: Policy, weights: Mapping[str, float], seed: int, per_step: int
    ) -> None:
        self.policy = policy
        self.seed = seed
        self.per_step = per_step
        self.names = [name for name, weight in weights.items() if weight]
        self.values = np.array([weights[name] for name in self.names], np.float64)

    def picks(self, start: int, steps: int) -> np.ndarray:
        numbers = draws.uniforms(self.seed, start * self.per_step, steps * self.per_step)
        picks = np.empty(len(numbers), np.int32)
        for first, stop in self._stretches(start, start + steps, shortest=1):
            chances = self.probabilities(first)
            part = slice((first - start) * self.per_step, (stop - start) * self.per_step)
            found = np.searchsorted(np.cumsum(chances), numbers[part], side="right")
            # Rounding can leave the cumulative sum just short of 1.
            picks[part] = np.minimum(found, np.flatnonzero(chances)[-1])
        return picks

    def probabilities(self, step: int) -> np.ndarray:
        chances = np.asarray(self.policy.probabilities(self.values.copy(), step), np.float64)
        subject = f"{type(self.policy).__name__}.probabilities returned, at step {step},"
        if chances.shape != self.values.shape:
            raise ValueError(
                f"{subject} shape {chances.shape}. Return one number for each of the "
                f"{len(self.values)} weights."
            )
        total = chances.sum()
        if not (0 < total < np.inf and chances.min() >= 0):
            raise ValueError(
                f"{subject} {chances}. Return finite numbers of 0 or more, not all of them 0."
            )
        return np.asarray(chances / total)

    def expected_counts(self, start: int, stop: int) -> np.ndarray:
        """Sums the probabilities over picks; by the midpoint rule where they change very often."""
        counts = np.zeros(len(self.values))
        for first, end in self._stretches(start, stop, shortest=(stop - start) // _SUMMED_STEPS):
            counts += (end - first) * self.probabilities((first + end) // 2)
        return counts * self.per_step

    def same_until(self, step: int) -> int | None:
        return self.policy.same_until(step)

    def horizon(self, step: int) -> int | None:
        """The first later step whose picks may depend on losses that are still to come."""
        return None

    def drop(self, index: int) -> None:
        del self.names[index]
        self.values = np.delete(self.values, index)

    def observe(self, start: int, indices: np.ndarray, losses: np.ndarray) -> None:
        """Takes the losses of consecutive steps. Only a policy that learns uses them."""

    def get_state(self) -> SamplerState:
        return {}

    def set_state(self, state: SamplerState) -> None:
        """Restores what `get_state` returned."""

    def _stretches(self, start: int, stop: int, shortest: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            end = min(max(self.same_until(start) or stop, start + shortest), stop)
            yield start, end
            start = end
