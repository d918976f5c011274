"""Cosines between entries' gradients, against a tape on one device."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.step.test_several_picks import sparse
from tests.toys import assert_identical, built, dataset, heads, state_of, strategy_of


def by_tape(models, data, batches):
    sums = {name: {} for name in models}
    for name, model in models.items():
        for x, y in data[name].take(batches):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            for variable, found in zip(
                model.weights, tape.gradient(loss, model.weights), strict=True
            ):
                flat = tf.convert_to_tensor(found).numpy().ravel()
                sums[name][id(variable)] = sums[name].get(id(variable), 0) + flat
    cosines = {name: {} for name in models}
    for one, other in itertools.permutations(models, 2):
        shared = [key for key in sums[one] if key in sums[other]]
        a, b = (np.concatenate([sums[name][key] for key in shared]) for name in (one, other))
        cosines[one][other] = pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-5)
    return cosines


@pytest.mark.slow
def test_each_pair_is_compared_on_the_variables_that_it_shares(monkeypatch):
    monkeypatch.setattr("distdispatch.training.affinity._VALUES_AT_ONCE", 20)
    models, data = built(strategy_of(2), sparse)
    trainer = dd.Trainer(models, data)
    assert trainer.affinity(batches=2) == by_tape(*sparse(), batches=2)
    assert trainer.affinity(data) == by_tape(*sparse(), batches=3)


@pytest.mark.slow
def test_a_run_goes_on_as_if_it_had_not_been_asked(dd_engine):
    def run(asks):
        def middle():
            return [keras.layers.Dropout(0.5), keras.layers.BatchNormalization()]

        models = built(strategy_of(2), heads, "adam", middle=middle, metrics=["mae"])
        trainer = dd.Trainer(models, dataset(), engine=dd_engine)
        trainer.train(2)
        assert not asks or "b" in trainer.affinity(batches=2)["a"]
        return trainer.train(6).metrics, state_of(models)

    (found, state), (expected, expected_state) = run(asks=True), run(asks=False)
    assert found == expected
    assert_identical(state, expected_state)


def test_entries_that_share_nothing_have_no_cosine():
    models = {name: heads(names="a")["a"] for name in "ab"}
    assert dd.Trainer(models, dataset()).affinity(batches=1) == {"a": {}, "b": {}}
