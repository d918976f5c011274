"""Run directories: exact resumes, and what is kept when things go wrong."""

import errno
import json
import random
import shutil
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distdispatch as dd
from tests.toys import (
    arrays,
    assert_close,
    assert_identical,
    built,
    dataset,
    heads,
    state_of,
    strategy_of,
    weights_of,
)

X, Y = arrays()


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(11, seed=1).batch(4)


def fed():
    return dd.Feeder(dd.slices((X, Y), shuffle=True), batch_size=4, threads=2)


def noisy_heads():
    return heads("adam", middle=lambda: [layers.Dropout(0.3), layers.BatchNormalization()])


def trainer_of(directory, build=heads, data=dataset, strategy=None, **options):
    models = built(strategy or strategy_of(1), build)
    return dd.Trainer(
        models, {name: data() for name in models}, directory=directory, **options
    ), models


def steps_logged(directory):
    return [
        json.loads(line)["step"] for line in (directory / "metrics.jsonl").read_text().splitlines()
    ]


def test_a_resumed_run_is_bit_identical_to_an_unbroken_one(tmp_path):
    assert_resumes_exactly({"strategy": strategy_of(2)}, tmp_path)


@pytest.mark.slow
def test_so_it_is_in_every_mode(mode, tmp_path):
    assert_resumes_exactly(mode, tmp_path)


def assert_resumes_exactly(mode, tmp_path):
    unbroken, expected = trainer_of(None, noisy_heads, shuffled, **mode)
    trainer_of(tmp_path, noisy_heads, shuffled, **mode)[0].train(13)
    resumed, models = trainer_of(tmp_path, noisy_heads, shuffled, **mode)
    assert resumed.step == 13 and resumed.train(30).counts == unbroken.train(30).counts
    assert_identical(state_of(models), state_of(expected))


