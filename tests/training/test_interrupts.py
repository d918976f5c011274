import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.toys import heads
from tests.training.runs import HELD_OUT, X, Y, logged, one_head, run_of


def test_training_again_after_two_ctrl_c_does_each_step_once(tmp_path):
    class Pressing(keras.layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(press, [x], x.dtype), x.shape) * 0 + x

    def press(x):
        calls.append(x)
        for _ in range(2 if len(calls) == 2 else 0):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.4)
        return x

    calls, models = [], heads(names="a", middle=lambda: [Pressing()])
    trainer = dd.Trainer(models, [(X, Y)], directory=tmp_path, steps_per_loop=2)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(6)
    assert trainer.step < 2
    assert trainer.train(6).counts == {"a": 6} and models["a"].optimizer.iterations.numpy() == 6
    assert [line["step"] for line in logged(tmp_path)] == [2, 4, 6]


def test_a_second_call_of_train_is_refused_and_does_not_disturb_the_first():
    def again(_):
        with pytest.raises(RuntimeError, match="already training"):
            trainer.train(9)
        with pytest.raises(RuntimeError, match="already training"), ThreadPoolExecutor() as pool:
            pool.submit(trainer.train, 9).result()

    trainer, models = run_of(None, one_head, steps_per_loop=2)
    assert trainer.train(4, callbacks=[again]).step == models["a"].optimizer.iterations.numpy() == 4


@pytest.mark.parametrize("validates", [False, True])
def test_sigterm_saves_though_a_source_is_blocked(validates, tmp_path):
    class Blocking:
        def __iter__(self):
            yield from [(X, Y)] * 3
            while trainer.step < 3:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
            waits.append(released.wait(20))

    def trainer_of(training, held_out):
        validation = dd.Validation(held_out, every=3) if validates else None
        return dd.Trainer(
            one_head(), training, directory=tmp_path, validation=validation, steps_per_loop=1
        )

    released, waits = threading.Event(), []
    trainer = trainer_of([(X, Y)] if validates else Blocking(), Blocking())
    with pytest.raises(SystemExit):
        trainer.train(99)
    assert not waits
    released.set()
    report = trainer_of([(X, Y)], HELD_OUT).train(3)
    assert logged(tmp_path)[-1]["step"] == 3 and bool(report.evaluation) == validates


def test_sigterm_ends_the_graph_engines_wait_for_a_first_batch(tmp_path):
    def blocked():
        os.kill(os.getpid(), signal.SIGTERM)
        waits.append(released.wait(20))
        yield X, Y

    released, waits = threading.Event(), []
    with pytest.raises(SystemExit):
        dd.Trainer(one_head(), blocked(), directory=tmp_path, engine="graph").train(9)
    assert not waits
    released.set()


def test_an_entry_that_fails_at_its_first_trace_loses_no_steps(tmp_path):
    def trainer_of(width):
        data = {"a": [(X, Y)], "b": [(X[:, :width], Y)]}
        return dd.Trainer(heads(), data, policy=dd.policies.cycle(), directory=tmp_path)

    with pytest.raises(ValueError):
        trainer_of(2).train(5)
    assert trainer_of(3).step == 1
