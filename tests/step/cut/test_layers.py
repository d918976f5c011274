"""Whatever a model does with its rows, several devices equal Keras on one."""

import hypothesis
import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from hypothesis import strategies as st
from keras import layers, ops

import distdispatch as dd
from benchmarks.cuts import residual_network
from tests.marks import slow_but
from tests.step.cut.models import (
    BATCHES,
    KINDS,
    RNG,
    STAY_CUT,
    UNCUT,
    Apply,
    X,
    Y,
    by_keras,
    by_trainer,
    compare,
    in_batches,
    is_uncut,
    net,
    random_net,
)
from tests.toys import assert_close, built, strategy_of

QUICK = ("dropout_of_odd_width", "choice", "batch_norm", "counter", "rolled_rows")


@pytest.mark.parametrize("kind", slow_but(KINDS, QUICK))
def test_three_devices_equal_keras_and_only_what_must_is_uncut(kind, caplog):
    compare(net(KINDS[kind]), strategy_of(3))
    assert len(caplog.messages) == is_uncut(caplog) == (kind in UNCUT)


@pytest.mark.parametrize(
    "kind", slow_but(["dropout_of_odd_width", "noise", "choice", "batch_norm", "recurrent"], ())
)
def test_under_xla_they_equal_keras_under_xla(kind):
    build = net(KINDS[kind], jit_compile=True)
    compare(build, strategy_of(3), jit_compile=True)


@hypothesis.settings(
    max_examples=5, deadline=None, derandomize=True, database=None, phases=["generate"]
)
@hypothesis.given(
    kinds=st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=3),
    devices=st.integers(1, 4),
    sizes=st.lists(st.integers(1, 9), min_size=2, max_size=2),
)
def test_a_random_model_equals_keras(kinds, devices, sizes):
    batches = [(X[:size], Y[:size]) for size in sizes]
    compare(random_net(kinds), strategy_of(devices), batches)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_more_random_models_equal_keras(seed):
    random = np.random.default_rng(seed)
    kinds = random.choice(sorted(STAY_CUT if seed % 3 else KINDS), 3)
    compare(random_net(kinds), strategy_of(1 + seed % 4))


def test_the_line_about_an_uncut_entry_names_the_layer_and_the_remedy(caplog):
    mixing = net(lambda: Apply(lambda x: ops.cumsum(x, 0), name="running_total"))
    trainer = dd.Trainer({"a": built(strategy_of(2), mixing)}, BATCHES)
    trainer.train(2), trainer.evaluate(BATCHES)
    (message,) = caplog.messages
    assert all(word in message for word in ("'a'", "no speed", "running_total", "dd.per_row"))


def test_one_device_is_told_nothing(caplog):
    by_trainer(net(UNCUT["rolled_rows"], kind=OwnStep), strategy_of(1))
    assert not caplog.records


def test_batch_statistics_declared_per_row_are_each_shards_own():
    def build():
        norm = dd.per_row(layers.BatchNormalization(momentum=0.0))
        return net(inputs=lambda: [keras.Input((3,)), norm])()

    model = built(strategy_of(2), build)
    dd.Trainer({"a": model}, [(X[:5], Y[:5])]).train(1)
    variances = 0.6 * X[:3].var(0) + 0.4 * X[3:5].var(0)
    assert_close(model.layers[0].get_weights()[2:], [X[:5].mean(0), variances])
    dd.testing.assert_replicas_equal(model)


def test_a_layer_that_calls_python_stays_cut_if_it_is_declared_per_row(caplog):
    def doubled(x):
        return x + tf.ensure_shape(
            tf.numpy_function(np.sign, [tf.stop_gradient(x)], x.dtype), x.shape
        )

    compare(net(lambda: dd.per_row(Apply(doubled))), strategy_of(2))
    assert not caplog.records


TOKENS = RNG.integers(1, 5, (16, 4)) * (np.arange(4) <= RNG.integers(0, 4, (16, 1)))


@pytest.mark.slow
def test_batch_statistics_heed_a_mask(caplog):
    def inputs():
        return [keras.Input((4,), dtype="int32"), layers.Embedding(5, 3, mask_zero=True)]

    build = net(layers.BatchNormalization, layers.GlobalAveragePooling1D, inputs=inputs)
    compare(build, strategy_of(3), in_batches(TOKENS, Y))
    assert not caplog.records


@pytest.mark.parametrize("length", slow_but([None, 3], [None]))
def test_text_is_padded_as_in_the_whole_batch(length, caplog):
    def inputs():
        words = layers.TextVectorization(vocabulary=list("abcde"), output_sequence_length=length)
        return [keras.Input((), dtype="string"), words, layers.Embedding(7, 3)]

    texts = ["a b", "c d", "e a", "b c"], ["a b c d e", "b", "c a", "d"]
    batches = [(tf.constant(some), Y[:4]) for some in texts]
    compare(net(layers.GlobalAveragePooling1D, inputs=inputs), strategy_of(2), batches)
    assert is_uncut(caplog) == (length is None)


@pytest.mark.slow
def test_a_stateful_rnn_carries_the_whole_batchs_state():
    def inputs():
        return [keras.Input(batch_shape=(8, 5, 3)), layers.SimpleRNN(2, stateful=True)]

    batch = RNG.normal(size=(8, 5, 3)).astype("f"), Y[:8]
    compare(net(inputs=inputs), strategy_of(2), [batch] * 3)


