import json

import pytest
from absl import flags

from distdispatch.recipes import BUILT_IN
from distdispatch.testing import comparison
from tests.tiny_text import write_corpora, write_encoder

RECIPE = """
import keras
from absl import flags

import distdispatch as dd
from tests.toys import arrays, heads

NORM = flags.DEFINE_string("norm", "LayerNormalization", "The kind of layer.")


def job():
    print("building")
    middle = getattr(keras.layers, NORM.value)
    registry = dd.Registry()
    registry.add("plain", heads(names="a")["a"])
    registry.add("normed", heads(names="a", middle=lambda: [dd.per_row(middle())])["a"])
    registry.add("unused", heads(names="a")["a"], weight=0)
    return dd.Job(registry, {"plain": [arrays()], "normed": [arrays()]}, train=True)
"""
DO_NOT_TRAIN = ("functions", "ensemble")


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "checked.py").write_text(RECIPE)
    yield "checked.py:job"
    flags.FLAGS.remove_flag_values(["norm"] if "norm" in flags.FLAGS else [])


def test_a_recipe_that_differs_fails_with_a_row_per_entry_and_the_cause(cli, recipe):
    done = cli("check", recipe, "--norm=BatchNormalization", "--steps=1", status=1)
    rows = [line.split()[:2] for line in done.out.splitlines()]
    assert ["plain", "same"] in rows and ["normed", "differs"] in rows
    assert "unused" not in done.out and "is declared per_row" in done.out
    assert "'normed' did not train as on one" in done.err and "Traceback" not in done.err


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["LayerNormalization", "BatchNormalization"])
def test_json_is_all_that_is_printed(cli, recipe, norm):
    same = norm == "LayerNormalization"
    done = cli("check", recipe, "--norm", norm, "--devices=3", "--json", status=int(not same))
    found = json.loads(done.out)
    entry = found["entries"]["normed"]
    assert (found["same"], entry["same"], len(found["devices"])) == (same, same, 3)
    assert (
        (entry["difference"] <= 1e-4) == (not entry["variables"]) == (not entry["causes"]) == same
    )


@pytest.mark.parametrize(
    "text, value", [("2", 2), ("plain=2, normed=3", {"plain": 2, "normed": 3})]
)
def test_micro_batch_is_a_number_or_one_for_each_entry(cli, recipe, monkeypatch, text, value):
    seen = {}
    monkeypatch.setattr(comparison, "compare", lambda build, *_: seen.update(job=build()) or {})
    cli("check", recipe, f"--micro_batch={text}", "--shard_optimizer")
    assert (seen["job"].micro_batch, seen["job"].shard_optimizer) == (value, True)


def test_the_flags_for_a_step_reach_the_job_that_is_compared(cli, recipe, monkeypatch):
    seen = {}
    monkeypatch.setattr(comparison, "compare", lambda build, *_: seen.update(job=build()) or {})
    cli("check", recipe, "--jit_compile", "--combine=mean")
    assert seen["job"].step_options().items() >= {"jit_compile": True, "combine": "mean"}.items()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--devices=1"], 2, "--split_gpus=2"),
        (["--steps=0"], 2, "--steps"),
        (["--micro_batch=many"], 2, "such as 16"),
        (["digits", "--fair"], 2, "no flag --fair"),
        (["digit"], 2, "Did you mean 'digits'"),
        (["functions"], 1, "does not train"),
    ],
)
def test_what_cannot_be_checked_is_said_in_a_line(cli, arguments, status, message):
    done = cli("check", *arguments, status=status)
    assert message in done.err and "Traceback" not in done.err


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in DO_NOT_TRAIN])
def test_every_built_in_recipe_that_trains_passes(cli, name, tmp_path):
    own = []
    if name == "text":
        data, encoder = write_corpora(tmp_path / "data"), write_encoder(tmp_path / "bert")
        own = [f"--data_dir={data}", f"--encoder={encoder}"]
    found = cli("check", name, *own, "--devices=3", "--json").json
    assert found["same"] and found["entries"]
    assert not any(entry["warnings"] for entry in found["entries"].values())
