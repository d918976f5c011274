"""The text recipe, with a tiny random encoder."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.cli.main import main
from distdispatch.recipes import text
from tests.gpu.cases import command_on_null_gpus
from tests.processes import ROOT, python
from tests.tiny_text import write_corpora, write_encoder

SAMPLE = ROOT / "tests/samples/run-v2-text"


@pytest.mark.slow
def test_the_recipe_learns_all_three_tasks_and_keeps_its_best(tmp_path, capfd):
    data, encoder = write_corpora(tmp_path / "data"), write_encoder(tmp_path / "bert")
    flags = [f"--data_dir={data}", f"--encoder={encoder}", f"--run_dir={tmp_path / 'run'}"]
    flags += ["--steps=200", "--eval_every=100", "--learning_rate=2e-3", "--batch_size=16"]
    assert main(["text", *flags, "--json"]) == 0, capfd.readouterr().err
    scores = json.loads(capfd.readouterr().out)["eval"]
    assert list(scores) == ["intent", "domain", "pos"]
    assert min(score["accuracy"] for score in scores.values()) > 0.9
    assert main(["show", str(tmp_path / "run"), "--json"]) == 0
    [run] = json.loads(capfd.readouterr().out)["runs"]
    rates = run["entries"]["pos"]["learning_rate"]
    assert rates["heads"] == pytest.approx(50 * rates["trunk"]) and run["best"]["value"] > 0.9
    assert rates["trunk"] == pytest.approx(0.05 * 2e-3, rel=1e-3)  # The end of the cosine.
    assert all(entry["epochs"] > 1 for entry in run["entries"].values())


def test_the_rates_follow_the_runs_length(tmp_path):
    job = text.job(write_corpora(tmp_path / "data"), encoder=str(write_encoder(tmp_path / "bert")))
    optimizers = job.registry["intent"].optimizer.optimizers
    [rate] = [part._learning_rate for part in optimizers if part.name == "trunk"]
    expected = pytest.approx([0, 2e-4, 1.05e-4, 1e-5], rel=1e-4)
    assert [float(rate(step)) for step in (0, 40, 420, 800)] == expected
    job.on_start(4000)
    assert [float(rate(step)) for step in (0, 200, 2100, 4000)] == expected


def test_a_missing_folder_is_explained(tmp_path, capfd):
    write_corpora(tmp_path / "data")
    assert main(["text"]) == 2 and "needs --data_dir" in capfd.readouterr().err
    assert main(["text", f"--data_dir={tmp_path / 'dta'}"]) == 1
    assert f"Did you mean {str(tmp_path / 'data')!r}" in capfd.readouterr().err


@pytest.mark.slow
def test_a_saved_entry_predicts_without_this_package(tmp_path):
    job = text.job(write_corpora(tmp_path / "data"), encoder=str(write_encoder(tmp_path / "bert")))
    model, ids = job.registry["intent"], [[2, 10, 3, 0]]
    model.get_layer("intent_head").kernel.assign(keras.random.normal((16, 4)))
    model.save(tmp_path / "intent.keras")
    code = f"""
import sys, keras, numpy
print(keras.saving.load_model("intent.keras")(numpy.array({ids})).numpy().tolist())
assert "distdispatch" not in sys.modules
"""
    found = json.loads(python("-c", code, cwd=tmp_path).stdout)
    np.testing.assert_allclose(found, model(np.array(ids)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_new_lengths_cause_no_trace_and_few_compilations(tmp_path, monkeypatch, jit_compile):
    encoder = str(write_encoder(tmp_path / "bert"))
    job = text.job(write_corpora(tmp_path / "data"), encoder=encoder, batch_size=4)
    model = job.registry["pos"]
    batches = job.data["pos"]
    trainer = dd.Trainer({"pos": model}, batches, jit_compile=jit_compile)
    trainer.train(1)
    graphs, make = [], tf.Graph.__init__
    monkeypatch.setattr(tf.Graph, "__init__", lambda self: (graphs.append(self), make(self))[1])
    trainer.train(18)
    # XLA compiles once for each shape.
    assert not graphs and {ids.shape[1] for ids, *_ in batches} == {8, 16, 20}


@pytest.mark.slow
def test_the_recipe_trains_on_eight_gpus(tmp_path):
    data, encoder = write_corpora(tmp_path / "data"), write_encoder(tmp_path / "bert")
    flags = [f"--data_dir={data}", f"--encoder={encoder}", f"--run_dir={tmp_path / 'run'}"]
    flags += ["--steps=6", "--eval_every=6", "--policy=even"]
    report, counts = command_on_null_gpus(8, "run", "text", *flags, seconds=400)
    assert len(report["devices"]) == 8 and all(report["counts"].values())
    assert counts.sums.min() >= 6 and list(report["eval"]) == ["intent", "domain", "pos"]


def test_a_run_of_the_last_release_goes_on_with_its_batches(tmp_path):
    """9b06de5 wrote the run, and the batches that it would have read next."""
    data, encoder = write_corpora(tmp_path / "data"), write_encoder(tmp_path / "bert")
    shutil.copytree(SAMPLE, tmp_path / "run")
    keras.utils.set_random_seed(0)
    job = text.job(data, encoder=str(encoder), batch_size=8)
    expected = json.loads((SAMPLE / "next_batches.json").read_text())
    trainer = dd.Trainer(job.registry, job.data, policy=job.policy, directory=tmp_path / "run")
    assert trainer.step == 40
    for name, batches in expected.items():
        stream = trainer._stepper._streams[name]
        assert [[part.numpy().tolist() for part in stream.next()] for _ in batches] == batches
