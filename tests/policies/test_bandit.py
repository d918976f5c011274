import json

import numpy as np
import pytest

from distdispatch import policies
from distdispatch.policies.picker import Picker


def play(curves, *, chunk=50, seed=0, noise=0.0, restart=False, steps=3000, **options):
    """Returns the picks when entry i's loss after n of its own steps is curves[i](n)."""
    weights = {str(i): 1 for i in range(len(curves))}
    picker = Picker(weights, policies.bandit(**options), seed, has_losses=True)
    wobble = 1 + noise * np.random.default_rng(seed).standard_normal(steps)
    picks, seen = [], [0] * len(curves)
    while len(picks) < steps:
        step = len(picks)
        new = picker.picks(step, min(step + chunk, picker.horizon(step)) - step)
        losses = []
        for index in new:
            losses.append(curves[index](seen[index]) * wobble[step + len(losses)])
            seen[index] += 1
        picker.observe(step, new, np.float32(losses))
        picks += new.tolist()
        if restart:
            state = json.loads(json.dumps(picker.get_state()))
            picker = Picker(weights, policies.bandit(**options), seed, has_losses=True)
            picker.set_state(state)
    return picks


SLOW_AND_FLAT = [lambda n: np.exp(-n / 3000), lambda n: 1.0, lambda n: 1000.0, lambda n: 0.001]


@pytest.mark.parametrize("noise", [0, 0.01, 0.05])
@pytest.mark.parametrize("seed", range(3))
def test_the_entry_that_learns_gets_most_steps_and_the_others_keep_a_floor(seed, noise):
    counts = np.bincount(play(SLOW_AND_FLAT, seed=seed, noise=noise))
    assert counts[0] > 1500
    assert counts.min() > 3000 * 0.1 / 4 * 0.7


@pytest.mark.parametrize("reward", ["progress", "loss"])
def test_scaling_a_loss_a_thousandfold_changes_no_pick(reward):
    curves = [lambda n: np.exp(-n / 500), lambda n: np.exp(-n / 900)]
    scaled = [curves[0], lambda n: 1024 * curves[1](n)]
    assert play(curves, reward=reward) == play(scaled, reward=reward)


def test_the_loss_reward_prefers_the_entry_with_most_left_to_learn():
    counts = np.bincount(play([lambda n: np.exp(-n / 20), lambda n: 0.5], reward="loss"))
    assert counts[1] > 2 * counts[0]


def test_picks_do_not_depend_on_loop_length_or_restarts():
    assert play(SLOW_AND_FLAT, noise=0.01) == play(SLOW_AND_FLAT, noise=0.01, chunk=7, restart=True)


def test_ten_thousand_entries_and_useless_losses_leave_valid_picks():
    curves = [lambda n: np.nan, lambda n: 0.0, lambda n: -1e30, lambda n: np.inf] * 2500
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert len(set(play(curves, steps=500))) > 450