@pytest.mark.parametrize("size", [lambda x: 8, lambda x: x.shape[0]], ids=["number", "static"])
def test_a_batch_size_may_be_written_into_a_reshape(size):
    fixed = net(lambda: Apply(lambda x: tf.reshape(tf.reshape(x, (size(x), -1)), (8, 4))))
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8, drop_remainder=True)
    compare(fixed, strategy_of(2), batches)


@pytest.mark.slow
def test_sparse_rows_train_as_in_keras():
    build = net(inputs=lambda: [keras.Input((3,), sparse=True), layers.Dense(2)])
    rows = scipy.sparse.csr_matrix(X * (X > 0))
    alone = build()
    alone.fit(rows, Y, 16, epochs=2, verbose=0, shuffle=False)
    assert_close(by_trainer(build, strategy_of(2), [(rows, Y)] * 2)[0], alone.get_weights())


class OwnStep(keras.Sequential):
    """As Keras's guide to customising `fit` has it."""

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(batch[0], training=True) - batch[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"total_loss": loss, "first_loss": loss / 4, "second_loss": 3 * loss / 4}


class SameStep(keras.Sequential):
    def train_step(self, batch):
        return super().train_step(batch)


def clipped_adam():
    return keras.optimizers.Adam(0.05, global_clipnorm=0.1, epsilon=1e-3)


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_own_step_equals_keras_and_runs_on_shards_if_declared(is_declared, caplog):
    plain = net(STAY_CUT["dropout"], kind=OwnStep, optimizer=clipped_adam)
    build = (lambda: dd.per_row(plain())) if is_declared else plain
    found, metrics = by_trainer(build, strategy_of(3))
    assert_close(found, by_keras(plain)[0])
    assert metrics["loss"] == pytest.approx(metrics["total_loss"])
    assert is_uncut(caplog) != is_declared


@pytest.mark.slow
@pytest.mark.parametrize("is_declared", [False, True])
def test_an_own_step_that_calls_super_has_kerass_metrics(is_declared):
    plain = net(kind=SameStep, metrics=[keras.metrics.MeanAbsoluteError], optimizer=clipped_adam)
    compare((lambda: dd.per_row(plain())) if is_declared else plain, strategy_of(2))


def test_float8_scales_are_those_of_the_whole_batch():
    def build():
        model = net()()
        model.layers[0].quantize("float8")
        model.compile("sgd", "mse", jit_compile=False)
        return model

    found, expected = by_trainer(build, strategy_of(2))[0], by_keras(build, traced=True)[0]
    for one, other in zip(found, expected, strict=True):
        # Rounding can tip a value over to the next of float8's few.
        np.testing.assert_allclose(one, other, rtol=0.02, atol=1e-5)


def test_state_outside_trains_and_uses_stays_equal_on_all_devices():
    with strategy_of(2).scope():
        model, norm = net()(), layers.BatchNormalization()
        norm.build((None, 3))
        entry = dd.Objective(
            lambda batch: model(norm(batch[0], training=True))[:, 0],
            trains=model,
            optimizer=model.optimizer,
        )
    dd.Trainer({"a": entry}, [(X, Y)]).train(1)
    dd.testing.assert_replicas_equal(norm)
    assert_close([norm.moving_variance.numpy()], [0.99 + 0.01 * X.var(0)])


def test_a_variable_made_outside_the_scope_is_written_once():
    calls = tf.Variable(0)

    def counting(x):
        calls.assign_add(1)
        return x

    model = built(strategy_of(3), net(lambda: Apply(counting)))
    calls.assign(0)
    dd.Trainer({"a": model}, BATCHES).train(3)
    assert calls.numpy() == 3


def test_shards_that_are_read_as_such_are_joined_for_an_uncut_entry():
    build, halves = net(UNCUT["rolled_rows"]), [(X[:4], Y[:4]), (X[4:8], Y[4:8])]
    model = built(strategy_of(2), build)
    dd.Trainer({"a": model}, lambda context: halves).train(1)
    assert_close(model.get_weights(), by_keras(build, [(X[:8], Y[:8])])[0])


def test_shards_that_must_be_joined_and_are_not_padded_alike_are_refused():
    def inputs():
        return [keras.Input((None, 3))]

    model = built(strategy_of(2), net(inputs=inputs, loss=lambda y, p: ops.max(p)))
    unlike = [(np.ones((2, length, 3), "f"), np.ones((2, length, 1), "f")) for length in (3, 4)]
    with pytest.raises(ValueError, match="'a' are not padded alike"):
        dd.Trainer({"a": model}, lambda context: unlike).train(1)


def test_the_same_devices_give_the_same_strategy():
    assert dd.mirrored_strategy(2) is dd.mirrored_strategy(["CPU:0", "CPU:1"])
    assert dd.mirrored_strategy(2) is not dd.mirrored_strategy(3)


@pytest.mark.slow
def test_a_residual_network_stays_cut_and_equals_keras(caplog):
    def build():
        keras.utils.set_random_seed(0)
        model = residual_network(side=8, widths=(4, 8))
        model.compile(
            keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy", jit_compile=False
        )
        return model

    images, labels = RNG.random((16, 8, 8, 3)).astype("f"), RNG.integers(0, 10, 16)
    compare(build, strategy_of(3), in_batches(images, labels)[:2])
    assert not caplog.records
