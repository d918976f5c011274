import errno
import math
import shutil

import keras
import numpy as np
import pytest

import distdispatch as dd
from distdispatch import run_format
from distdispatch.training.hooks import monitors
from tests.toys import assert_identical, dataset, heads, weights_of
from tests.training.runs import HELD_OUT, Crash, crash_at, logged, loss_of, one_head, run_of


def scripted(directory, scores, patience=None, **options):
    """A run whose validation at step 2n has the n-th score."""

    def score(_):
        return scores[trainer.step // 2 - 1]

    validation = dd.Validation(HELD_OUT, every=2, monitor=score, mode="max", patience=patience)
    trainer, models = run_of(directory, one_head, validation=validation, **options)
    return trainer, models


@pytest.mark.slow
def test_validation_has_its_own_cadence_and_changes_no_training(mode, tmp_path):
    validation = dd.Validation({"a": HELD_OUT}, every=3, monitor="a/loss")
    trainer, models = run_of(tmp_path, validation=validation, steps_per_loop=4, **mode)
    seen = {}

    def note(report):
        seen[report.step] = (
            report.evaluation and report.evaluation["a"]["loss"],
            loss_of(models["a"]),
        )

    report = trainer.train(10, callbacks=[note])
    validated = {step: found for step, (found, _) in seen.items() if found}
    assert list(seen) == [3, 4, 6, 8, 9, 10] and report.evaluation is None
    assert validated == pytest.approx({step: seen[step][1] for step in (3, 6, 9)}, rel=1e-5)
    step = min(validated, key=validated.get)
    assert report.best == {"step": step, "monitor": "a/loss", "value": validated[step]}
    assert [line["step"] for line in logged(tmp_path) if "evaluation" in line] == [3, 6, 9]
    plain, expected = run_of(**mode)
    plain.train(10)
    assert_identical(weights_of(models), weights_of(expected))


@pytest.mark.parametrize("is_saved", [True, False])
def test_the_best_is_never_a_nan_and_can_be_restored(is_saved, tmp_path):
    trainer, models = scripted(tmp_path if is_saved else None, [math.nan, 1, 3, math.nan, 3, 9], 2)
    with pytest.raises(RuntimeError, match="no best weights yet"):
        trainer.restore_best()
    weights = {}
    report = trainer.train(99, callbacks=[lambda r: weights.update({r.step: weights_of(models)})])
    assert report.step == 10 and trainer.restore_best() == report.best and report.best["step"] == 6
    assert_identical(weights_of(models), weights[6])
    if is_saved:
        fresh = one_head()
        dd.load_into(fresh["a"], tmp_path / "best")
        assert_identical(weights_of(fresh), weights[6])


def test_a_run_stopped_anywhere_stops_early_at_the_same_step_and_stays_stopped(tmp_path, caplog):
    scores = [1, 2, 0, 0, 0, 5, 0, 0, 0, 0]
    for until in (3, 6, 99, 99):
        report = scripted(tmp_path, scores, 3)[0].train(until)
    assert (report.step, report.best["step"]) == (
        10,
        4,
    ) and "stopped early at step 10" in caplog.text
    assert [line["step"] for line in logged(tmp_path) if "evaluation" in line] == [2, 4, 6, 8, 10]
    report = scripted(tmp_path, scores, 4)[0].train(99)
    assert (report.step, report.best["step"]) == (20, 12)


def test_a_kill_takes_the_best_back_to_that_of_the_checkpoint(tmp_path, no_rescue):
    def bests():
        return list(map(run_format.step_of, run_format.list_checkpoints(tmp_path / "best")))

    trainer, models = scripted(tmp_path, [1, 2, 3, 4], checkpoint_every=5)
    trainer.train(4)
    expected = weights_of(models)
    with pytest.raises(Crash):
        trainer.train(9, callbacks=[crash_at(8)])
    assert bests() == [8, 4]
    trainer, models = scripted(tmp_path, [1, 2, 0, 0], checkpoint_every=5)
    assert trainer.train(8).best["step"] == 4 and bests() == [4]
    trainer.restore_best()
    assert_identical(weights_of(models), expected)
    with pytest.raises(ValueError, match="no run itself"):
        run_of(tmp_path / "best")
    shutil.rmtree(tmp_path / "best")
    with pytest.raises(FileNotFoundError, match="have been removed"):
        trainer.restore_best()


def test_a_full_disk_keeps_the_earlier_best_and_the_validation_pending(tmp_path, monkeypatch):
    def fill_disk(arrays):
        yield next(iter(arrays))
        raise OSError(errno.ENOSPC, "No space left on device")

    def write(path, manifest, arrays, write=run_format.write_checkpoint):
        write(path, manifest, fill_disk(arrays) if "best" in manifest else arrays)

    trainer, models = scripted(tmp_path, [1, 2])
    trainer.train(2)
    expected, fresh = weights_of(models), one_head()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(run_format, "write_checkpoint", write)
        trainer.train(4)
    assert len(list(tmp_path.glob("best/checkpoints/*"))) == 1
    dd.load_into(fresh["a"], tmp_path / "best")
    assert_identical(weights_of(fresh), expected)
    assert scripted(tmp_path, [1, 2])[0].train(4).best["step"] == 4


def cut_short(best):
    for path in best.glob("checkpoints/*"):
        path.write_bytes(path.read_bytes()[:500])


@pytest.mark.parametrize(
    "damage, best_step",
    [
        (lambda best: (best / "run.json").write_text(""), 2),
        pytest.param(lambda best: (best / "run.json").unlink(), 2, marks=pytest.mark.slow),
        (cut_short, 6),
        pytest.param(shutil.rmtree, 6, marks=pytest.mark.slow),
    ],
)
def test_a_damaged_best_costs_no_run_and_is_not_reported(damage, best_step, tmp_path):
    scores = [5, 1, 4, 3, 9]
    scripted(tmp_path, scores)[0].train(4)
    damage(tmp_path / "best")
    trainer, _ = scripted(tmp_path, scores)
    assert (trainer.train(4).best is None) == (best_step > 4)
    assert trainer.train(8).best == trainer.restore_best()
    assert trainer.restore_best()["step"] == best_step and trainer.train(10).best["step"] == 10


class Augmented:
    def __init__(self, labels):
        self.labels = labels

    def __iter__(self):
        yield HELD_OUT[0][0] + np.random.default_rng().random(3, "float32"), self.labels


def test_a_best_stands_on_the_same_rows_and_falls_on_others(tmp_path, caplog):
    def best_on(data):
        validation = dd.Validation(data, every=2)
        trainer, _ = run_of(tmp_path, one_head, validation=validation)
        return trainer.train(2).best

    x, y = HELD_OUT[0]
    assert best_on(HELD_OUT) == best_on([(x[4:], y[4:]), (x[3::-1], y[3::-1])]) is not None
    assert best_on(Augmented(y)) is not None and "afresh" not in caplog.text
    assert best_on([(x, y[::-1])]) is None and "validation data has changed" in caplog.text
    assert best_on(Augmented(y + 1)) is None


def test_a_misspelt_monitor_loses_neither_the_steps_nor_the_validation(tmp_path):
    def run(monitor):
        validation = dd.Validation(HELD_OUT, every=3, monitor=monitor)
        return run_of(tmp_path, one_head, validation=validation)[0].train(4)

    with pytest.raises(ValueError, match=r"'a/los' names nothing. Choose from 'a/loss'"):
        run("a/los")
    assert run("a/loss").best["step"] == 3
    assert [line["step"] for line in logged(tmp_path)] == [3, 4]


@pytest.mark.parametrize(
    "data, options, message",
    [
        (HELD_OUT, {"every": 0}, "every must be"),
        (HELD_OUT, {"every": 1, "mode": "maximum"}, "Did you mean 'max'"),
        (HELD_OUT, {"every": 1, "monitor": len}, "needs mode"),
        (iter(HELD_OUT), {"every": 1}, "only once"),
        ({"c": HELD_OUT}, {"every": 1}, "'c', which is not an entry"),
        (dataset().repeat(), {"every": 1}, "never ends"),
    ],
)
def test_a_wrong_validation_fails_before_the_first_step(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dd.Trainer(heads(), dataset(), validation=dd.Validation(data, **options))


def test_the_direction_of_every_keras_metric_is_known_or_asked_for():
    rising = [
        "Accuracy",
        "AUC",
        "F1Score",
        "FBetaScore",
        "Precision",
        "Recall",
        "R2Score",
        "CosineSimilarity",
    ]
    rising += ["SparseCategoricalAccuracy", "TopKCategoricalAccuracy", "BinaryIoU", "TruePositives"]
    falling = ["MeanAbsoluteError", "RootMeanSquaredError", "KLDivergence", "Hinge", "Poisson"]
    falling += ["BinaryCrossentropy", "LogCoshError", "FalseNegatives"]
    for mode, kinds in (("max", rising), ("min", falling)):
        for kind in kinds:
            assert (
                monitors.direction(f"loss_and_accuracy/{getattr(keras.metrics, kind)().name}")
                == mode
            )
    with pytest.raises(ValueError, match="whether more is better"):
        monitors.direction("a/bias")


def test_at_end_validates_the_last_step_once_and_no_step_that_was_stopped_at(tmp_path):
    def train(stop_at):
        validation = dd.Validation(HELD_OUT, every=4, at_end=True)
        trainer, _ = run_of(tmp_path, one_head, validation=validation, steps_per_loop=1)
        return trainer.train(6, callbacks=[lambda r: r.step == stop_at and trainer.request_stop()])

    assert [train(stop_at).step for stop_at in (3, None, None)] == [3, 6, 6]
    assert [line["step"] for line in logged(tmp_path) if "evaluation" in line] == [4, 6]
