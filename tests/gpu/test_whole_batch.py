"""Losses on the whole batch, and the check of a job, on GPUs. CPUs test their values."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import command_on_null_gpus, counted, on_null_gpus, slow_cases
from tests.gpu.replicas import counts_of_a_step
from tests.toys import arrays, built, dataset, heads


def gathered(x):
    return tf.distribute.get_replica_context().all_gather(x, axis=0)


@pytest.mark.parametrize(
    ("engine", "jit_compile"),
    [("graph", False), *slow_cases(("py_function", False), ("graph", True))],
)
@on_null_gpus(4, seconds=90)
def test_a_compiled_loss_gathers_over_nccl_and_reads_once_a_step(engine, jit_compile):
    models = built(dd.mirrored_strategy(["GPU:2", "GPU:3"]), heads, names="a", loss="dice")
    with tf.device("CPU:0"):
        data, with_empty_shards = dataset(batch=6), dataset()
    with counted() as in_all:
        trainer = dd.Trainer(models, data, engine=engine, jit_compile=jit_compile)
        each = counts_of_a_step(trainer)
        assert "loss" in trainer.evaluate(with_empty_shards)["a"]
    assert each["sums"][2] == each["sums"][3] >= 3 and not in_all.int32_sums.any()
    assert each["reads"].sum() == 1 and not each["peer_copies"].any()
    assert not in_all.allocations[:2].any()


@pytest.mark.slow
@pytest.mark.parametrize("join", [dd.whole_batch, *slow_cases(gathered)])
@on_null_gpus(3, seconds=60)
def test_every_gpu_gets_all_rows_of_every_dtype(join):
    seen = []

    def loss(batch):
        x, y = batch
        scores = join(model(x))
        others = [join(tf.cast(y, dtype)) for dtype in ("int32", "bfloat16", "bool", "float64")]
        tf.numpy_function(lambda *whole: seen.append(list(map(len, whole))), [scores, *others], [])
        return tf.reduce_logsumexp(scores)

    with dd.mirrored_strategy().scope():
        model = heads(names="a")["a"]
        objective = dd.Objective(loss, trains=model, optimizer=keras.optimizers.SGD())
    with counted() as counts:
        dd.Trainer({"a": objective}, [arrays(rows=7), arrays(rows=1)]).train(2)
    np.testing.assert_array_equal(seen, [[7] * 5] * 3 + [[1] * 5] * 3)
    assert not counts.int32_sums.any()


@pytest.mark.slow
def test_check_runs_on_the_gpus_that_it_is_given():
    found, counts = command_on_null_gpus(4, "check", "contrastive", "--devices=GPU:2,GPU:3")
    assert found["devices"] == ["GPU:2", "GPU:3"] and list(found["entries"]) == ["halves"]
    assert counts.launches[2:4].all() and not counts.allocations[:2].any()
