"""What a run will pick, without running it."""

from collections.abc import Mapping
from typing import Any

from distdispatch.checks import whole_number
from distdispatch.policies.base import Policy
from distdispatch.policies.picker import Picker


def plan(
    weights: Mapping[str, Any],
    steps: int,
    *,
    policy: Policy | None = None,
    seed: int = 0,
    start: int = 0,
) -> list[str]:
    """Returns the names that a Dispatcher or Trainer picks in `steps` steps from `start`."""
    picker = Picker(weights, policy, seed)
    picks = picker.picks(whole_number("start", start), whole_number("steps", steps))
    return [picker.names[index] for index in picks.tolist()]


def probabilities(
    weights: Mapping[str, Any], *, policy: Policy | None = None, step: int = 0
) -> dict[str, float]:
    """Returns each entry's chance at `step`. For a cycle, it is the entry's share of a round."""
    picker = Picker(weights, policy, seed=0)
    chances = picker.probabilities(whole_number("step", step))
    return dict(zip(picker.names, chances.tolist(), strict=True))
