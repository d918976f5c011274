import collections
import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import distdispatch as dd
from tests.toys import assert_close, assert_identical, heads, weights_of
from tests.training.runs import HELD_OUT, Crash, X, Y, crash_at, one_head, run_of

BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]


class Rates(callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.by_epoch = {}

    def on_epoch_end(self, epoch, logs=None):
        self.by_epoch[epoch] = (self.model.optimizer.learning_rate.numpy(),)


def usual(monitor):
    return [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau(monitor, factor=0.5, patience=2, min_delta=10),
        callbacks.EarlyStopping(monitor, patience=5, min_delta=10, restore_best_weights=True),
        Rates(),
    ]


@pytest.mark.slow
def test_a_run_with_stops_and_kills_equals_fit_with_the_same_callbacks(tmp_path, no_rescue):
    expected, theirs = one_head(), usual("val_loss")
    history = (
        expected["a"]
        .fit(X, Y, 4, 20, 0, theirs, shuffle=False, validation_data=HELD_OUT[0])
        .history
    )

    def run(until, *others):
        models, ours = one_head(), usual("val_a/loss")
        validation = dd.Validation(HELD_OUT, every=3)
        trainer = dd.Trainer(
            models, BATCHES, validation=validation, directory=tmp_path, checkpoint_every=8
        )
        log = callbacks.CSVLogger(tmp_path / "log.csv")
        return trainer.train(until, callbacks=[*ours, log, *others]).step, models, ours[-1]

    run(4)
    with pytest.raises(Crash):
        run(60, crash_at(15))
    for _ in range(2):  # The second run finds it stopped.
        step, models, rates = run(60)
        assert step == 3 * len(history["loss"]) == 18
        assert rates.by_epoch == theirs[-1].by_epoch
        assert_close(weights_of(models), weights_of(expected))
    with (tmp_path / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["epoch"]) for row in rows] == list(range(6))
    for ours, key in (("a/loss", "loss"), ("val_a/loss", "val_loss")):
        assert [float(row[ours]) for row in rows] == pytest.approx(history[key], rel=1e-4)


@pytest.mark.slow
def test_several_entries_are_one_model_to_a_callback(mode, tmp_path):
    validation = dd.Validation(HELD_OUT, every=2)
    trainer, models = run_of(
        None, lambda: heads(shared=False, metrics=["mae"]), validation=validation, **mode
    )
    logs = []
    report = trainer.train(
        4,
        callbacks=[
            callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
            callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True),
            callbacks.EarlyStopping("val_b/mae", patience=9),
            callbacks.LearningRateScheduler(lambda epoch: 0.5**epoch / 8),
            callbacks.LambdaCallback(on_epoch_end=lambda _, values: logs.append(values)),
            callbacks.TerminateOnNaN(),
        ],
    )
    assert report.learning_rates == {"a": 1 / 16, "b": 1 / 16}
    assert logs[-1]["val_b/mae"] == report.evaluation["b"]["mae"] and "a/mae" in logs[0]
    outputs = keras.saving.load_model(tmp_path / "2.keras")(X)
    np.testing.assert_allclose(outputs["b"], models["b"](X), atol=1e-6)
    fresh = heads()
    for model in fresh.values():
        dd.load_into(model, tmp_path / "last.weights.h5")
    assert_identical(weights_of(fresh), weights_of(models))


def test_model_checkpoint_remembers_its_best_across_a_resume(tmp_path):
    for until in (2, 4):
        validation = dd.Validation(HELD_OUT, every=2)
        trainer, _ = run_of(tmp_path / "run", one_head, validation=validation)
        path = tmp_path / "{epoch}.weights.h5"
        # Each validation is made worse than the one before.
        worsen = callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(val_loss=e))
        saver = callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True)
        trainer.train(until, callbacks=[worsen, saver])
    assert [path.name for path in tmp_path.glob("*.h5")] == ["1.weights.h5"]


def test_terminate_on_nan_leaves_the_last_sound_checkpoint(tmp_path):
    data = [*BATCHES, (X * np.nan, Y)]
    trainer = dd.Trainer(one_head(), data, directory=tmp_path, checkpoint_every=2)
    with pytest.raises(FloatingPointError, match="'a' is nan at step 3"):
        trainer.train(200, callbacks=[callbacks.TerminateOnNaN()])
    assert dd.Trainer(one_head(), data, directory=tmp_path).step == 2


