"""Each way to cut an entry or to save memory, on GPUs. CPUs test their values."""

import os
import unittest

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import counted, on_null_gpus, slow_cases
from tests.gpu.replicas import counts_of_a_step
from tests.step.cut.models import BATCHES, KINDS, net
from tests.step.cut.test_layers import OwnStep
from tests.step.test_metrics import overlap

WAYS = {
    "draws": (net(KINDS["dropout_of_odd_width"], KINDS["noise"], KINDS["choice"]), {}),
    "draws under XLA": (net(KINDS["dropout"]), {"jit_compile": True}),
    "statistics": (net(KINDS["batch_norm"], KINDS["counter"]), {}),
    "statistics under XLA": (net(KINDS["batch_norm"]), {"jit_compile": True}),
    "metrics": (net(metrics=[lambda: overlap, keras.metrics.MeanAbsoluteError]), {}),
    "uncut": (net(KINDS["rolled_rows"]), {}),
    "own step": (net(kind=OwnStep), {}),
    "micro-batches": (net(KINDS["dropout"], loss="dice"), {"micro_batch": 2}),
    "sharded": (
        net(optimizer=lambda: keras.optimizers.Adam(use_ema=True)),
        {"shard_optimizer": True},
    ),
}
QUICK = ("statistics", "micro-batches")


@pytest.mark.parametrize("way", [*QUICK, *slow_cases(*(way for way in WAYS if way not in QUICK))])
@on_null_gpus(4, seconds=90)
def test_it_trains_and_evaluates_on_the_chosen_gpus_alone(way):
    build, options = WAYS[way]
    with dd.mirrored_strategy(["GPU:2", "GPU:3"]).scope(), tf.device("GPU:2"):
        model = build()
    with counted() as counts:
        trainer = dd.Trainer({"a": model}, BATCHES, **options)
        assert trainer.train(4).step == 4 and "loss" in trainer.evaluate(BATCHES)["a"]
    assert counts.sums[2] == counts.sums[3] >= 4 and not counts.int32_sums.any()
    assert not counts.allocations[:2].any()


@pytest.mark.slow
@on_null_gpus(2)
def test_dropout_adds_one_read_on_each_gpu_and_batch_statistics_none():
    with dd.mirrored_strategy().scope():
        model = net(KINDS["dropout"], KINDS["batch_norm"])()
    with unittest.TestCase().assertNoLogs("distdispatch", "WARNING"):
        trainer = dd.Trainer({"a": model}, BATCHES[:1], steps_per_loop=1000)
        assert counts_of_a_step(trainer)["reads"].sum() == 1 + 2


def wide(layers, width, optimizer):
    model = keras.Sequential(
        [keras.Input((width,)), *(keras.layers.Dense(width) for _ in range(layers))]
    )
    model.compile(optimizer, "mse")
    return model


@pytest.mark.slow
@on_null_gpus(4)
def test_sharded_state_is_never_whole_on_a_gpu_not_even_in_a_resume(tmp_path):
    size, batch = 8 * 512 * 512 * 4, (np.ones((4, 512), "f"),) * 2
    for step in (1, 2):
        with dd.mirrored_strategy().scope():
            model = wide(8, 512, "adam")
        with counted() as counts:
            trainer = dd.Trainer({"a": model}, [batch], directory=tmp_path, shard_optimizer=True)
        assert size / 2 <= counts.peak_bytes[:4].min() <= counts.peak_bytes.max() < size
        trainer.train(step)


@pytest.mark.slow
@on_null_gpus(2)
def test_micro_batches_send_the_gradients_once():
    with dd.mirrored_strategy().scope():
        model = wide(2, 512, "sgd")
    trainer = dd.Trainer({"a": model}, [(np.ones((16, 512), "f"),) * 2], micro_batch=2)
    trainer.train(1)
    with counted() as counts:
        trainer.train(2)
    assert counts.summed_bytes[:2] == pytest.approx(4 * model.count_params(), rel=0.01)


@pytest.mark.slow
@on_null_gpus(2)
def test_a_batch_that_does_not_fit_is_named_and_fits_in_parts(tmp_path):
    del os.environ["TF_GPU_ALLOCATOR"]  # Only the default allocator keeps to a limit.
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(64)])
    small, large = ((np.ones((rows, 128), "f"),) * 2 for rows in (8, 16_384))

    def trainer(**options):
        with dd.mirrored_strategy().scope():
            return dd.Trainer(
                {"a": wide(24, 128, "adam")}, [small, large], directory=tmp_path, **options
            )

    with pytest.raises(MemoryError, match=r"'a' on a batch of shape \(16384, 128\)"):
        trainer().train(2)
    resumed = trainer(micro_batch=1024)
    assert resumed.step == 1 and resumed.train(2).step == 2
