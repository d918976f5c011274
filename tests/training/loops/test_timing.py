"""Times are tested on given clocks, and on real steps only by what a sleep makes certain."""

import time
import types

import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.training.loops.timing import SlowSources, StepClock
from tests.processes import python
from tests.toys import arrays, dataset, heads
from tests.training.runs import logged

PAUSE = 0.05


class Source(types.SimpleNamespace):
    __hash__ = object.__hash__


def busy(x):
    """Takes time without Python code, which would keep a source out of the graph."""
    square = tf.fill([600, 600], x[0, 0])
    return tf.tanh(tf.reduce_max(square @ square))


def test_only_the_part_of_a_read_that_outlasts_the_step_before_is_a_wait():
    clock = StepClock()
    clock.timings([0], [0, 0], end=10)
    assert clock.timings([0], [11, 13], end=20) == [(0, 8, 2)]
    assert clock.timings([1], [12, 15], end=24) == [(1, 4, 0)]  # Read while the last step ran.
    assert clock.timings([0, 1], [21, 25, 28], end=34) == [(0, 3, 1), (1, 3, 3)]


def test_a_source_is_named_once_when_it_has_taken_a_third_of_the_time(caplog):
    shared, own = Source(label="Shared", may_block=False), Source(label="Own", may_block=True)
    sources = SlowSources({0: shared, 1: shared, 2: own})
    sources.add([(2, 0.0, 0.1)])
    sources.add([(0, 2.9, 1.0), (1, 1.0, 1.0), (2, 1.0, None)])
    assert not caplog.records
    for _ in range(2):
        sources.add([(1, 0.0, 3.0)])
    [line] = caplog.messages
    assert line.startswith("Shared keeps the devices waiting for 50%") and "prefetch" in line


@pytest.mark.parametrize("picks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_entry_has_its_own_wait_and_no_time_for_its_first_step(picks, tmp_path, caplog):
    def slowly():
        while True:
            time.sleep(PAUSE)
            yield arrays()

    data, reports = {"a": slowly(), "b": dataset()}, []
    options = {"policy": dd.policies.cycle(), "picks_per_step": picks, "directory": tmp_path}
    trainer = dd.Trainer(heads(), data, **options)
    assert trainer.train(2 // picks).seconds == {}
    report = trainer.train(trainer.step + 32 // picks, callbacks=[reports.append])
    # A Python source is read one step ahead, so that the step hides a part of the sleep.
    assert sum(map(sum, (s.values() for s in report.seconds.values()))) > PAUSE * 0.8
    assert report.seconds["a"]["input"] > report.seconds["b"]["input"]
    assert logged(tmp_path)[-1]["seconds"] == report.seconds == reports[-1].seconds
    assert "The source of 'b'" not in caplog.text


@pytest.mark.slow
def test_the_graph_engine_times_each_entry_inside_the_graph():
    data = {"a": dataset().map(lambda x, y: (x + 0 * busy(x), y)), "b": dataset()}
    trainer = dd.Trainer(heads(), data, policy=dd.policies.cycle(), engine="graph")
    assert trainer.train(2).seconds == {}
    began = time.perf_counter()
    a, b = trainer.train(42).seconds.values()
    assert 0 < 20 * sum([*a.values(), *b.values()]) < time.perf_counter() - began
    assert a["input"] > b["input"] and min(a["step"], b["step"]) > 0


@pytest.mark.slow
def test_the_graph_engine_goes_on_without_its_clock_once_ops_are_deterministic():
    program = """
import tensorflow as tf, distdispatch as dd
from tests.toys import dataset, heads
trainer = dd.Trainer(heads(names="a"), dataset(), engine="graph")
assert list(trainer.train(3).seconds["a"]) == ["step", "input"]
tf.config.experimental.enable_op_determinism()
trainer.train(4)
assert list(trainer.train(8).seconds["a"]) == ["step"]
"""
    python("-c", program)
