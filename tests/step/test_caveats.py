"""What cannot equal one device says so once, and whatever Keras trains is trained."""

import re

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers, ops

import distdispatch as dd
from tests.toys import arrays, assert_close, assert_identical, built, state_of, strategy_of

X, Y = arrays(rows=8)


class Centre(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, 0)


class Penalty(layers.Layer):
    def __init__(self, reduce):
        super().__init__(name="penalty")
        self.reduce = reduce

    def call(self, x):
        self.add_loss(0.1 * self.reduce(x**2))
        return x


class Counter(layers.Layer):
    def __init__(self, kind):
        super().__init__()
        self.seen = self.add_weight((), "zeros", kind, trainable=False, name="seen")

    def call(self, x):
        self.seen.assign_add(ops.cast(ops.shape(x)[0], self.seen.dtype))
        return x


class OwnStep(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"total_loss": loss, "first_loss": loss / 4, "second_loss": 3 * loss / 4}


class SameStep(keras.Sequential):
    def train_step(self, batch):
        return super().train_step(batch)


def net(middle=list, kind=keras.Sequential, inputs=None, metrics=None, **optimizer):
    keras.utils.set_random_seed(0)
    inputs = keras.Input(**(inputs or {"shape": (3,)}))
    model = kind([inputs, layers.Dense(4, "tanh"), *middle(), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, **optimizer), "mse", metrics=metrics)
    return model


def train(model, steps=3, batch=(X, Y)):
    return dd.Trainer({"a": model}, [batch]).train(steps)


INEXACT = {
    "mixes": ({"middle": lambda: [layers.Dropout(0.5), Centre(name="odd")]}, "mixed in .*odd"),
    "add_loss": ({"middle": lambda: [Penalty(ops.sum)]}, "add_loss of layer 'penalty' is not"),
    "statistics": ({"middle": lambda: [layers.BatchNormalization()]}, "synchronized=True"),
    "whole_counter": ({"middle": lambda: [Counter("int32")]}, "writes its own variables .*seen"),
    "float_counter": ({"middle": lambda: [Counter("float32")]}, "writes its own variables .*seen"),
    "own_step": ({"kind": OwnStep}, "own train_step"),
}


@pytest.mark.parametrize("case", INEXACT)
def test_what_is_not_exact_warns_once_and_keeps_the_replicas_equal(case, caplog):
    options, cause = INEXACT[case]
    model = built(strategy_of(2), net, **options)
    train(model)
    (message,) = caplog.messages
    assert message.startswith("Entry 'a' may train differently on 2 devices")
    assert re.search(cause, message)
    dd.testing.assert_replicas_equal(model)


def test_one_device_gets_no_warning(caplog):
    def everything():
        return [Centre(), Penalty(ops.sum), layers.BatchNormalization(), Counter("int32")]

    train(built(strategy_of(1), net, everything))
    train(built(strategy_of(1), net, kind=OwnStep))
    assert not caplog.records


def test_an_ordinary_model_gets_no_warning(caplog):
    def ordinary():
        frozen = layers.BatchNormalization(trainable=False)
        noise = [layers.Dropout(0.5), layers.GaussianNoise(0.1), layers.LayerNormalization()]
        return [*noise, frozen, Penalty(ops.mean), layers.BatchNormalization(synchronized=True)]

    train(built(strategy_of(2), net, ordinary))
    train(built(strategy_of(2), net, lambda: ordinary()[:-1]))
    assert not caplog.records


def test_the_probe_changes_no_state_and_no_draw(monkeypatch):
    def final_state():
        model = built(
            strategy_of(2), net, lambda: [layers.Dropout(0.5), Counter("float32"), Centre()]
        )
        train(model)
        return state_of({"a": model})

    probed = final_state()
    monkeypatch.setattr("distdispatch.step.step.caveats", lambda *_: ())
    assert_identical(probed, final_state())


def test_variables_outside_trains_and_uses_stay_equal():
    with strategy_of(2).scope():
        model, norm = net(), layers.BatchNormalization()
        norm.build((None, 3))
        entry = dd.Objective(
            lambda batch: model(norm(batch[0], training=True))[:, 0],
            trains=model,
            optimizer=model.optimizer,
        )
    train(entry, 1)
    dd.testing.assert_replicas_equal(norm)
    np.testing.assert_allclose(norm.moving_mean.numpy(), 0.01 * X.mean(0), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer", [{"global_clipnorm": 0.1}, {"gradient_accumulation_steps": 2}]
)
def test_an_own_step_that_calls_super_equals_keras(optimizer):
    options = {"kind": SameStep, "metrics": ["mae"], **optimizer}
    alone, split = net(**options), built(strategy_of(2), net, **options)
    expected = alone.fit(X, Y, 8, epochs=4, verbose=0).history
    metrics = train(split, 4).metrics["a"]
    assert_close(split.get_weights(), alone.get_weights())
    assert metrics == pytest.approx({k: np.mean(v) for k, v in expected.items()}, abs=1e-5)


def test_the_parts_of_a_total_loss_are_not_counted_twice():
    model = built(strategy_of(2), net, kind=OwnStep)
    expected = np.mean((model(X) - Y) ** 2)
    assert train(model, 1).metrics["a"]["loss"] == pytest.approx(expected)


def test_scipy_rows_train_as_in_keras():
    rows, inputs = scipy.sparse.csr_matrix(X * (X > 0)), {"shape": (3,), "sparse": True}
    alone, split = net(inputs=inputs), built(strategy_of(2), net, inputs=inputs)
    alone.fit(rows, Y, 8, epochs=3, verbose=0, shuffle=False)
    train(split, batch=(rows, Y))
    assert_close(split.get_weights(), alone.get_weights())


@pytest.mark.slow
def test_a_stateful_rnn_trains_on_one_device_and_is_named_on_two():
    batch = np.random.default_rng(0).normal(size=(8, 5, 3)).astype("f"), Y
    options = {
        "middle": lambda: [layers.SimpleRNN(2, stateful=True, name="memory")],
        "inputs": {"batch_shape": (8, 5, 3)},
    }
    alone, ours = net(**options), built(strategy_of(1), net, **options)
    alone.fit(*batch, 8, epochs=3, verbose=0, shuffle=False)
    train(ours, batch=batch)
    assert_close(ours.get_weights(), alone.get_weights())
    with pytest.raises(ValueError, match=r"stateful layer.*memory"):
        train(built(strategy_of(2), net, **options), batch=batch)


def test_a_loss_that_stays_on_its_shard_and_cannot_be_probed_warns(caplog):
    class Remembering(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.last = layers.Dense(1), []

        def call(self, text):
            self.last = [self.dense(tf.strings.to_number(text))]
            return 2 * self.last[0]

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean((y - y_pred) ** 2) + ops.var(self.last[0])

    text = tf.strings.as_string(X)
    with strategy_of(2).scope():
        model = Remembering()
        model(text)
        model.compile("sgd")
    train(model, batch=(text, Y))
    (message,) = caplog.messages
    assert "compute_loss reads more of the shard" in message
