"""The graph engine's switch among entries that have nothing in common."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from distdispatch.training.loops.graph import GraphLoop
from tests.step.test_equals_one_device import (
    CASES,
    TAGS,
    TOKENS,
    X,
    Y,
    seeded,
    single,
    stack,
    tagger,
)
from tests.toys import assert_close, built, dataset, heads, strategy_of, weights_of

CYCLE = dd.policies.cycle()


def looking_up():
    lookup = layers.IntegerLookup(vocabulary=[1, 2, 3], output_mode="multi_hot")
    return single(stack(lookup, layers.Dense(1), shape=(4,), dtype="int64"), jit_compile=False)


KINDS = {
    **CASES,
    "sparse": (lambda: tagger("sgd", mask=False), (TOKENS, TAGS)),
    "doubles": (lambda: single(stack(layers.Dense(1, dtype="float64")), "sgd"), (X, Y)),
    "large": (lambda: single(stack(layers.Dense(14_000), layers.Dense(1)), "sgd"), (X / 9, Y)),
    "table": (looking_up, (TOKENS, Y)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kinds, devices, jit_compile",
    [
        (["sparse", "regularisers", "doubles", "accumulation"], 4, False),
        (["sparse", "large", "loss_scaling", "ema"], 2, True),
        (["sparse", "clipnorm"], 1, False),
        (["clipnorm", "masks"], 2, True),
        (["clipnorm", "table"], 2, False),
    ],
)
def test_unlike_entries_equal_one_device(kinds, devices, jit_compile):
    def build():
        return {kind: seeded(KINDS[kind][0])["a"] for kind in kinds}

    data = {kind: dataset(KINDS[kind][1]) for kind in kinds}
    models, expected = built(strategy_of(devices), build), build()
    trainer = dd.Trainer(models, data, engine="graph", jit_compile=jit_compile)
    trainer.train(30)
    streams = {kind: itertools.cycle(data[kind].as_numpy_iterator()) for kind in kinds}
    for kind in dd.plan(models, 30):
        expected[kind].train_on_batch(*next(streams[kind]))
    for model in expected.values():
        model.optimizer.finalize_variable_values(model.trainable_variables)
    assert_close(weights_of(models), weights_of(expected), atol=2e-5)
    dd.testing.assert_replicas_equal([[model, model.optimizer] for model in models.values()])
    assert isinstance(trainer._stepper._loop, GraphLoop)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_both_engines_report_the_same_with_statistics_dropout_and_metrics(optimizer):
    def run(engine):
        def middle():
            return [layers.BatchNormalization(), layers.Dropout(0.5, seed=1)]

        models = built(strategy_of(2), heads, optimizer, middle=middle, metrics=["mae"])
        return dd.Trainer(models, dataset(), engine=engine).train(12).metrics, weights_of(models)

    (found, weights), (expected, expected_weights) = run("graph"), run("py_function")
    assert found == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}
    assert_close(weights, expected_weights)


def test_entries_and_rows_draw_their_own_numbers():
    def objective(table):
        return dd.Objective(
            lambda rows: tf.gather(table, rows) * tf.random.uniform(tf.shape(rows)),
            trains=table,
            optimizer=keras.optimizers.SGD(),
        )

    tf.random.set_seed(1)
    with strategy_of(2).scope():
        tables = {name: tf.Variable(tf.zeros(2)) for name in "ab"}
        entries = {name: objective(table) for name, table in tables.items()}
    dd.Trainer(entries, dataset(np.arange(2), 2), policy=CYCLE, engine="graph").train(2)
    assert len({value for table in tables.values() for value in table.numpy()} - {0}) == 4


def test_of_several_entries_the_one_that_xla_cannot_compile_is_named():
    with strategy_of(2).scope():
        w = tf.Variable(1.0)
        losses = {
            "plain": lambda x: w * x[:, 0],
            "odd": lambda x: w * tf.strings.to_number(tf.as_string(x[:, 0])),
        }
        entries = {
            name: dd.Objective(loss, trains=w, optimizer=keras.optimizers.SGD())
            for name, loss in losses.items()
        }
    trainer = dd.Trainer(entries, dataset(X), policy=CYCLE, engine="graph", jit_compile=True)
    with pytest.raises(ValueError, match="XLA cannot compile entry 'odd'"):
        trainer.train(2)
    assert trainer.counts == {"plain": 1, "odd": 0}


def test_a_variable_made_in_the_first_step_is_refused(dd_engine):
    class Late(tf.Module):
        def __call__(self, x):
            if len(self.variables) == 1:
                with tf.init_scope():
                    self.late = tf.Variable(1.0)
            return x[:, 0] * self.early * self.late

    module = Late()
    module.early = tf.Variable(1.0)
    entries = {"a": dd.Objective(module, trains=module, optimizer=keras.optimizers.SGD())}
    with pytest.raises(ValueError, match="'a' made new variables"):
        dd.Trainer(entries, dataset(X), engine=dd_engine).train(1)
