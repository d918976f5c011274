"""Several picks in one update, on GPUs: what they sum, copy and hold."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import counted, on_null_gpus
from tests.toys import built, dataset, heads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("combine", "engine", "jit_compile"),
    [
        ("pcgrad", "py_function", False),
        pytest.param("mean", "graph", True, marks=pytest.mark.slow),
        pytest.param("upgrad", "graph", True, marks=pytest.mark.slow),
    ],
)
@on_null_gpus(4)
def test_mixed_precision_trains_on_the_chosen_gpus_alone(combine, engine, jit_compile):
    keras.config.set_dtype_policy("mixed_float16")
    strategy = dd.mirrored_strategy(["GPU:2", "GPU:3"])
    models = built(strategy, heads, lambda: keras.optimizers.Adam(global_clipnorm=1.0))
    options = {"engine": engine, "jit_compile": jit_compile, "policy": dd.policies.cycle()}
    with tf.device("CPU:0"):
        data = dataset()
    with counted() as counts:
        trainer = dd.Trainer(models, data, picks_per_step=3, combine=combine, **options)
        assert trainer.train(4).counts == {"a": 6, "b": 6}
    assert counts.sums[2] == counts.sums[3] >= 12 and not counts.int32_sums.any()
    assert not counts.allocations[:2].any()


@pytest.mark.slow
@pytest.mark.parametrize(("picks", "clipnorm"), [(6, None), (2, 1.0)])
@on_null_gpus(2)
def test_a_sum_is_reduced_once_and_held_twice_whatever_the_picks(picks, clipnorm):
    with dd.mirrored_strategy().scope():
        trunk = [keras.layers.Dense(1024, use_bias=False) for _ in range(24)]
        optimizer, models = keras.optimizers.SGD(global_clipnorm=clipnorm), {}
        for name in "ab":
            models[name] = keras.Sequential([keras.Input((1024,)), *trunk, keras.layers.Dense(1)])
            models[name].compile(optimizer, "mse")
    size = sum(4 * np.prod(layer.kernel.shape) for layer in trunk)
    batch = np.ones((2, 1024), "float32"), np.ones((2, 1), "float32")
    trainer = dd.Trainer(models, [batch], policy=dd.policies.cycle(), picks_per_step=picks)
    trainer.train(1)
    with counted() as counts:
        trainer.train(3)
    assert counts.summed_bytes[:2] == pytest.approx(2 * size, rel=0.01)
    assert counts.peer_bytes.sum() < size / 100
    assert size < counts.peak_bytes.max() <= 2.1 * size
