"""The stand-in and its runner can see what the other GPU tests rely on them to see."""

import os
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import counted, on_null_gpus, run_on_null_gpus


def fail():
    assert len(tf.config.list_physical_devices("GPU")) == 2


@pytest.mark.parametrize(
    ("case", "seconds", "message"),
    [
        (fail, 60, r"raised(.|\n)*AssertionError"),
        (lambda: threading.Event().wait(), 0.2, r"hung(.|\n)*in wait"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 60, "crashed"),
    ],
    ids=["error", "hang", "crash"],
)
def test_a_case_that_goes_wrong_fails(case, seconds, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        run_on_null_gpus(3, case, seconds=seconds)


@on_null_gpus(3)
def test_copies_kernels_and_memory_are_counted_by_gpu():
    with tf.device("CPU:0"):
        x = tf.constant(np.ones(1024, "float32"))
    with counted() as counts:
        with tf.device("GPU:1"):
            first = tf.identity(x)
        with tf.device("GPU:2"):
            second = tf.identity(first)
            tf.square(second)
        assert second.numpy().sum() == 1024
    assert counts.written_bytes[:3].tolist() == [0, 4096, 0]
    assert counts.peer_bytes[:3].tolist() == counts.read_bytes[:3].tolist() == [0, 0, 4096]
    assert counts.launches[:3].tolist() == [0, 0, 1]
    assert counts.peak_bytes[2] >= 2 * 4096


@on_null_gpus(2)
def test_nccl_really_sums():
    strategy = dd.mirrored_strategy()

    def total():
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.constant([1.0, 2.0]))

    with counted() as counts:
        sums = tf.function(lambda: strategy.run(total))().values
        assert [value.numpy().tolist() for value in sums] == [[2, 4], [2, 4]]
    assert counts.sums[:2].tolist() == [1, 1]
