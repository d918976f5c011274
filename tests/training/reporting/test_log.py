import json
import math
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distdispatch as dd
from distdispatch.training.reporting.log import History, read_lines
from tests.processes import ROOT
from tests.training.runs import one_head, run_of

FIGURES = {
    "evaluation": {"a/b": {"accuracy": 0.75, "f1": [0.5, 1.0]}},
    "best": {"step": 20, "monitor": "a/b/accuracy", "value": 0.75},
    "epochs": {"a/b": 2.5},
    "learning_rates": {"a/b": {"trunk": 0.125, "heads": 0.5}, "c": 0.25},
    "gradient_norms": {"a/b": 3.0},
    "cosines": {"a/b": {"c": -0.5}, "c": {"a/b": -0.5}},
    "seconds": {"c": {"step": 0.5, "input": 0.25}},
}


def add(history, step, **figures):
    metrics = {"a/b": {"loss": 1 / step}, "c": {"loss": math.nan}}
    report = dd.Report(step, {"a/b": 3 * step, "c": step}, metrics, **figures)
    history.add(report, {"a/b": 2.0 * step, "c": 2.0 * step}, 7.0)


def test_a_log_of_version_1_goes_on_with_every_figure_of_the_report(tmp_path):
    old = shutil.copy(ROOT / "tests/samples/run-v1/metrics.jsonl", tmp_path)
    history = History(tmp_path)
    history.rewind(10)
    add(history, 20, **FIGURES)
    add(history, 30)
    first, full, plain = read_lines(tmp_path)
    assert first["counts"] == {"a": 6, "b": 4} and full.items() >= FIGURES.items()
    assert not plain.keys() & FIGURES.keys() and plain["planned_counts"] == {"a/b": 60, "c": 60}
    with open(old) as file:
        strict = [json.loads(line, parse_constant=pytest.fail) for line in file]
    assert strict[-1]["metrics"]["c"] == {"loss": None}


def test_tensorboard_gets_each_scalar_and_forgets_the_steps_that_a_resume_repeats(tmp_path):
    for start, steps in [(0, [10, 20, 30]), (10, [20])]:
        history = History(tmp_path)
        history.rewind(start)
        for step in steps:
            add(history, step, **FIGURES)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = {
        "a%2Fb/share/actual": 0.75,
        "a%2Fb/share/planned": 0.5,
        "a%2Fb/validation/accuracy": 0.75,
        "a%2Fb/data/epochs": 2.5,
        "a%2Fb/update/learning_rate/trunk": 0.125,
        "a%2Fb/update/gradient_norm": 3,
        "c/update/learning_rate": 0.25,
        "c/update/mean_cosine": -0.5,
        "c/cosine/a%2Fb": -0.5,
        "c/seconds/step": 0.5,
        "c/seconds/input": 0.25,
    }
    for tag, value in expected.items():
        assert [(e.step, e.value) for e in board.Scalars(tag)] == [(10, value), (20, value)]
    assert [line["step"] for line in read_lines(tmp_path)] == [10, 20]


@pytest.mark.parametrize(
    "edit",
    [
        {"evaluation": None},
        {"best": {"step": 1}},
        {"metrics": {"m": 1.0}},
        {"metrics": {"m": {"loss": [1.0]}}},
        {"counts": {"m": "1"}},
        {"step": 10**400},
        {"time": 1e300},
        {"cosines": {"m": []}},
    ],
)
def test_a_line_of_another_shape_is_left_out(edit, tmp_path, caplog):
    line = {"step": 1, "steps_per_second": 1.0, "counts": {"m": 1}, "metrics": {"m": {"loss": 1.0}}}
    texts = [json.dumps(line | edit), json.dumps(line), "[" * 100_000, ""]
    (tmp_path / "metrics.jsonl").write_text("\n".join(texts))
    assert list(read_lines(tmp_path)) == [line] and "Left out 2" in caplog.text


@pytest.mark.parametrize("pattern", ["metrics.jsonl", "tensorboard/*"])
def test_a_full_disk_names_the_file_and_a_resume_logs_each_step_once(pattern, tmp_path):
    def fill_disk(report):
        [path] = files[:] = list(tmp_path.glob(pattern))
        path.rename(tmp_path / "kept")
        path.symlink_to("/dev/full")

    files = []
    with pytest.raises(OSError, match="No space") as failure:
        run_of(tmp_path, one_head, steps_per_loop=2)[0].train(6, callbacks=[fill_disk])
    assert str(files[0]) in str(failure.value)
    (tmp_path / "kept").replace(files[0])
    run_of(tmp_path, one_head, steps_per_loop=2)[0].train(6)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [line["step"] for line in read_lines(tmp_path)] == [2, 4, 6]
    assert [event.step for event in board.Scalars("a/loss")] == [2, 4, 6]
