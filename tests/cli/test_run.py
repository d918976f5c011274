import collections
import json

import pytest
from absl import flags

import distdispatch as dd
from tests.processes import ROOT, python
from tests.training.runs import logged

RECIPE = """
import dataclasses, signal
from absl import flags
import distdispatch as dd
from tests.toys import dataset, heads

BATCH = flags.DEFINE_integer("rows", 5, "The batch size.")

def job():
    print("building with", BATCH.value)
    return dd.Job(heads("adam"), dataset(batch=BATCH.value), train=True, steps=6)

def interrupted():
    return dataclasses.replace(job(), callbacks=[lambda _: signal.raise_signal(signal.SIGINT)])

def broken():
    raise ValueError("mine")
"""


@pytest.fixture
def recipe(tmp_path):
    """A recipe file, and a function that forgets its flag as a new process would."""
    (tmp_path / "my job.py").write_text(RECIPE)

    def forget():
        if "rows" in flags.FLAGS:
            delattr(flags.FLAGS, "rows")

    yield forget
    forget()


@pytest.mark.slow
def test_the_default_job_learns_digits_quietly_in_a_new_process(tmp_path):
    done = python(ROOT / "launch/run.py", "--json", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    report = json.loads(done.stdout)
    assert list(report) == ["step", "devices", "engine", "counts", "metrics", "eval", "best"]
    assert report["devices"] == ["CPU:0", "CPU:1"]
    assert report["eval"]["digit"]["accuracy"] >= 0.95
    planned = dd.plan({"digit": 2, "parity": 1, "denoise": 1}, report["step"])
    assert report["counts"] == collections.Counter(planned)
    assert all(line.startswith(("No GPU", "step ")) for line in done.stderr.splitlines())


@pytest.mark.slow
def test_the_digits_job_trains_the_same_however_often_it_validates(cli, tmp_path):
    seldom, often = (
        cli("digits", "--steps=60", "--json", *flags).json
        for flags in ([], ["--eval_every=20", "--run_dir=run"])
    )
    assert seldom["eval"] == often["eval"]
    assert [set(line["evaluation"]) for line in logged(tmp_path / "run")] == [
        set(often["eval"])
    ] * 3


def test_a_job_that_does_not_train_cannot_drop_entries(cli):
    assert "needs a job that trains" in cli("functions", "--when_exhausted=drop", status=2).err


@pytest.mark.slow
def test_a_recipes_own_flags_are_recorded_and_replay_the_run(cli, recipe):
    first = cli("my job.py:job", "--rows", 3, "--seed=4", "--run_dir=first", "--json")
    assert "building with 3" in first.err
    recipe()
    assert cli("--flagfile=first/run.flags", "--run_dir=second", "--json").json == first.json
    recipe()
    assert "'--rows'" in cli("my job.py:job", "--rosw=3", status=2).err


def test_ctrl_c_says_whether_the_run_was_saved(cli, recipe):
    command = "run", "my job.py:interrupted", "--steps_per_loop=2"
    assert "Saved" not in cli(*command, status=130).err
    recipe()
    assert "Saved step 2." in cli(*command, "--run_dir=run", status=130).err
    recipe()
    assert "Resuming from step 2." in cli(*command, "--run_dir=run", status=130).err


def test_an_error_in_a_recipe_keeps_its_traceback(cli, recipe):
    shown = cli("my job.py:broken", status=1).err
    assert "Traceback" in shown and "in broken" in shown and "ValueError: mine" in shown


TUNED = """
from absl import flags
import distdispatch as dd
from tests.toys import dataset, heads

def job():
    return dd.Job(heads(metrics=["mae"]), dataset(), train=True, steps=6, eval_data=dataset())
"""


@pytest.mark.slow
def test_the_fine_tuning_flags_work_and_replay(cli, tmp_path):
    (tmp_path / "tuned.py").write_text(TUNED)
    shown = cli("tuned.py:job", "--epochs=2", "--eval_every=2", "--monitor=b/mae", "--run_dir=a")
    assert shown.out.startswith("6 steps") and "Best validation: b/mae" in shown.out
    arguments = "--epochs", 1, "--init_from=a", "--init_from=a/best", "--policy=annealed", "--json"
    first = cli("tuned.py:job", *arguments, "--run_dir=b").json
    assert first["step"] == 3
    assert cli("--flagfile=b/run.flags", "--run_dir=c", "--json").json == first
    assert "either --steps or" in cli("tuned.py:job", "--epochs=1", "--steps=1", status=2).err
    assert "needs --eval_every" in cli("tuned.py:job", "--patience=1", status=2).err


OVERFITS = """
import keras, numpy as np, distdispatch as dd

def job():
    # Each step moves the one weight by 0.25, from 0 towards 5. The held-out data wants 1.
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.25), "mae")
    x = np.ones((4, 1), "f")
    return dd.Job(
        {"a": model}, [(x, 5 * x)], train=True, eval_data=[(x, x)], steps_per_loop=1,
        on_finish=lambda _: {"a": {"weight": dense.get_weights()[0].item()}},
    )
"""


def test_a_run_ends_on_its_best_weights_and_resumes_from_its_last(cli, tmp_path):
    (tmp_path / "overfits.py").write_text(OVERFITS)
    command = "overfits.py:job", "--eval_every=2", "--run_dir=run"
    first = cli(*command, "--steps=8", "--json").json
    assert first["step"] == 8 and first["best"] == {"step": 4, "monitor": "loss", "value": 0}
    assert first["eval"] == {"a": {"loss": 0, "weight": 1}}
    assert cli(*command, "--steps=8", "--json").json["eval"] == first["eval"]
    shown = cli(*command, "--steps=11", "--profile=9:9").out
    assert "step ms" in shown and list(
        tmp_path.glob("run/tensorboard/plugins/profile/*/*.xplane.pb")
    )
    assert "profile" not in (tmp_path / "run/run.flags").read_text()
    assert "evaluation at step 4" in shown and "loss 0, weight 1" in shown
    assert "The last 1 step(s) were not validated" in shown
    losses = [line["metrics"]["a"]["loss"] for line in logged(tmp_path / "run")]
    assert losses == [5 - 0.25 * step for step in range(11)]


@pytest.mark.slow
def test_a_run_without_a_best_ends_on_its_last_weights(cli, tmp_path):
    (tmp_path / "overfits.py").write_text(OVERFITS)
    found = cli("overfits.py:job", "--steps=8", "--eval_every=9", "--json").json
    assert found["best"] is None and found["eval"] == {"a": {"loss": 1, "weight": 2}}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("--profile=5", "such as 10:20"),
        ("--profile=5:4", "such as 10:20"),
        ("--profile=1:2", "Give --run_dir"),
        ("--profile=8:9 --steps=8 --run_dir=run", "only 8 steps"),
    ],
)
def test_a_profile_that_could_not_be_written_is_refused(cli, tmp_path, given, cause):
    (tmp_path / "overfits.py").write_text(OVERFITS)
    assert cause in cli("overfits.py:job", *given.split(), status=2).err