@pytest.mark.slow
def test_a_phase_that_stopped_early_is_not_trained_again_in_the_next_phase(tmp_path):
    def program(until):
        trainer, models = run_of(tmp_path if until else None, steps_per_loop=2)
        stopper = callbacks.EarlyStopping("loss", 10, 1, restore_best_weights=True)
        trainer.train(50, callbacks=[stopper])
        trainer.train(until or 10, callbacks=[callbacks.EarlyStopping("loss", patience=9)])
        return trainer.step, weights_of(models)

    assert [program(until)[0] for until in (4, 7)] == [4, 7]
    assert_identical(program(10)[1], program(None)[1])


def test_what_cannot_work_says_so_at_the_start(tmp_path, caplog):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 9)
    trainer, _ = run_of(None, lambda: one_head(schedule), steps_per_loop=1)
    for callback, message in [
        (callbacks.BackupAndRestore(str(tmp_path)), "saves and resumes by itself"),
        (callbacks.ModelCheckpoint(tmp_path / "a.keras", save_freq=5), "cannot count batches"),
        (callbacks.EarlyStopping(), "does not validate"),
        (callbacks.ReduceLROnPlateau("loss"), "follows a schedule"),
        (callbacks.LambdaCallback(on_train_batch_end=print), "'on_train_batch_end' of Lambda"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.train(5, callbacks=[callback])
    with pytest.raises(ValueError, match="nothing would be saved"):
        run_of()[0].train(5, callbacks=[callbacks.ModelCheckpoint(tmp_path / "a.keras")])
    assert trainer.step == 0
    with pytest.raises(ValueError, match=r"names nothing. Choose from 'a/loss'"):
        trainer.train(5, callbacks=[callbacks.EarlyStopping("a/accuracy")])


@pytest.mark.slow
def test_an_appended_csv_has_each_epoch_once_after_a_kill_in_any_phase(tmp_path, no_rescue):
    def program(*others):
        trainer, _ = run_of(tmp_path / "run", one_head, steps_per_loop=2)
        for until in (4, 8):
            trainer.train(until, callbacks=[callbacks.CSVLogger(log, append=True), *others])

    log = tmp_path / "log.csv"
    log.write_text("epoch,a/loss,loss\n7,1,1\n")
    for step in (2, 6):
        with pytest.raises(Crash):
            program(crash_at(step))
    program()
    assert [row.split(",")[0] for row in log.read_text().split()] == ["epoch", *"70123"]


def test_names_stay_text_in_a_csv_header_and_a_full_disk_names_the_file(tmp_path):
    models = dict(zip(["=1+1", " @a\x1b\n"], heads().values(), strict=True))
    trainer = dd.Trainer(models, BATCHES, policy=dd.policies.cycle(), steps_per_loop=2)
    trainer.train(2, callbacks=[callbacks.CSVLogger(tmp_path / "log.csv")])
    header, row = csv.reader((tmp_path / "log.csv").read_text().splitlines())
    assert header == ["epoch", "' @a\\x1b\\n/loss", "'=1+1/loss", "loss"] and "NA" not in row
    (tmp_path / "full.csv").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"full\.csv: No space"):
        trainer.train(4, callbacks=[callbacks.CSVLogger(tmp_path / "full.csv")])


def test_an_array_that_a_callback_changes_in_place_resumes(tmp_path):
    class Counting(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.epochs = np.zeros(2)

        def on_epoch_end(self, epoch, logs=None):
            self.epochs += 1

    for until in (2, 3):
        run_of(tmp_path, one_head, steps_per_loop=1)[0].train(until, callbacks=[c := Counting()])
    assert c.epochs.tolist() == [3, 3]


def test_tensors_in_a_deque_resume_and_a_list_of_objects_is_refused(tmp_path):
    class Collecting(callbacks.Callback):
        def __init__(self, found, make):
            super().__init__()
            self.found, self.make = found, make

        def on_epoch_end(self, epoch, logs=None):
            self.found.append(self.make(epoch))

    for until in (2, 3):
        trainer, _ = run_of(tmp_path, one_head, steps_per_loop=1)
        trainer.train(until, callbacks=[c := Collecting(collections.deque(maxlen=2), tf.constant)])
    assert [tensor.numpy() for tensor in c.found] == [1, 2] and c.found.maxlen == 2
    with pytest.raises(TypeError, match=r"attribute 'found'.*range.*get_state"):
        trainer.train(5, callbacks=[Collecting([], range)])
