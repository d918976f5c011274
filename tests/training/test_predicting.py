"""Predictions equal `model(x)` on one device, and change nothing."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from tests.toys import arrays, assert_identical, built, dataset, heads, state_of, strategy_of

X, Y = arrays()


def nested():
    keras.utils.set_random_seed(0)
    rows = keras.Input((3,))
    scores = layers.Dense(4)(layers.Dropout(0.5)(rows))
    outputs = {"scores": scores, "more": [keras.ops.argmax(scores, -1), scores[:, 0] > 0]}
    model = keras.Model(rows, outputs)
    model.compile("sgd", {"scores": "mse"})
    return model


def assert_equals(found, expected):
    for one, other in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        assert isinstance(one, np.ndarray) and one.dtype == other.numpy().dtype
        np.testing.assert_allclose(one, other, atol=1e-6)
    tf.nest.assert_same_structure(found, expected)


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_nested_outputs_come_back_in_order_from_uneven_and_empty_shards(micro_batch, mode):
    model = built(mode["strategy"], nested)
    trainer = dd.Trainer({"a": model}, dataset(), micro_batch=micro_batch, **mode)
    assert_equals(trainer.predict(dataset(X))["a"], nested()(X))


def test_entries_share_a_source_with_targets_that_can_be_read_once():
    trainer = dd.Trainer(built(strategy_of(2), heads), dataset())
    assert_equals(trainer.predict(iter(dataset())), {n: m(X) for n, m in heads().items()})


def test_rows_whose_widths_vary_between_batches_keep_them():
    with strategy_of(2).scope():
        model = keras.Sequential([keras.Input((None, 3)), layers.Dense(2)])
        model.compile("sgd", "mse")
    batches = [X[:6].reshape(3, 2, 3), X[:10].reshape(2, 5, 3)]
    found = dd.Trainer({"a": model}, dataset()).predict(batches)["a"]
    assert_equals(list(found), [row for batch in batches for row in model(batch)])


def test_an_entry_that_mixes_rows_or_gives_text_predicts_as_on_one_device():
    def mixing(x):
        return tf.strings.as_string(tf.cumsum(x), precision=2), x - tf.reduce_mean(x, 0)

    with strategy_of(2).scope():
        scale = tf.Variable(1.0)
        entry = dd.Objective(
            lambda x: scale * x, trains=scale, optimizer=keras.optimizers.SGD(), predict_fn=mixing
        )
    text, centred = dd.Trainer({"a": entry}, [X]).predict([X])["a"]
    assert text.tolist() == mixing(X)[0].numpy().tolist()
    np.testing.assert_allclose(centred, X - X.mean(0), atol=1e-6)


class AlwaysDropout(layers.Dropout):
    def call(self, x, training=False):
        return super().call(x, training=True)


@pytest.mark.slow
def test_a_run_goes_on_as_if_nothing_had_been_predicted():
    def run(predicts):
        models = built(strategy_of(2), heads, "adam", middle=lambda: [AlwaysDropout(0.5)])
        trainer = dd.Trainer(models, dataset())
        endless = trainer.predict_batches("a", itertools.repeat(X))
        seen = []
        for step in (2, 4):
            seen += [next(endless), next(endless)] if predicts else []
            trainer.train(step)
        assert len({outputs.tobytes() for outputs in seen}) == len(seen)
        return state_of(models)

    assert_identical(run(predicts=True), run(predicts=False))


def test_an_objective_without_a_predict_fn_is_named():
    scale = tf.Variable(1.0)
    entry = dd.Objective(lambda x: scale * x, trains=scale, optimizer=keras.optimizers.SGD())
    with pytest.raises(ValueError, match=r"'a' is an Objective.*predict_fn"):
        dd.Trainer({"a": entry}, [X]).predict([X])


def test_a_score_fn_gets_all_rows_of_an_evaluation_and_none_of_training(mode):
    model = built(mode["strategy"], heads)["a"]

    def loss_fn(batch):
        errors = model(batch[0]) - batch[1]
        return {"loss": errors**2, "outputs": {"errors": errors}}

    entry = dd.Objective(
        loss_fn,
        trains=model,
        optimizer=model.optimizer,
        score_fn=lambda outputs: {"median": np.median(outputs["errors"])},
    )
    trainer = dd.Trainer({"a": entry}, dataset(), **mode)
    assert list(trainer.train(1).metrics["a"]) == ["loss"]
    expected = np.median(model(X) - Y)
    assert trainer.evaluate(dataset())["a"]["median"] == pytest.approx(expected, rel=1e-5)
