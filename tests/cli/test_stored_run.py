"""`evaluate` and `export` read a run's directory, change nothing in it, and do not trust it."""

import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
from absl import flags

import distdispatch as dd
from distdispatch import run_format
from distdispatch.cli.main import main
from distdispatch.training.saving import lock
from tests.processes import ROOT
from tests.toys import arrays, dataset, heads

X, Y = arrays()
RECIPE = """
import dataclasses
import keras
import numpy as np
import tensorflow as tf
import distdispatch as dd
from tests.toys import arrays, dataset, heads

def last(optimizer="adam", **options):
    options = {"eval_data": [arrays(1)], "policy": dd.policies.cycle(), "steps": 6} | options
    return dd.Job(heads(optimizer, metrics=["mae"]), dataset(), train=True, **options)

def best():
    scores = iter([3, 1, 2])
    validation = dd.Validation(dataset(), every=2, monitor=lambda _: next(scores), mode="min")
    return last(validation=validation)

def averaged():
    return last(lambda: keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.9))

def noisy():
    scale, weight = keras.Variable(1.0), keras.Variable(1.0, trainable=False)
    loss = lambda x: weight * (scale * x - keras.random.normal(keras.ops.shape(x))) ** 2
    entry = dd.Objective(loss, trains=scale, optimizer=keras.optimizers.SGD())
    data = [np.random.rand(5, 3).astype("f")]
    callbacks = [lambda report: weight.assign(report.step)]
    return dd.Job({"a": entry}, data, train=True, steps=3, eval_data=data, callbacks=callbacks)

def wider():
    return dataclasses.replace(last(), registry=heads(middle=lambda: [keras.layers.Dense(7)]))

def adapted():
    job, strategy = last(), tf.distribute.get_strategy()
    def adapt(report):
        if report.step == 3:
            with strategy.scope():
                job.registry["a"].get_layer("trunk").enable_lora(1)
    return dataclasses.replace(job, callbacks=[adapt], steps_per_loop=3)

def old():
    middle = [keras.layers.Dropout(0.3)]
    return dataclasses.replace(last(), registry=heads(middle=lambda: middle))
"""
WITH_FLAGS = """
from absl import flags
from mine import last
flags.DEFINE_integer("rows", 1, "")
flags.DEFINE_string("log_to", "", "")
flags.DEFINE_string("unused", "same", "")

def job():
    print(f"rows={flags.FLAGS.rows} log_to={flags.FLAGS.log_to}")
    return last()
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with the recipes, and a run whose best weights are of step 4 of 6."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "mine.py").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(["run", "mine.py:best", "--run_dir=run", "--devices=1"]) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def models_of(source):
    models = heads()
    for model in models.values():
        dd.load_into(model, source)
    return models


def loss_of(model):
    x, y = arrays(1)
    return pytest.approx(np.mean((model(x) - y) ** 2), rel=1e-5)


def assert_same_figures(found, expected):
    assert found == {name: pytest.approx(own, rel=1e-5) for name, own in expected.items()}


def test_both_use_the_best_weights_of_a_locked_run_and_leave_it_as_it_is(cli, run):
    models, recipe = models_of(run / "best"), "--recipe=mine.py:best"
    with lock.locked(run):
        before = files_in(run)
        found = cli("evaluate", run, recipe, "--devices=2", "--task=b", "--json").json
        shown = cli("export", run, recipe, "--output=served").out
        assert files_in(run) == before
    assert (found["weights"], found["step"], list(found["eval"])) == ("best", 4, ["b"])
    assert found["eval"]["b"]["loss"] == loss_of(models["b"])
    assert "the best weights, of step 4" in shown
    loaded = tf.saved_model.load("served")
    np.testing.assert_allclose(
        loaded.signatures["a"](inputs=X)["output_0"], models["a"](X), atol=1e-6
    )
    assert "--overwrite" in cli("export", run, recipe, "--output=served", status=1).err


@pytest.mark.slow
def test_damaged_best_weights_give_way_to_the_last_and_the_table_says_so(cli, run):
    for path in run_format.list_checkpoints(run / "best"):
        path.write_bytes(path.read_bytes()[:99])
    done = cli("evaluate", run, "--recipe=mine.py:last", "--affinity", "--devices=1")
    assert "is damaged" in done.err and "the last weights, of step 6" in done.out
    models = models_of(run)
    lines = [line.split() for line in done.out.splitlines()]
    assert lines[1] == ["entry", "loss", "mae"]
    assert lines[2][1] == f"{loss_of(models['a']).expected:.4g}"
    assert lines[-1] == ["b", f"{dd.Trainer(models, dataset()).affinity()['a']['b']:+.2f}"]


@pytest.mark.slow
def test_a_checkpoint_that_a_live_run_replaces_meanwhile_is_passed_over(cli, run, monkeypatch):
    shutil.rmtree(run / "best")
    old, opening = run_format.list_checkpoints(run)[0], run_format.Checkpoint

    def racing(path):
        if path == old:
            old.rename(run_format.checkpoint_path(run, 7))
        return opening(path)

    monkeypatch.setattr("distdispatch.training.saved_run.Checkpoint", racing)
    assert cli("evaluate", run, "--recipe=mine.py:last", "--json").json["weights"] == "last"
    assert not old.exists()


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["--noshard_optimizer", "--shard_optimizer"])
def test_the_last_weights_are_the_moving_averages(cli, run, sharding):
    recipe = "--recipe=mine.py:averaged"
    ended = cli("run", recipe, "--run_dir=ema", "--devices=2", sharding, "--json").json["eval"]
    assert_same_figures(cli("evaluate", "ema", recipe, "--devices=3", "--json").json["eval"], ended)
    assert ended["a"]["loss"] != loss_of(models_of("ema")["a"])  # The checkpoint's raw weights.
    cli("export", "ema", recipe, "--output=served")
    loaded = tf.saved_model.load("served")
    assert ended["a"]["loss"] == loss_of(lambda x: loaded.signatures["a"](inputs=x)["output_0"])
    assert "use_ema" in cli("evaluate", "ema", "--recipe=mine.py:last", status=1).err


@pytest.mark.slow
def test_seeds_and_a_losss_own_variables_are_those_that_the_run_ended_with(cli, run):
    recipe = "--recipe=mine.py:noisy"
    ended = cli("run", recipe, "--run_dir=noisy", "--seed=5", "--json").json["eval"]
    assert_same_figures(cli("evaluate", "noisy", recipe, "--json").json["eval"], ended)
    assert "predict_fn" in cli("export", "noisy", recipe, "--output=served", status=1).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "signature", "inputs", "outputs"),
    [
        ("digits --eval_every=2", "parity", 64, {"output_0": (2, 1)}),
        ("gan", "generator", 16, {"output_0": (2, 64)}),
        ("contrastive", "halves", 64, {"top": (2, 16), "bottom": (2, 16)}),
    ],
)
def test_a_built_in_recipe_needs_nothing_more(cli, recipe, signature, inputs, outputs):
    ended = cli("run", *recipe.split(), "--steps=3", "--run_dir=run", "--devices=1", "--json").json
    assert_same_figures(cli("evaluate", "run", "--json").json["eval"], ended["eval"])
    cli("export", "run", "--output=served")
    loaded = tf.saved_model.load("served")
    found = loaded.signatures[signature](tf.ones((2, inputs)))
    assert {name: tuple(output.shape) for name, output in found.items()} == outputs


@pytest.mark.slow
def test_the_text_recipe_reads_its_folders_from_the_run(cli, tmp_path):
    from tests.tiny_text import write_corpora, write_encoder

    where = f"--data_dir={write_corpora(tmp_path / 'data')}", "--encoder=bert"
    write_encoder(tmp_path / "bert")
    ended = cli("run", "text", *where, "--steps=1", "--run_dir=run", "--devices=1", "--json").json
    found = cli("evaluate", "run", "--task=pos", "--devices=1", "--json").json["eval"]
    assert_same_figures(found, {"pos": ended["eval"]["pos"]})
    cli("export", "run", "--output=served")
    loaded = tf.saved_model.load("served")
    assert loaded.signatures["pos"](ids=tf.ones((2, 5), tf.int32))["output_0"].shape[:2] == (2, 5)


@pytest.mark.slow
def test_models_that_are_not_the_runs_are_refused(cli, run):
    assert "does not fit" in cli("evaluate", run, "--recipe=mine.py:wider", status=1).err
    cli("run", "mine.py:adapted", "--run_dir=lora", "--devices=1")
    assert "enable_lora" in cli("evaluate", "lora", "--recipe=mine.py:adapted", status=1).err


@pytest.mark.slow
def test_a_released_run_that_the_library_wrote_needs_only_a_recipe(cli, run):
    sample = ROOT / "tests/samples/run-v3"
    assert "--recipe=FILE.py" in cli("evaluate", sample, status=2).err
    found = cli("evaluate", sample, "--recipe=mine.py:old", "--json").json
    assert found["eval"]["a"]["loss"] == loss_of(models_of(sample / "best")["a"])


@pytest.mark.parametrize("command", ["evaluate", "export --output=served"])
@pytest.mark.parametrize(
    ("stored", "remedy"),
    [
        ("--recipe=theirs.py:job", "add --recipe=theirs.py:job"),
        ("--recipe=digits\n-recipe theirs:job; ls", "add --recipe='theirs:job; ls'"),
        ("--flagfile=more.flags", "names its recipe"),
        ("--recipe=text\n--data_dir=.\n--encoder=nobody/nothing", "--encoder=nobody/nothing"),
        ("--recipe=text\n--data_dir=\\\\host\\data", "another machine"),
    ],
)
def test_a_directory_chooses_no_code_and_no_host(cli, run, command, stored, remedy, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", pytest.fail)
    (run.parent / "theirs.py").write_text("open('ran', 'w')")
    (run.parent / "more.flags").write_text("--recipe=theirs.py:job")
    (run / "run.flags").write_text(stored)
    assert remedy in cli(*command.split(), run, status=2).err
    assert not os.path.exists("ran")


@pytest.mark.slow
def test_a_directory_gives_a_recipe_numbers_but_no_text_and_no_place_to_write(cli, run):
    def evaluate(*typed, status=0):
        try:
            return cli("evaluate", run, "--recipe=own.py:job", "--task=a", *typed, status=status)
        finally:
            for name in ("rows", "log_to", "unused"):  # As a new process would.
                delattr(flags.FLAGS, name)

    (run.parent / "own.py").write_text(WITH_FLAGS)
    places = ["--run_dir=made", "--output=made", "--init_from=absent", "--flagfile=absent"]
    own = ["--rows=7", "--log_to=their place", "--unused=same"]
    (run / "run.flags").write_text("\n".join([*places, *own]))
    refused = evaluate(status=2)
    assert refused.err.endswith(": '--log_to=their place'\n") and "rows=" not in refused.out
    assert "rows=7 log_to=mine" in evaluate("--log_to=mine").out
    assert not os.path.exists("made")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("evaluate", "Name a run's directory"),
        ("evaluate runs", "Did you mean 'run'"),
        ("evaluate .", "not the directory of a training run"),
        ("evaluate run --recipe=digits --affinty", "'--affinity'"),
        ("evaluate run --recipe=mine.py:last --task=c", "no task 'c'"),
        ("export run --recipe=digits", "--output=FOLDER"),
    ],
)
def test_a_mistake_is_named(cli, run, arguments, cause):
    assert cause in cli(*arguments.split(), status=2).err
