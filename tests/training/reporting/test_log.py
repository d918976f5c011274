import gc
import json
import math
import shutil
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distdispatch as dd
from distdispatch.training.reporting.log import History, read_lines
from tests.processes import ROOT

FIGURES = {
    "evaluation": {"a/b": {"accuracy": 0.75, "f1": [0.5, 1.0]}},
    "best": {"step": 20, "monitor": "a/b/accuracy", "value": 0.75},
    "epochs": {"a/b": 2.5},
    "learning_rates": {"a/b": {"trunk": 0.125, "heads": 0.5}, "c": 0.25},
    "gradient_norms": {"a/b": 3.0},
    "cosines": {"a/b": {"c": -0.5}, "c": {"a/b": -0.5}},
}


def add(history, step, **figures):
    metrics = {"a/b": {"loss": 1 / step}, "c": {"loss": math.nan}}
    report = dd.Report(step, {"a/b": 3 * step, "c": step}, metrics, **figures)
    history.add(report, {"a/b": 2.0 * step, "c": 2.0 * step}, 7.0)


def test_a_log_of_the_first_release_goes_on_with_every_figure_of_the_report(tmp_path):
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
    }
    for tag, value in expected.items():
        assert [(e.step, e.value) for e in board.Scalars(tag)] == [(10, value), (20, value)]
    assert [line["step"] for line in read_lines(tmp_path)] == [10, 20]


def test_a_forgotten_log_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    History(tmp_path).rewind(0)
    gc.collect()
    assert set(threading.enumerate()) <= before
