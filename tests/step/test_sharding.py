"""Sharded optimizer state gives the same result from a share of the memory."""

import collections
import functools

import keras
import numpy as np
import pytest

import distdispatch as dd
from distdispatch.devices import scopes
from tests.marks import slow_but
from tests.step import test_equals_one_device, test_several_picks
from tests.toys import arrays, assert_close, built, heads, strategy_of, weights_of

CASES = [
    *("shared_adamw", "ema", "loss_scaling", "global_clipnorm", "accumulation", "masks"),
    *test_equals_one_device.CASES_ON_TWO,
]


@pytest.mark.parametrize("case", slow_but(CASES, ["shared_adamw"]))
def test_every_optimizer_equals_keras_on_one_device(case):
    test_equals_one_device.check(case, strategy=strategy_of(3), shard_optimizer=True)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_graph_engine_equals_keras_on_one_device(jit_compile):
    options = {"engine": "graph", "jit_compile": jit_compile, "shard_optimizer": True}
    test_equals_one_device.check("shared_adamw", strategy=strategy_of(2), **options)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["slower_trunk", "scaled_sgd"])
def test_several_picks_equal_a_tape(optimizer):
    build = functools.partial(test_several_picks.dense, getattr(test_several_picks, optimizer))
    expected, data = build()
    test_several_picks.by_hand(expected, data, "pcgrad")
    options = {"combine": "pcgrad", "shard_optimizer": True}
    trainer, models = test_several_picks.trainer_of(build, strategy_of(2), **options)
    trainer.train(test_several_picks.STEPS)
    assert_close(weights_of(models), weights_of(expected), atol=3e-5)


@pytest.mark.parametrize("kind", test_equals_one_device.BUILT_IN, ids=lambda kind: kind.__name__)
def test_each_device_holds_an_equal_share_of_the_state(kind):
    with strategy_of(4).scope():
        layers = [keras.layers.Dense(32, use_bias=False) for _ in range(4)]
        model = keras.Sequential([keras.Input((32,)), *layers])
        model.compile(kind(use_ema=True), "mse")
    dd.Trainer({"a": model}, [arrays(width=32)], shard_optimizer=True)
    values = collections.Counter()
    for variable in (variable for variable in model.optimizer.variables if len(variable.shape)):
        (copy,) = scopes.copies(variable)
        values[copy.device] += int(np.prod(variable.shape))
    assert len(values) == 4 and len(set(values.values())) == 1


@pytest.mark.slow
def test_a_run_with_phases_and_averages_moves_between_sharded_and_whole_state(tmp_path):
    def run(until, devices, is_sharded, directory=None):
        adam = functools.partial(keras.optimizers.Adam, 0.05, use_ema=True, ema_momentum=0.5)
        models = built(strategy_of(devices), heads, adam)
        trunk = models["a"].get_layer("trunk")
        trunk.trainable = False
        trainer = dd.Trainer(models, [arrays()], directory=directory, shard_optimizer=is_sharded)
        trainer.train(2)
        trunk.trainable = True
        trainer.train(until)
        return weights_of(models)

    run(4, 3, True, tmp_path), run(6, 2, False, tmp_path)
    assert_close(run(8, 2, True, tmp_path), run(8, 1, False))
