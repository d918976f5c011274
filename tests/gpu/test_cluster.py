"""Two worker processes, each with two GPUs of its own."""

import functools
import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.cluster import scenarios
from tests.gpu.cases import counted, on_null_gpus, python_on_null_gpus, run_on_null_gpus
from tests.gpu.replicas import seen_by_each_replica
from tests.toys import arrays, built, dataset, heads

pytestmark = pytest.mark.slow
ROWS = np.arange(14).reshape(7, 2)
DTYPES = ("float32", "bfloat16", "int32", "uint8")


def dispatching(strategy):
    found = []
    for engine in ("py_function", "graph"):
        options = {"strategy": strategy, "engine": engine}
        rows = dd.Dispatcher({"f": tf.identity}, **options)
        total = dd.Dispatcher({"f": lambda x: tf.reshape(x, [-1])}, combine="sum", **options)
        for x in map(ROWS.astype, DTYPES):
            found.append((rows(x).value.numpy(), total(x[:4]).value.numpy()))
    return found


def training(strategy, folder):
    def shard(context):
        rows = tf.data.Dataset.from_tensor_slices(arrays(rows=23))
        return rows.shard(context.num_input_pipelines, context.input_pipeline_id).batch(4)

    steps = []
    with counted() as counts:
        for engine, data in [("py_function", dataset()), ("graph", dataset()), ("graph", shard)]:
            for stop in (3, 6):
                directory = folder / f"{engine}-{callable(data)}"
                models = built(strategy, heads, names="a", metrics=["mae"])
                trainer = dd.Trainer(models, data, engine=engine, directory=directory)
                steps.append((trainer.step, trainer.train(stop).step))
            trainer.evaluate(data)
    return steps, counts


def on_workers(function, **arguments):
    task = functools.partial(function, **arguments)
    return run_on_null_gpus(4, lambda: dd.testing.run_workers(task, timeout=90))


def test_the_dispatcher_joins_and_sums_every_dtype():
    for worker in on_workers(dispatching):
        for (rows, total), dtype in zip(worker, DTYPES * 2, strict=True):
            np.testing.assert_array_equal(rows, ROWS.astype(dtype), strict=True)
            np.testing.assert_array_equal(total, ROWS[:4].sum(0).astype(dtype), strict=True)


def test_training_sums_with_nccl_and_never_in_int32_and_resumes(tmp_path):
    for steps, counts in on_workers(training, folder=tmp_path):
        assert steps == [(0, 3), (3, 6)] * 3
        assert counts.sums[:2].min() >= 18 and not counts.int32_sums.any()


def meeting(strategy):
    with counted() as counts:
        scenarios.whole_batch(strategy)
        scenarios.state_after_draws_and_statistics(strategy)
        scenarios.sparse_table(strategy)
    return seen_by_each_replica(strategy), counts


def test_replicas_meet_for_the_whole_batch_and_each_has_its_own_rows():
    for worker, (seen, counts) in enumerate(on_workers(meeting)):
        assert seen == [(10 + slot, [2 * worker + slot]) for slot in (0, 1)]
        assert counts.sums[:2].all() and not counts.int32_sums.any()


@pytest.mark.parametrize(("gpus", "kind", "replicas"), [(4, "GPU", 4), (1, "CPU", 2)])
def test_local_workers_run_on_one_kind_of_device(gpus, kind, replicas):
    flags = ["digits", "--steps=5", "--local_workers=2", "--json"]
    done = python_on_null_gpus(gpus, "-m", "distdispatch", "run", *flags, timeout=120)
    devices = json.loads(done.stdout)["devices"]
    assert len(set(devices)) == replicas and all(kind in device for device in devices)
    assert ("all run on CPUs" in done.stderr) == (kind == "CPU")


def join_with_the_second_worker_on_its_cpu():
    if os.environ["DISTDISPATCH_LOCAL_WORKER"] == "1":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dd.cluster_strategy(timeout=30)


@on_null_gpus(2)
def test_workers_with_different_devices_are_told_so():
    with pytest.raises(ValueError, match="GPUs: the chief has 1 and worker 1 has 0"):
        dd.testing.run_workers(join_with_the_second_worker_on_its_cpu, timeout=60)


@on_null_gpus(2)
def test_int64_is_joined_on_the_gpus_without_a_trip_to_the_host():
    strategy, rows = dd.mirrored_strategy(), 10_000

    def loss(ids):
        return scale * tf.cast(dd.whole_batch(ids + 1), tf.float32)

    with strategy.scope():
        scale = tf.Variable(1.0)
        objective = dd.Objective(loss, trains=scale, optimizer=keras.optimizers.SGD())
    trainer = dd.Trainer({"a": objective}, [np.arange(rows, dtype=np.int64)])
    trainer.train(1)
    with counted() as counts:
        trainer.train(2)
    assert counts.summed_bytes[0] >= 8 * rows > 4 * counts.read_bytes.sum()
