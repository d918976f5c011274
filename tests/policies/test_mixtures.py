import collections
import fractions
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from distdispatch.policies import annealed, bandit, cycle, even, mixture, staged, weighted
from distdispatch.policies.picker import Picker

WEIGHTS = {"a": 1, "b": 2, "c": 3}


def shares(policy, weights=WEIGHTS, step=0):
    return list(dd.probabilities(weights, policy=policy, step=step).values())


@pytest.mark.parametrize(
    ("others", "from_seqio"),
    [([("c", 1)], [1 / 4, 1 / 4, 1 / 2]), ([("a", 1), ("c", 1)], [1 / 2, 1 / 6, 1 / 3])],
)
@pytest.mark.parametrize("inner", [mixture({"a": 1, "b": 1}), [["a", 1], ["b", 1]]])
def test_nested_shares_are_seqios(inner, others, from_seqio):
    assert shares(mixture([(inner, 1), *others])) == pytest.approx(from_seqio)


def test_each_level_has_its_own_temperature():
    inner = {"a": 1, "b": 9}
    own = mixture([(mixture(inner), 16), ("c", 1)], temperature=2)
    assert shares(own) == pytest.approx([0.08, 0.72, 0.2])
    assert shares(mixture([(inner, 16), ("c", 1)], temperature=2)) == pytest.approx([0.2, 0.6, 0.2])
    assert shares(mixture({"a": 0, "b": 1, "c": 9}, temperature=math.inf)) == [0, 0.5, 0.5]


@pytest.mark.parametrize("wrap", [list, mixture])
def test_a_mixture_has_at_most_100_levels(wrap):
    def nested(levels):
        parts = "a"
        for _ in range(levels - 1):
            parts = wrap([(parts, 1)])
        return mixture([(parts, 1)])

    picker = Picker(WEIGHTS, nested(100), 0)
    assert picker.active == [0] and picker.description()["policy"].count("Mixture") == 100
    for levels in (101, 25_000):
        with pytest.raises(ValueError, match="100 levels"):
            nested(levels)


def test_a_mixture_replaces_the_registrys_weights():
    policy, registered = mixture({"c": 1, "a": 3}), {"a": 0, "b": 5, "c": 1}
    assert dd.plan(registered, 200, policy=policy) == dd.plan({"a": 3, "c": 1}, 200)
    assert Picker(registered, policy, 0).active == [0, 2]


def test_a_dropped_entrys_share_goes_to_all_others_in_proportion():
    picker = Picker(WEIGHTS, mixture([({"a": 1, "b": 1}, 1), ("c", 1)]), 0)
    picker.drop(0)
    assert picker.probabilities(0) == pytest.approx([0, 1 / 3, 2 / 3])


STAGES = {0: mixture({"b": 1}), 10: cycle(shuffle=True), 25: annealed(steps=40), 10**9: even()}


@pytest.mark.parametrize("per_step", [1, 3])
def test_a_stage_picks_what_its_policy_would_at_those_steps(per_step):
    def plan(policy, start, steps):
        return dd.plan(WEIGHTS, steps, policy=policy, start=start, picks_per_step=per_step)

    early = plan(STAGES[0], 0, 10) + plan(STAGES[10], 10, 15) + plan(STAGES[25], 25, 35)
    late = plan(STAGES[25], 10**9 - 5, 5) + plan(even(), 10**9, 5)
    assert plan(staged(STAGES), 0, 60) == early
    assert plan(staged(STAGES), 10**9 - 5, 10) == late


def test_planned_counts_add_up_over_the_stages():
    policy = staged({100: weighted(), 0: mixture({"a": 1})})
    assert Picker(WEIGHTS, policy, 0).expected_counts(40, 700) == pytest.approx([160, 200, 300])


def test_a_stage_without_entries_gives_its_steps_to_another():
    stages = {10 * place: mixture({name: 1}) for place, name in enumerate("abc")}
    picker = Picker(WEIGHTS, staged(stages), 0)
    picker.drop(1)
    assert picker.picks(0, 30).tolist() == [0] * 10 + [2] * 20
    picker.drop(2)
    assert picker.picks(0, 30).tolist() == [0] * 30
    picker.drop(0)
    assert picker.active == []


def learn(policy, *, chunk, restart, steps=600):
    """Returns the picks when only the loss of "c" falls, and "b" is dropped at step 300."""
    options = {"has_losses": True, "picks_per_step": 2}
    picker, step, picks = Picker({**WEIGHTS, "a": 0, "d": 3}, policy, 0, **options), 0, []
    while step < steps:
        stop = min(step + chunk, picker.horizon(step) or steps, 300 if step < 300 else steps)
        new = picker.picks(step, stop - step)
        losses = np.where(new == 2, 1 - (2 * step + np.arange(len(new))) / 2000, 1.0)
        picker.observe(step, new, losses)
        step, picks = stop, picks + new.tolist()
        if step == 300:
            picker.drop(1)
        if restart:
            state = json.loads(json.dumps(picker.get_state()))
            picker = Picker(picker.weights, policy, 0, **options)
            picker.set_state(state)
    return picks


