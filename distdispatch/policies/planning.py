"""What a run will pick, without running it."""

from collections.abc import Mapping

from distdispatch.checks import whole_number
from distdispatch.policies._mixture import Mixture
from distdispatch.policies._staged import Staged
from distdispatch.policies.base import Policy
from distdispatch.policies.picker import Picker


def plan(
    weights: Mapping[str, object],
    steps: int,
    *,
    policy: Policy | None = None,
    seed: int = 0,
    start: int = 0,
    picks_per_step: int = 1,
) -> list[str]:
    """Returns the names that a Dispatcher or Trainer picks in `steps` steps from `start`.

    The list is flat: each step has `picks_per_step` names in it.

    >>> import distdispatch as dd
    >>> dd.plan({"critic": 2, "generator": 1}, 2, policy=dd.policies.cycle(), picks_per_step=2)
    ['critic', 'critic', 'generator', 'critic']

    Args:
        weights: A `Registry`, or `{name: weight}`.
        steps: How many steps to list.
        policy: From `dd.policies`; `None` picks by weight.
        seed: The run's seed.
        start: The first step to list.
        picks_per_step: The number of picks in a step.

    Raises:
        ValueError: The weights do not suit the policy, or the policy needs training losses.
    """
    picker = Picker(weights, policy, seed, picks_per_step=picks_per_step)
    picks = picker.picks(whole_number("start", start), whole_number("steps", steps))
    return [picker.names[index] for index in picks.tolist()]


def probabilities(
    weights: Mapping[str, object], *, policy: Policy | None = None, step: int = 0
) -> dict[str, float]:
    """Returns each entry's chance at `step`. For a cycle, it is the entry's share of a round.

    >>> dd.probabilities({"en": 3, "ru": 1})
    {'en': 0.75, 'ru': 0.25}

    Args:
        weights: A `Registry`, or `{name: weight}`.
        policy: From `dd.policies`; `None` picks by weight.
        step: The step, which matters to a policy that changes.

    Raises:
        ValueError: The weights do not suit the policy, or the policy needs training losses.
    """
    picker = Picker(weights, policy, seed=0)
    chances = picker.probabilities(whole_number("step", step))
    return dict(zip(picker.names, chances.tolist(), strict=True))


def stage_starts(policy: Policy) -> tuple[int, ...]:
    """Returns the first step of each stage. A policy that is not staged has one stage."""
    return policy.firsts if isinstance(policy, Staged) else (0,)


def names_in(policy: Policy) -> list[str]:
    """Returns the entries that a mixture, or the mixtures among some stages, name."""
    stages = policy.policies if isinstance(policy, Staged) else (policy,)
    mixtures = [stage for stage in stages if isinstance(stage, Mixture)]
    return list(dict.fromkeys(name for mixture in mixtures for name in mixture.shares))
