import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from distdispatch import policies
from distdispatch.policies.picker import Picker

WEIGHTS = {"a": 1, "unused": 0, "b": 2, "c": 3}
UNCHANGING = [
    policies.weighted(temperature=2),
    policies.unimax(budget=10, max_epochs=2),
    policies.cycle(),
    policies.cycle(shuffle=True),
    policies.even(),
    policies.mixture([({"a": 1, "unused": 1}, 1), ("c", 1)]),
]
CHANGING = [policies.annealed(steps=20, start=5), policies.staged(dict(enumerate(UNCHANGING)))]
STARTS = st.integers(0, 9) | st.integers(0, 10**12)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(UNCHANGING), st.integers(1, 7), STARTS)
def test_an_unchanging_policy_gives_the_picks_of_a_longer_plan(policy, count, start):
    several = dd.plan(WEIGHTS, 20, policy=policy, start=start, picks_per_step=count)
    assert several == dd.plan(WEIGHTS, 20 * count, policy=policy, start=start * count)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(UNCHANGING + CHANGING), st.integers(1, 7), STARTS)
def test_a_steps_picks_do_not_depend_on_the_order_of_asking(policy, count, start):
    picker = Picker(WEIGHTS, policy, 3, picks_per_step=count)
    steps = picker.picks(start, 12).reshape(12, count).tolist()
    for offset in (4, 5, 11, 0, 7, 1):
        assert picker.picks_at(start + offset) == steps[offset]
    assert picker.expected_counts(start, start + 12).sum() == pytest.approx(12 * count)


def test_a_users_schedule_counts_steps():
    class Turns(policies.Policy):
        def probabilities(self, weights, step):
            return np.arange(3) == step

    assert "".join(dd.plan(WEIGHTS, 3, policy=Turns(), picks_per_step=2)) == "aabbcc"
    assert Picker(WEIGHTS, Turns(), 0).description()["policy"] == "Turns()"


def test_a_bandit_counts_steps_between_its_updates():
    several = Picker(
        WEIGHTS, policies.bandit(update_every=10), 0, has_losses=True, picks_per_step=4
    )
    single = Picker(WEIGHTS, policies.bandit(update_every=40), 0, has_losses=True)
    for step in range(0, 100, 5):
        assert several.horizon(step) == step // 10 * 10 + 10
        picks = several.picks(step, 5)
        assert picks.tolist() == single.picks(4 * step, 20).tolist()
        losses = np.where(picks == 0, 1 - step / 200, 1.0)
        several.observe(step, picks, losses)
        single.observe(4 * step, picks, losses)
    assert several.get_state() == single.get_state() and several.probabilities(100)[0] > 0.3


def test_only_several_picks_show_in_the_description():
    with_one = {
        "seed": 0,
        "entries": list(WEIGHTS),
        "weights": WEIGHTS,
        "policy": "Weighted(temperature=1.0, cap=None)",
    }
    assert Picker(WEIGHTS, None, 0).description() == with_one
    several = Picker(WEIGHTS, None, 0, picks_per_step=2)
    assert several.description() == {**with_one, "picks_per_step": 2}


@pytest.mark.parametrize("count", [0, 1.5, True, "2"])
def test_a_count_that_is_no_whole_number_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="picks_per_step must be a whole number"):
        dd.plan(WEIGHTS, 1, picks_per_step=count)
