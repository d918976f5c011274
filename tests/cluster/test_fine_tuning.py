"""Workers validate, stop and resume alike, and only the chief writes."""

import functools

import keras
import pytest

import distdispatch as dd
from tests.processes import isolated
from tests.toys import assert_close, heads, strategy_of, weights_of
from tests.training.runs import HELD_OUT, run_of


def fine_tune(strategy, folder, engine):
    worker = strategy.cluster_resolver.task_id if strategy.cluster_resolver else 0
    own = folder / f"worker-{worker}"
    own.mkdir(parents=True)

    def score(_):
        """Other workers see progress for ever, and must stop with the chief all the same."""
        return trainer.step if worker else -abs(trainer.step - 4)

    validation = dd.Validation(HELD_OUT, every=2, monitor=score, mode="max", patience=2)
    for end in ({"until_step": 5}, {"epochs": 9}):
        build = functools.partial(heads, metrics=["mae"])
        trainer, models = run_of(
            folder / "run", build, strategy, validation=validation, engine=engine
        )
        callbacks = [
            keras.callbacks.ReduceLROnPlateau("val_a/mae", 0.5, 1, min_delta=9),
            keras.callbacks.ModelCheckpoint(own / "last.weights.h5", save_weights_only=True),
            keras.callbacks.CSVLogger(own / "log.csv"),
        ]
        report = trainer.train(**end, callbacks=callbacks)
    trainer.restore_best()
    _, started = run_of(None, heads, strategy, init_from=folder / "run/best")
    files = sorted(path.name for path in own.iterdir())
    return report, weights_of(models), weights_of(started), files


@isolated
def on_workers(folder, engine):
    work = functools.partial(fine_tune, folder=folder, engine=engine)
    return dd.testing.run_workers(work, 2, timeout=150)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["py_function", "graph"])
def test_workers_reach_the_chiefs_decisions_and_only_it_writes(engine, tmp_path):
    _, expected, _, _ = fine_tune(strategy_of(2), tmp_path / "local", engine)
    workers = on_workers(tmp_path / "cluster", engine)
    for report, best, started, _ in workers:
        assert (report.step, report.best["step"]) == (8, 4)
        assert report.learning_rates["a"] == pytest.approx(0.01 / 8)
        assert_close(best, expected)
        assert_close(started, expected)
    assert [files for *_, files in workers] == [["last.weights.h5", "log.csv"], []]