class Reshuffled(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order, self.rng = np.arange(11), np.random.default_rng(0)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[self.order[index::3]], Y[self.order[index::3]]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def endless():
    return (arrays(seed, 4) for seed in range(999))


def from_generator():
    return tf.data.Dataset.from_generator(endless, output_signature=dataset().element_spec)


@pytest.mark.slow
@pytest.mark.parametrize("data", [fed, Reshuffled, endless, from_generator])
def test_python_sources_that_repeat_resume_exactly_and_in_silence(data, tmp_path, caplog):
    unbroken, expected = trainer_of(None, data=data)
    unbroken.train(30)
    trainer_of(tmp_path, data=data)[0].train(17)
    resumed, models = trainer_of(tmp_path, data=data)
    resumed.train(30)
    assert_identical(state_of(models), state_of(expected))
    assert "The source of" not in caplog.text


@pytest.mark.slow
def test_a_pipeline_that_has_changed_is_skipped_forward_by_count(tmp_path, caplog):
    def listed():
        batches = list(dataset().as_numpy_iterator())
        return tf.data.Dataset.from_generator(batches.copy, output_signature=dataset().element_spec)

    unbroken, expected = trainer_of(None)
    unbroken.train(12)
    trainer_of(tmp_path)[0].train(7)
    resumed, models = trainer_of(tmp_path, data=listed)
    resumed.train(12)
    assert "has changed, so it is skipped forward" in caplog.text
    assert_identical(state_of(models), state_of(expected))


def test_a_source_whose_randomness_cannot_be_saved_is_reported(tmp_path, caplog):
    def build():
        return heads(names="a", middle=lambda: [layers.Lambda(lambda x: x + tf.random.normal([]))])

    def noisy():
        return dataset().map(
            lambda x, y: (
                x + tf.reshape(tf.py_function(random.SystemRandom().random, [], "float32"), []),
                y,
            )
        )

    trainer_of(tmp_path, build, noisy)[0].train(2)
    assert not caplog.records
    trainer_of(tmp_path, build, noisy)[0].train(3)
    assert caplog.text.count("The source of 'a' gives other batches") == 1


@pytest.mark.slow
def test_a_checkpoint_opens_on_other_devices_and_engines_and_keeps_a_5_to_1_schedule(tmp_path):
    def run(directory, until, count, **options):
        registry, models = dd.Registry(), built(strategy_of(count), heads, "adam")
        for (name, model), weight in zip(models.items(), (5, 1), strict=True):
            registry.add(name, model, weight=weight)
        trainer = dd.Trainer(
            registry, shuffled(), policy=dd.policies.cycle(), directory=directory, **options
        )
        return trainer.train(until).counts, weights_of(models)

    run(tmp_path, 7, 4)
    run(tmp_path, 20, 1, engine="graph")
    assert_close(run(tmp_path, 30, 2, jit_compile=True)[1], run(None, 30, 1)[1])
    assert run(tmp_path, 600, 1)[0] == {"a": 500, "b": 100}


def test_a_dropped_entry_stays_dropped_after_a_resume(tmp_path):
    def run(until):
        data = {"a": dataset(), "b": dataset(batch=1)}
        return (
            dd.Trainer(heads(), data, when_exhausted="drop", directory=tmp_path).train(until).counts
        )

    assert run(12)["a"] == 3
    assert run(99) == {"a": 3, "b": 11}


def test_any_damage_to_the_newest_checkpoint_falls_back_and_is_reported(tmp_path, caplog):
    trainer, models = trainer_of(tmp_path / "good", checkpoint_every=5)
    trainer.train(10)
    expected, rng = state_of(models), random.Random(0)
    for trial in range(6):
        newest = max(
            shutil.copytree(tmp_path / "good", tmp_path / str(trial)).glob("checkpoints/*")
        )
        content = bytearray(newest.read_bytes())
        content[content.index(expected[0].tobytes()) + trial] ^= 1
        newest.write_bytes(content[: [None, 0, rng.randrange(len(content))][trial % 3]])
        caplog.clear()
        trainer, models = trainer_of(tmp_path / str(trial), checkpoint_every=5)
        assert trainer.step == 5 and "damaged" in caplog.text
    trainer.train(10)
    assert_identical(state_of(models), expected)
    assert steps_logged(tmp_path / "5") == [5, 10]


def test_a_full_disk_keeps_the_earlier_checkpoints(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer, _ = trainer_of(tmp_path, keep=1)
    trainer.train(5)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*intact"):
        patch.setattr(zipfile._ZipWriteFile, "write", full)
        trainer.train(10)
    assert trainer_of(tmp_path)[0].step == 5 and len(list(tmp_path.glob("checkpoints/*"))) == 1


def test_a_nan_names_the_entry_and_step_and_replaces_no_checkpoint(mode, tmp_path):
    def poisoned():
        return dataset((X, np.where(np.arange(11)[:, None] == 10, np.nan, Y).astype("f")), 2)

    trainer, _ = trainer_of(
        tmp_path, data=poisoned, policy=dd.policies.cycle(), checkpoint_every=4, keep=1, **mode
    )
    with pytest.raises(FloatingPointError, match="'a' is nan at step 10"):
        trainer.train(20)
    resumed, models = trainer_of(tmp_path)
    assert resumed.step == 8 and all(np.isfinite(weight).all() for weight in weights_of(models))


def test_a_directory_in_use_or_of_another_run_is_refused(tmp_path):
    def second(_):
        with pytest.raises(BlockingIOError, match="in use"):
            trainer_of(tmp_path)

    trainer_of(tmp_path)[0].train(1, callbacks=[second])
    for options, difference in [
        ({"seed": 1}, "its seed is 0"),
        ({"build": lambda: heads(names="ac")}, "it has 'b', and this run has 'c'"),
        ({"build": lambda: heads(middle=lambda: [layers.Dense(2)])}, r"head_a/kernel.*\(4, 1\)"),
    ]:
        with pytest.raises(ValueError, match=difference):
            trainer_of(tmp_path, **options)
    assert trainer_of(tmp_path)[0].step == 1


def test_the_log_and_tensorboard_show_each_step_once_and_names_as_text(tmp_path):
    def build():
        return dict(zip(["../a b", "[b]\x1b"], heads().values(), strict=True))

    trainer_of(tmp_path, build, steps_per_loop=2, checkpoint_every=4, policy=dd.policies.cycle())[
        0
    ].train(8)
    max(tmp_path.glob("checkpoints/*")).unlink()
    report = trainer_of(tmp_path, build, steps_per_loop=2, policy=dd.policies.cycle())[0].train(10)
    assert steps_logged(tmp_path) == [2, 4, 6, 8, 10]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = board.Scalars("..%2Fa b/loss")
    assert [event.step for event in losses] == [2, 4, 6, 8, 10]
    assert losses[-1].value == pytest.approx(report.metrics["../a b"]["loss"])
    assert board.Scalars("[b]\\x1b/share/planned")[-1].value == 0.5 and board.Scalars(
        "steps_per_second"
    )