def test_a_bandit_learns_in_a_stage_whatever_the_loops_and_restarts():
    policy = staged({0: mixture({"a": 1}), 30: bandit(update_every=20)})
    picks = learn(policy, chunk=1000, restart=False)
    assert picks == learn(policy, chunk=7, restart=True)
    assert set(picks[:60]) == {0} and set(picks[600:]) == {2, 3}
    assert picks[600:].count(2) > 5 * picks[600:].count(3)


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_goes_on_when_its_bandit_moves_into_or_out_of_a_stage(order):
    policies = [bandit(), staged({0: bandit()})][::order]
    before, after = (Picker(WEIGHTS, policy, 0, has_losses=True) for policy in policies)
    after.set_state(before.get_state())
    assert after.picks(0, 50).tolist() == before.picks(0, 50).tolist()


def test_descriptions_tell_policies_apart():
    inner = [mixture({"a": 1, "b": weight}) for weight in (1, 2)]
    policies = [
        *inner,
        *(mixture([(level, 1), ("c", 1)]) for level in inner),
        *(staged({0: even(), first: level}) for level in inner for first in (5, 6)),
    ]
    assert len({Picker(WEIGHTS, p, 0).description()["policy"] for p in policies}) == len(policies)


SIZES = st.lists(st.floats(1e-9, 1e9) | st.integers(1, 20), min_size=1, max_size=70)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(SIZES, st.sampled_from([0, 10**9, 10**18]))
def test_even_keeps_every_count_near_its_share(sizes, start):
    picks = Picker({str(i): size for i, size in enumerate(sizes)}, even(), 0).picks(start, 1500)
    counts = np.eye(len(sizes))[picks].cumsum(axis=0)
    expected = np.outer(np.arange(1, 1501), np.divide(sizes, sum(sizes)))
    # A window that starts late can be off at both of its ends.
    allowed = math.ceil(math.log2(len(sizes))) * (1 if start else 0.5)
    assert abs(counts - expected).max() <= allowed + 1e-9


def test_even_does_not_drift_in_a_long_run():
    share = fractions.Fraction(0.1) / (fractions.Fraction(0.1) + fractions.Fraction(0.7))
    totals = [math.floor(n * share + fractions.Fraction(1, 2)) for n in range(10**18, 10**18 + 99)]
    picks = dd.plan({"a": 0.1, "b": 0.7}, 98, policy=even(), start=10**18)
    assert [pick == "a" for pick in picks] == np.diff(totals).tolist()


def test_even_gives_whole_weights_exactly_in_every_round():
    picks = dd.plan({"a": 5, "b": 1, "c": 3}, 90, policy=even(), start=10**9)
    for start in range(0, 90, 9):
        assert collections.Counter(picks[start : start + 9]) == {"a": 5, "b": 1, "c": 3}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: shares(mixture({"aa": 1})), "names 'aa'.*Did you mean 'a'"),
        (lambda: shares(staged({0: even(), 9: mixture([({"x": 0, "a": 1}, 1)])})), "names 'x'"),
        (lambda: mixture({"a": -1}), "weight of 'a' in the mixture must be.*0 or more"),
        (lambda: mixture([({"a": 1}, math.nan)]), "level with 'a'"),
        (lambda: mixture({"a": {"b": 1}}), "weight of 'a'"),
        (lambda: mixture({}), "is empty"),
        (lambda: mixture([([], 1), ("a", 1)]), "is empty"),
        (lambda: mixture({"a": 0}), "has weight 0"),
        (lambda: mixture(["a", "b"]), "not a pair"),
        (lambda: mixture("ab"), "cannot be made of"),
        (lambda: mixture([(cycle(), 1)]), "neither a name nor a mixture"),
        (lambda: mixture({"a": 1}, temperature=0), "temperature"),
        (lambda: mixture({"a": 1}).probabilities(np.ones(3), 0), "dd.probabilities"),
        (lambda: staged({}), "step 0"),
        (lambda: staged({5: even()}), "step 0"),
        (lambda: staged({0: even(), -1: even()}), "first step"),
        (lambda: staged({0: even}), "Stage 0 must be made by a call"),
        (lambda: staged([even()]), "first step: policy"),
        (lambda: shares(staged({0: even(), 5: bandit()})), "Use it with a Trainer"),
    ],
)
def test_nonsense_is_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
