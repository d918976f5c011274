"""The committed sample of each version of the run directory opens whole, and goes on."""

import contextlib
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import distdispatch as dd
from distdispatch.run_format import Checkpoint, list_checkpoints
from distdispatch.step.optimizers import missed_steps
from tests.samples import make_run_v3
from tests.toys import assert_close, dataset, heads, state_of, strategy_of
from tests.training.test_resume import noisy_heads, shuffled, trainer_of

SAMPLES = Path(__file__).parents[2] / "samples"
SAMPLE = SAMPLES / "run-v1"
RUN = SAMPLES / "run-v2-adapted"
ALPHA, RANK = 6, 2
ROLES = ("model", "optimizer")


def set_to_stored(models, restored, sample):
    """Gives an unbroken run a sample's values, which must be what the restored models hold.

    Its own differ: the releases that wrote the samples drew masks and took statistics by shard.
    """
    with contextlib.closing(Checkpoint(list_checkpoints(sample)[-1])) as file:
        roles = [record["role"] for record in file.manifest["variables"]]
        stored = [file.array(index).tobytes() for index in range(len(roles))]
    values = state_of(restored)
    kept = {value for value, role in zip(stored, roles, strict=True) if role in ROLES}
    assert kept <= {value.tobytes() for value in values} <= set(stored)
    holders = [holder for model in models.values() for holder in (model, model.optimizer)]
    for variable, value in zip((v for h in holders for v in h.variables), values, strict=True):
        variable.assign(value)
    for model in models.values():  # Before format 3, a variable counted all its optimizer's steps.
        missed = missed_steps(model.optimizer)
        missed.assign(np.zeros(missed.shape))


def adapted(directory):
    """Its `train(6)` wrote the run of version 2 with LoRA and a record, recorded from batch 2."""
    with strategy_of(2).scope():
        models = heads(lambda: keras.optimizers.Adam(0.05))
        models["a"].get_layer("trunk").enable_lora(RANK, ALPHA)
    of_unknown_length = dataset().unbatch().filter(lambda x, y: y[0] < 1)
    data = of_unknown_length.shuffle(4, seed=1).repeat().batch(3)
    options = {"picks_per_step": 2, "combine": "pcgrad", "policy": dd.policies.even()}
    return dd.Trainer(models, data, directory=directory, keep=1, **options), models


def test_a_run_with_lora_and_a_record_goes_on_as_an_unbroken_one(tmp_path, caplog):
    resumed, models = adapted(shutil.copytree(RUN, tmp_path / "run"))
    unbroken, expected = adapted(None)
    assert resumed.step == 6 and resumed.train(10).counts == unbroken.train(10).counts
    assert_close(state_of(models), state_of(expected), 1e-4)
    assert not caplog.records


@pytest.mark.parametrize("path", [RUN, SAMPLES / "notes-v1" / "adapted.npz"], ids=["run", "merge"])
def test_the_adapters_are_folded_at_their_scale(path, caplog):
    with dd.open_weights(RUN) as stored:
        kernel, a, b = (stored[f"trunk/{n}"] for n in ("kernel", "lora_kernel_a", "lora_kernel_b"))
    trunk = heads()["a"].get_layer("trunk")
    dd.load_into(trunk, path)
    assert np.abs(a @ b).max() > 0.01 and not caplog.records
    np.testing.assert_allclose(trunk.kernel, kernel + ALPHA / RANK * a @ b, atol=1e-6)


def sample_trainer(directory, **options):
    return trainer_of(
        directory,
        noisy_heads,
        shuffled,
        strategy_of(2),
        policy=dd.policies.bandit(update_every=4),
        **options,
    )


def test_a_run_of_format_1_goes_on_as_an_unbroken_one(tmp_path):
    resumed, models = sample_trainer(shutil.copytree(SAMPLE, tmp_path / "run"))
    unbroken, expected = sample_trainer(None)
    unbroken.train(10)
    set_to_stored(expected, models, SAMPLE)
    assert resumed.step == 10 and resumed.train(20).counts == unbroken.train(20).counts
    assert_close(state_of(models), state_of(expected), 1e-4)
    assert dd.open_weights(SAMPLE)["trunk/kernel"].shape == (3, 4)


def test_a_run_of_format_1_keeps_a_rate_that_a_callback_may_have_set(tmp_path):
    def rate_after(name, callbacks):
        trainer, _ = trainer_of(
            shutil.copytree(SAMPLE, tmp_path / name),
            lambda: heads(
                lambda: keras.optimizers.Adam(0.5),
                middle=lambda: [layers.Dropout(0.3), layers.BatchNormalization()],
            ),
            shuffled,
        )
        return trainer.train(11, callbacks=callbacks).learning_rates["a"]

    assert rate_after("plain", []) == 0.5
    assert rate_after("called", [lambda _: None]) == pytest.approx(1e-3)
    assert json.loads((tmp_path / "plain/run.json").read_text())["format"] == 3


def two_phase_sample(directory, until, ends_on_best=True):
    """The program that wrote the sample of format 2, with `until=10`."""
    validation = dd.Validation(dataset(), every=4, monitor="a/loss")
    trainer, models = sample_trainer(directory, validation=validation, keep=1)
    trainer.train(4)
    with strategy_of(2).scope():
        optimizer = keras.optimizers.Adam(0.01)
        for model in models.values():
            model.compile(optimizer, "mse")
    stopper = keras.callbacks.EarlyStopping("val_a/loss", patience=9, restore_best_weights=True)
    return trainer.train(until, callbacks=[stopper] * ends_on_best), trainer, models


def test_a_run_of_format_2_goes_on_as_an_unbroken_one_and_has_its_best_weights(tmp_path):
    sample = SAMPLE.with_name("run-v2")
    *_, models = two_phase_sample(shutil.copytree(sample, tmp_path / "last"), 10, False)
    _, unbroken, expected = two_phase_sample(None, 10, False)
    set_to_stored(expected, models, sample)
    _, resumed, _ = two_phase_sample(shutil.copytree(sample, tmp_path / "run"), 10)
    assert resumed.step == 10 and resumed.restore_best()["step"] == 8
    assert len(dd.open_weights(sample / "best")) == 10
    report, resumed, models = two_phase_sample(tmp_path / "run", 16)
    assert report.counts == unbroken.train(16).counts
    assert_close(state_of(models), state_of(expected), 1e-4)
    loss = unbroken.evaluate(dataset())["a"]["loss"]
    assert (report.best["step"], report.best["value"]) == (16, pytest.approx(loss))


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["run-v1", "run-v2"])
def test_an_old_runs_adam_is_not_taken_over_by_lamb(sample, tmp_path):
    def lamb():
        middle = [layers.Dropout(0.3), layers.BatchNormalization()]
        return heads(keras.optimizers.Lamb, middle=lambda: middle)

    trainer, models = trainer_of(
        shutil.copytree(SAMPLES / sample, tmp_path / "run"), lamb, shuffled
    )
    assert trainer.step == 10 and models["a"].optimizer.iterations.numpy() == 0


@pytest.mark.slow
def test_a_run_of_format_3_goes_on_as_an_unbroken_one(tmp_path, caplog):
    report, models, weight = make_run_v3.program(
        shutil.copytree(make_run_v3.SAMPLE, tmp_path / "run"), 12
    )
    assert not caplog.records and len(dd.open_weights(make_run_v3.SAMPLE / "best")) == 6
    unbroken, expected, expected_weight = make_run_v3.program(None, 12)
    assert weight == expected_weight and report.best["step"] == unbroken.best["step"]
    assert_close(state_of(models), state_of(expected), 1e-4)
