import collections
import json
import math
import pathlib
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from distdispatch import policies
from distdispatch.policies.picker import Picker

WEIGHTS = {"a": 1, "b": 2, "c": 3}
POLICIES = {
    "weighted": policies.weighted(),
    "tempered": policies.weighted(temperature=3.0, cap=2.5),
    "annealed": policies.annealed(steps=40, start=3.0),
    "stairs": policies.annealed(steps=40, start=3.0, stages=3),
    "unimax": policies.unimax(budget=10, max_epochs=2),
    "cycle": policies.cycle(),
    "shuffled": policies.cycle(shuffle=True),
}
GOLDEN = json.loads((pathlib.Path(__file__).parent / "golden_picks.json").read_text())


def chances(weights, policy, step=0):
    return np.array(list(dd.probabilities(weights, policy=policy, step=step).values()))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=9))
def test_whole_weights_give_their_exact_fractions(weights):
    found = chances({str(index): weight for index, weight in enumerate(weights)}, None)
    assert found.tolist() == [weight / sum(weights) for weight in weights]


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: f"{case['policy']}-{case['start']}")
def test_a_seeds_picks_never_change(case):
    policy, seed, start = POLICIES[case["policy"]], case["seed"], case["start"]
    picks = dd.plan(case["weights"], 60, policy=policy, seed=seed, start=start)
    assert "".join(picks) == case["picks"]


def test_picks_are_the_top_bits_of_philox():
    bits = np.random.Philox(key=7).random_raw(1000)
    expected = ["a" if word < 2**62 else "b" for word in bits.tolist()]
    assert dd.plan({"a": 1, "b": 3}, 1000, seed=7) == expected


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(POLICIES.values())),
    st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any),
    st.integers(0, 2**64 - 1),
    st.integers(0, 50) | st.integers(0, 10**12),
    st.integers(0, 30),
)
def test_a_pick_depends_on_the_step_and_not_on_what_came_before(policy, counts, seed, start, cut):
    weights = {str(i): count for i, count in enumerate(counts)}
    whole = dd.plan(weights, 30, policy=policy, seed=seed, start=start)
    assert dd.plan(weights, 30 - cut, policy=policy, seed=seed, start=start + cut) == whole[cut:]
    picker = Picker(weights, policy, seed)
    assert [str(picker.pick(start + i)) for i in reversed(range(30))] == whole[::-1]
    assert all(weights[name] for name in whole)


@pytest.mark.parametrize(
    ("exponent", "cumulative"),
    [(2, [0.07142857, 0.35714286, 1]), (0.6, [0.22477472, 0.5654695, 1])],
)
def test_temperature_matches_model_garden(exponent, cumulative):
    found = chances(WEIGHTS, policies.weighted(temperature=1 / exponent))
    np.testing.assert_allclose(found.cumsum(), cumulative, rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "cap", "temperature", "rate"),
    [(81, 50.5, 0.5, 2550.25), (10, None, 0.7, 26.8269579528)],
)
def test_cap_matches_seqio(size, cap, temperature, rate):
    one, other = chances({"a": 1, "b": size}, policies.weighted(temperature=temperature, cap=cap))
    assert other / one == pytest.approx(rate)


@pytest.mark.parametrize(
    ("stages", "step", "exponent"),
    [(3, 0, 1), (3, 99, 1), (3, 100, 0.6), (3, 200, 0.2), (3, 999, 0.2), (None, 75, 0.8)],
)
def test_annealing_has_the_exponents_of_stickland_and_murray(stages, step, exponent):
    one, two, _ = chances(WEIGHTS, policies.annealed(steps=300, stages=stages), step)
    assert math.log2(two / one) == pytest.approx(exponent)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=8), st.integers(1, 9000))
