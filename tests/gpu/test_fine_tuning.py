"""Null GPUs copy values and compute none, so these tests follow the weights by their copies."""

import keras
import numpy as np
import pytest

import distdispatch as dd
from tests.gpu.cases import command_on_null_gpus, counted, on_null_gpus
from tests.toys import heads
from tests.training.runs import HELD_OUT, logged, run_of


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["py_function", pytest.param("graph", marks=pytest.mark.slow)])
@on_null_gpus(3)
def test_the_best_and_a_resume_reach_every_gpu_of_the_job_and_no_other(engine, tmp_path):
    def kernels(models):
        return [copy.numpy() for copy in models["a"].get_layer("head_a").kernel.value.values]

    def mark(epoch, _):
        for copy in models["a"].get_layer("head_a").kernel.value.values:
            copy.assign(np.full((4, 1), 10 + epoch, "f"))

    def score(_):
        mark(trainer.step // 2 - 1, None)
        return trainer.step

    strategy = dd.mirrored_strategy(["GPU:1", "GPU:2"])
    validation = dd.Validation(HELD_OUT, every=2, monitor=score, mode="min", patience=2)
    options = {"strategy": strategy, "validation": validation, "engine": engine}
    trainer, models = run_of(tmp_path, **options)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.5**epoch)
    report = trainer.train(epochs=9, callbacks=[scheduler])
    assert (report.step, report.learning_rates["b"]) == (6, 0.25)
    with strategy.scope():
        models = heads()
    with counted() as counts:
        trainer = dd.Trainer(models, HELD_OUT, directory=tmp_path, **options)
        np.testing.assert_array_equal(kernels(models), np.full((2, 4, 1), 12))
        trainer.restore_best()
        np.testing.assert_array_equal(kernels(models), np.full((2, 4, 1), 10))
    assert counts.written_bytes[0] == 0


@pytest.mark.slow
def test_the_launcher_validates_stops_early_and_starts_from_the_best(tmp_path):
    def run(name, *flags):
        flags = "--devices=GPU:1,GPU:2", f"--run_dir={tmp_path / name}", *flags
        report, counts = command_on_null_gpus(3, "run", "digits", *flags)
        assert counts.launches[1:3].all() and not counts.allocations[0]
        return report["step"]

    # Every loss is the same here, so the first validation stays the best.
    assert run("first", "--epochs=3", "--eval_every=2", "--patience=2") == 6
    assert logged(tmp_path / "first")[-1]["best"]["step"] == 2
    assert run("second", "--steps=2", f"--init_from={tmp_path / 'first/best'}") == 2
