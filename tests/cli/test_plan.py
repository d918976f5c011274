import pytest
from absl import flags
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from distdispatch.cli import mixes, policy_flags
from distdispatch.policies import even, mixture, staged

SEPARATORS = [",", ", ", " , ", " ", ";", "; ", " ;", "\n", "\r\n", "\t", "\u00a0", ",\n"]
NAMES = ["en", "Old English", "a;b", "2nd task", "3", "task 1", "中文", "en->ru (news)"]


@settings(derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["3", "0.5", ".5", "1e-3", "1_000"])),
    st.sampled_from(SEPARATORS),
    st.sampled_from(["=", " = "]),
    st.booleans(),
)
def test_weights_read_with_any_separator(weights, separator, equals, trailing):
    text = separator.join(name + equals + number for name, number in weights.items())
    found = mixes.read_weights(text + separator * (trailing and bool(weights)))
    assert found == {name: float(number) for name, number in weights.items()}


def test_a_mixture_may_have_100_levels(cli):
    nested = "(" * 99 + "a=1" + ")=1" * 99
    assert cli("plan", f"--mixture={nested}", "--json").json["probabilities"] == {"a": 1}


@pytest.mark.parametrize(
    ("flag", "policy"),
    [
        ("--policy=even", even()),
        ("--mixture=(a=1,b=3)=1,c=1", mixture([({"a": 1, "b": 3}, 1), ("c", 1)])),
        ("--mixture=c=1 ((a=1)=2 b=3)=4", mixture([("c", 1), ([("a", 2), ("b", 3)], 4)])),
        (
            "--mixture=a=1 2e1:b=1,c=2",
            staged({0: mixture({"a": 1}), 20: mixture({"b": 1, "c": 2})}),
        ),
        ("--mixture=0: a=1; 9: b=1", staged({0: mixture({"a": 1}), 9: mixture({"b": 1})})),
    ],
)
def test_flags_give_the_picks_of_the_policy(cli, flag, policy):
    found = cli("plan", "--weights=a=1,b=2,c=0", flag, "--first=60", "--json").json
    assert found["first_picks"] == dd.plan({"a": 1, "b": 2, "c": 0}, 60, policy=policy)


@pytest.mark.parametrize(
    "flags, policy",
    [
        ("--temperature=2 --cap=5", dd.policies.weighted(temperature=2, cap=5)),
        ("--policy=annealed --stages=3", dd.policies.annealed(steps=60, stages=3)),
        ("--policy=unimax --budget=9 --max_epochs=2", dd.policies.unimax(budget=9, max_epochs=2)),
        ("--policy=cycle --shuffle", dd.policies.cycle(shuffle=True)),
    ],
)
def test_plan_sets_each_policy(cli, flags, policy):
    arguments = f"plan --weights=a=9,b=1 --steps=60 --first=60 --seed=3 --json {flags}"
    found = cli(*arguments.split()).json
    assert found["first_picks"] == dd.plan({"a": 9, "b": 1}, 60, policy=policy, seed=3)
    assert set(found) == {"steps", "probabilities", "expected_picks", "first_picks"}
    chances = [dd.probabilities({"a": 9, "b": 1}, policy=policy, step=s)["a"] for s in range(60)]
    assert found["expected_picks"]["a"] == pytest.approx(sum(chances))


def test_a_staged_mixture_needs_no_weights_and_shows_each_stage(cli):
    arguments = "plan", "--mixture=(c=1,go=9)=1 100:(c=1)=16,prose=1", "--temperature=2"
    found = cli(*arguments, "--json").json
    assert found["stages"]["100"] == pytest.approx({"c": 0.8, "go": 0, "prose": 0.2})
    assert found["expected_picks"] == pytest.approx({"c": 745, "go": 75, "prose": 180})
    assert "at step 100" in cli(*arguments).out


def test_a_temperature_flag_adjusts_a_jobs_mixture():
    values = flags.FlagValues()
    policy_flags.define(values)
    values(["", "--temperature=2"])
    own = mixture({"a": 1, "b": 9})
    assert dd.probabilities({"a": 1, "b": 1}, policy=own)["a"] == pytest.approx(0.1)
    policy = policy_flags.resolve(values, 10, own)
    assert dd.probabilities({"a": 1, "b": 1}, policy=policy)["a"] == pytest.approx(0.25)


def test_several_picks_are_counted_and_shown_by_step(cli):
    arguments = "plan", "--weights=a=2,b=1", "--policy=cycle", "--steps=3", "--picks_per_step=2"
    found = cli(*arguments, "--json").json
    assert found["first_picks"] == list("aabaab") and found["picks_per_step"] == 2
    assert found["expected_picks"] == pytest.approx({"a": 4, "b": 2})
    shown = cli(*arguments, "--combine=pcgrad").out
    assert "a + a, b + a, a + b" in shown and "pcgrad" in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--weights=en=0,5"], "NAME=NUMBER"),
        (["--weights=en=3 067,ru=756"], "NAME=NUMBER"),
        (["--weights=en=3 ru"], "'ru'"),
        (["--weights=en=3|ru=1"], "'en=3|ru', and a name cannot hold '='"),
        (["--mixture=" + "(" * 100 + "a=1" + ")=1" * 100], "100 levels"),
        (["--mixture=" + "(" * 25_000 + "a=1" + ")=1" * 25_000], "100 levels"),
        (["--weights=en=3 en=1"], "twice"),
        (["--weights=en=1", "--mixture=eng=1"], "Did you mean 'en'"),
        (["--mixture=a=-1"], "weight of 'a'"),
        (["--mixture=()=1,a=1"], "empty level"),
        (["--mixture=(a=1"], "holds '(a=1'"),
        (["--mixture=(a=1),b=1"], "holds '(...)'"),
        (["--mixture=code(a=1)=1"], "holds 'code(...)=1'"),
        (["--mixture=5:a=1"], "no stage at step 0"),
        (["--mixture=a=1 0:b=1"], "two stages"),
        (["--mixture=a=1", "--policy=even"], "--policy=mixture"),
        (["--weights=a=1", "--policy=mixture"], "needs --mixture"),
        (["--weights=a=1", "--combine=max"], "pcgrad"),
    ],
)
def test_a_mistake_is_named(cli, arguments, cause):
    assert cause in cli("plan", *arguments, status=2).err