def test_unimax_shares_out_the_budget_from_the_smallest_up(sizes, budget):
    taken, left = {}, budget
    for place, index in enumerate(np.argsort(sizes)):
        taken[index] = min(left / (len(sizes) - place), 2 * sizes[index])
        left -= taken[index]
    expected = np.array([taken[index] for index in range(len(sizes))])
    weights = {str(i): size for i, size in enumerate(sizes)}
    found = chances(weights, policies.unimax(budget=budget, max_epochs=2))
    np.testing.assert_allclose(found, expected / expected.sum())


def test_a_cycle_gives_five_then_one():
    picks = dd.plan({"critic": 5, "generator": 1}, 600, policy=policies.cycle())
    assert picks == (["critic"] * 5 + ["generator"]) * 100


@pytest.mark.parametrize("unit", [3, 12_000])
def test_every_shuffled_round_has_the_exact_counts_in_a_new_order(unit):
    weights = {name: unit * weight for name, weight in WEIGHTS.items()}
    picks = dd.plan(weights, 12 * unit, policy=policies.cycle(shuffle=True))
    first, second = picks[: 6 * unit], picks[6 * unit :]
    assert collections.Counter(first) == collections.Counter(second) == weights
    assert first != second
    if unit > 100:
        dd.testing.assert_frequencies(first[:3000], weights)


@pytest.mark.parametrize(
    "policy",
    [
        *(policies.weighted(temperature=t) for t in (0.01, 1, math.inf)),
        policies.annealed(steps=10, start=100),
        policies.unimax(budget=1e13, max_epochs=4),
    ],
)
def test_many_entries_of_extreme_weight_do_not_overflow(policy):
    weights = {str(i): w for i, w in enumerate(np.geomspace(1e-12, 1e12, 10_000))}
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        found = chances(weights, policy)
        picks = dd.plan(weights, 20, policy=policy)
    assert found.sum() == pytest.approx(1) and (np.diff(found) >= 0).all()
    assert len(picks) == 20


def test_a_temperature_schedule_is_only_asked_about_steps_that_run():
    picker = Picker(WEIGHTS, policies.weighted(temperature=[0.01, 0.01].__getitem__), 0)
    assert [picker.pick(0), picker.pick(1)] == [2, 2]


class Curriculum(policies.Policy):
    def probabilities(self, weights, step):
        return weights * (np.arange(len(weights)) <= step // 100)


def test_users_can_write_a_policy():
    picks = dd.plan(WEIGHTS, 3000, policy=Curriculum())
    assert set(picks[:100]) == {"a"} and set(picks[100:200]) == {"a", "b"}
    dd.testing.assert_frequencies(picks[200:], WEIGHTS)


@pytest.mark.parametrize("result", [[1, 1], [0, 0, 0], [1, -1, 1], [1, math.nan, 1]])
def test_a_faulty_policy_is_named(result):
    class Faulty(policies.Policy):
        def probabilities(self, weights, step):
            return result

    with pytest.raises(ValueError, match=r"Faulty\.probabilities returned, at step 0"):
        dd.plan(WEIGHTS, 1, policy=Faulty())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: policies.weighted(temperature=0), "temperature"),
        (lambda: policies.weighted(cap=math.nan), "cap"),
        (lambda: policies.annealed(steps=0), "steps"),
        (lambda: policies.annealed(steps=9, stages=1), "stages"),
        (lambda: policies.unimax(budget=-1, max_epochs=1), "budget"),
        (lambda: policies.bandit(reward="progres"), "Did you mean 'progress'"),
        (lambda: dd.plan({"a": 0.5}, 1, policy=policies.cycle()), "'a' has weight 0.5"),
        (lambda: dd.plan(WEIGHTS, 1, policy=policies.cycle), "made by a call"),
        (lambda: dd.plan(WEIGHTS, 1, policy=policies.bandit()), "Use it with a Trainer"),
        (lambda: dd.plan(WEIGHTS, 1, seed=-1), "seed"),
    ],
)
def test_nonsense_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_planning_and_feeding_do_not_import_tensorflow():
    code = (
        "import sys, distdispatch as dd; dd.plan({'a': 1}, 3); dd.Registry(); "
        "list(dd.Feeder(dd.slices([[1, 2]], epochs=1))); sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
