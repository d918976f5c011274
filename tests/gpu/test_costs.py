"""Step times and profiles where a step is launched before the last one has ended."""

import time

import pytest
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import counted, on_null_gpus
from tests.toys import built, dataset, heads
from tests.training.loops.test_profiling import profiled_steps


def trainer_on_gpus(**options):
    models = built(dd.mirrored_strategy(["GPU:1", "GPU:2"]), heads)
    with tf.device("CPU:0"):
        data = dataset(batch=11)
    return dd.Trainer(models, data, policy=dd.policies.cycle(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["py_function", "graph"])
@on_null_gpus(3)
def test_steps_are_timed_without_a_further_read_and_are_named_in_a_profile(engine, tmp_path):
    def reads_until(step):
        with counted() as counts:
            began, steps = time.perf_counter(), step - trainer.step
            a, b = trainer.train(step).seconds.values()
        assert min(a["step"], b["step"]) > 0 and min(a["input"], b["input"]) >= 0
        # Steps that overlap must not both count the time that they share.
        assert steps / 2 * sum([*a.values(), *b.values()]) < time.perf_counter() - began
        assert not counts.allocations[0]
        return counts.reads.sum()

    trainer = trainer_on_gpus(engine=engine, directory=tmp_path, profile=(2, 4))
    assert trainer.train(2).seconds == {}
    trainer.train(6)
    assert profiled_steps(tmp_path) == [(2, "train a"), (3, "train b"), (4, "train a")]
    ten_steps = reads_until(16)
    assert reads_until(46) - ten_steps == 20  # Each step's outcome.
