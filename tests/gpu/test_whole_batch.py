"""Losses on the whole batch, and the check of a job, on GPUs. CPUs test their values."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.step.context import Context
from tests.gpu.cases import command_on_null_gpus, counted, on_null_gpus, slow_cases
from tests.gpu.replicas import counts_of_a_step
from tests.toys import arrays, built, dataset, heads

DTYPES = ("int32", "bfloat16", "bool", "float64")
LABELS = ([3, 0, 1, 4, 0, 5, 9], [2])  # One row leaves two shards empty.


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


def running_sums(join, strategy, labels):
    """Returns what a loss finds that needs all labels in their order, in each dtype."""

    def loss(batch):
        x, y = batch
        wholes = {dtype: tf.cast(join(tf.cast(y, dtype)), tf.float32) for dtype in DTYPES}
        found = {dtype: tf.reduce_sum(tf.cumsum(whole)) for dtype, whole in wholes.items()}
        return {"loss": tf.reduce_logsumexp(join(model(x))), **found}

    with strategy.scope():
        model = heads(names="a")["a"]
        objective = dd.Objective(loss, trains=model, optimizer=keras.optimizers.SGD())
    batch = arrays(rows=len(labels))[0], np.array(labels)
    return dd.Trainer({"a": objective}, [batch]).train(1).metrics["a"]


@pytest.mark.slow
@pytest.mark.parametrize("join", [dd.whole_batch, gathered])
@on_null_gpus(3, seconds=60)
def test_every_gpu_gets_all_rows_of_every_dtype(join):
    for labels in LABELS:
        with counted() as counts, mock.patch.object(Context, "warn_once") as warn_of_uncut:
            running_sums(join, dd.mirrored_strategy(), labels)
        assert counts.sums[0] == counts.sums[1] == counts.sums[2] > 1
        assert not counts.int32_sums.any() and not warn_of_uncut.called


@pytest.mark.slow
@pytest.mark.parametrize("labels", LABELS)
def test_the_all_reduces_that_gpus_use_keep_every_dtypes_values(labels, with_collectives):
    found = running_sums(dd.whole_batch, dd.mirrored_strategy(3), labels)
    for dtype in DTYPES:
        assert found[dtype] == np.cumsum(np.array(labels).astype(dtype), dtype=float).sum()


@pytest.mark.slow
def test_check_runs_on_the_gpus_that_it_is_given():
    found, counts = command_on_null_gpus(4, "check", "contrastive", "--devices=GPU:2,GPU:3")
    assert found["devices"] == ["GPU:2", "GPU:3"] and list(found["entries"]) == ["halves"]
    assert counts.launches[2:4].all() and not counts.allocations[:2].any()
