"""A Keras that no longer heeds a patch stops the run, and is never trained with."""

import re

import keras
import numpy as np
import pytest
from keras.src.backend.common import global_state

import distdispatch as dd
from distdispatch.compat import adam
from distdispatch.compat import keras as keras_compat
from tests.toys import arrays, built, strategy_of

CHECKS = (keras_compat._check_global_seeds, adam.check_formula)


@pytest.fixture(autouse=True)
def small_models_are_fused(monkeypatch):
    monkeypatch.setattr(adam, "_FEWEST_VALUES_ON_CPUS", 0)


def model_with(optimizer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(1)])
    model.compile(optimizer(), "mse")
    return model


def keep_seeds_elsewhere(patch):
    seeds, find = keras.random.SeedGenerator(1), global_state.get_global_attribute

    def find_other_seeds(name, *rest, **options):
        return seeds if name == "global_seed_generator" else find(name, *rest, **options)

    patch.setattr(global_state, "get_global_attribute", find_other_seeds)


def count_steps_otherwise(patch):
    def apply(self, gradients, variables):
        self._iterations.assign(self._iterations + 1)

    patch.setattr(keras.Optimizer, "apply", apply)


def change_adam(patch):
    patch.setattr(
        keras.optimizers.Adam, "update_step", lambda _, g, v, rate: v.assign_sub(g * rate)
    )


@pytest.mark.parametrize("change", [keep_seeds_elsewhere, count_steps_otherwise, change_adam])
def test_a_changed_keras_is_named_before_any_weight_moves(change, monkeypatch):
    model = built(strategy_of(2), model_with, optimizer=keras.optimizers.Adam)
    before = model.get_weights()
    for check in CHECKS:
        check.cache_clear()
    change(monkeypatch)
    remedy = rf"Keras {re.escape(keras.__version__)} no longer .*pip install"
    with pytest.raises(RuntimeError, match=remedy):
        dd.Trainer({"a": model}, [arrays()]).train(1)
    np.testing.assert_equal(model.get_weights(), before)


class HalvedAdam(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


def falling():
    return keras.optimizers.schedules.PolynomialDecay(0.05, 5)


ADAMS = {
    "plain": lambda: keras.optimizers.Adam(0.05),
    "decay": lambda: keras.optimizers.AdamW(falling(), 0.1, 0.8, 0.95, 1e-3, global_clipnorm=0.5),
    "amsgrad": lambda: keras.optimizers.Adam(0.05, beta_2=0.5, amsgrad=True),
    "long_memory": lambda: keras.optimizers.Adam(0.05, beta_2=0.999999),
    "subclass": lambda: HalvedAdam(0.05),
}


@pytest.mark.parametrize("kind", ADAMS)
def test_adams_weights_and_moments_equal_those_of_keras(kind):
    model = built(strategy_of(2), model_with, optimizer=ADAMS[kind])
    alone, batch = model_with(ADAMS[kind]), arrays()
    dd.Trainer({"a": model}, [batch]).train(6)
    for _ in range(6):
        alone.train_on_batch(*batch)
    ours, theirs = ([*one.weights, *one.optimizer.variables] for one in (model, alone))
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4, atol=2e-6)
