"""Losses that look at more than one row, against plain Keras on one device."""

import inspect

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from keras import layers, losses, ops

import distdispatch as dd
from distdispatch.step.cut.place import Place
from tests.marks import slow_but
from tests.toys import assert_close, built, strategy_of

RNG = np.random.default_rng(2)
X = RNG.normal(size=(11, 3)).astype("f")
Y = RNG.normal(size=(11, 4)).astype("f")
MASKS = (RNG.random((11, 4)) < np.linspace(0.1, 0.9, 11)[:, None]).astype("f")
CLASSES = np.arange(11) % 2
TOKENS = RNG.integers(1, 5, (11, 4)) * (np.arange(4) <= RNG.integers(0, 4, (11, 1)))
ROW_WEIGHTS = RNG.uniform(0.1, 2, 11).astype("f")


def over_real_tokens(y, p):
    mask = ops.cast(y != 0, "float32")
    each = losses.sparse_categorical_crossentropy(y, p, from_logits=True)
    return ops.sum(each * mask) / ops.sum(mask)


def centred(y, p):
    """One value per row, each of which depends on every row."""
    return ops.mean((p - ops.mean(p, 0) - y) ** 2, -1)


def ranked(y, p):
    """Depends on the order of the rows."""
    return ops.mean((ops.cumsum(p, 0) - y) ** 2, -1) / 10


def net(loss, activation=None, before=(), kind=keras.Sequential, decay="l2", **options):
    def build():
        parts = [layers.Dense(5, "tanh", kernel_regularizer=decay), *(make() for make in before)]
        model = kind([keras.Input((3,)), *parts, layers.Dense(4, activation)])
        model.compile(keras.optimizers.SGD(0.1), loss, **options)
        return model

    return build


def tagger(loss, mask_zero=False):
    def build():
        embedding = layers.Embedding(5, 4, mask_zero=mask_zero)
        model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, layers.Dense(5)])
        model.compile(keras.optimizers.SGD(0.1), loss)
        return model

    return build


def two_outputs():
    inputs = keras.Input((3,))
    hidden = layers.Dense(5, "tanh")(inputs)
    outputs = [layers.Dense(4, "sigmoid", name="mask")(hidden), layers.Dense(4, name="y")(hidden)]
    model = keras.Model(inputs, outputs)
    model.compile(keras.optimizers.SGD(0.1), ["dice", "mse"], loss_weights=[2.0, 0.5])
    return model


class Spread(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        plain = super().compute_loss(x, y, y_pred, sample_weight, training)
        return plain + ops.std(y_pred) + ops.max(x) * ops.mean(y_pred)


class Averaged(keras.Sequential):
    """As TensorFlow's guide to custom loops has it."""

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        average = tf.nn.compute_average_loss(losses.mean_squared_error(y, y_pred), sample_weight)
        return average + tf.nn.scale_regularization_loss(self.losses)


@dd.per_row
def divided(y, p):
    return ops.mean((y - p) ** 2, -1) / tf.distribute.get_strategy().num_replicas_in_sync


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x**2))
        return x


class Centre(layers.Layer):
    def call(self, x):
        return x - ops.mean(dd.whole_batch(x), 0)


CASES = {
    "dice": (net("dice", "sigmoid", metrics=["mae"]), (X, MASKS)),
    "circle": (net(losses.Circle(gamma=2), before=[layers.UnitNormalization]), (X, CLASSES)),
    "real_tokens": (tagger(over_real_tokens), (TOKENS, TOKENS)),
    "masked": (tagger(lambda y, p: centred(0.0, p), mask_zero=True), (TOKENS, TOKENS)),
    "weighted_rows": (net(ranked), (X, Y, ROW_WEIGHTS)),
    "summed": (net(lambda y, p: 0.02 * ops.sum((y - p) ** 2), before=[Penalty]), (X, Y)),
    "unreduced": (net(losses.MeanSquaredError(reduction="none"), decay=None), (X, Y)),
    "two_outputs": (two_outputs, (X, (MASKS, Y))),
    "compute_loss": (net("mse", kind=Spread), (X, Y)),
    "compute_average_loss": (net(None, kind=Averaged), (X, Y, ROW_WEIGHTS)),
    "per_row_divided": (net(divided), (X, Y)),
    "whole_batch_in_a_layer": (net("mse", before=[Centre]), (X, Y)),
}


def seeded(build):
    keras.utils.set_random_seed(0)
    return build()


def compare(build, data, batch=5, steps=4, **mode):
    """Trains and evaluates on batches whose last leaves shards uneven or empty."""
    batches = tf.data.Dataset.from_tensor_slices(data).batch(batch)
    alone, split = seeded(build), built(mode["strategy"], seeded, build)
    before = alone.get_weights()
    alone.run_eagerly = True  # Quicker than tracing, for so few steps.
    for one in batches.repeat().take(steps):
        alone.train_on_batch(*one)
    trainer = dd.Trainer({"a": split}, batches, **mode)
    trainer.train(steps)
    assert_close(split.get_weights(), alone.get_weights())
    assert any((a != b).any() for a, b in zip(before, alone.get_weights(), strict=True))
    dd.testing.assert_replicas_equal(split)
    return alone, trainer, batches


@pytest.mark.parametrize("case", slow_but(CASES, ["dice", "masked", "weighted_rows"]))
def test_a_loss_on_the_whole_batch_equals_one_device(case, mode, caplog):
    compare(*CASES[case], **mode)
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dice", "two_outputs"])
def test_evaluation_on_the_whole_batch_equals_keras(case, mode):
    alone, trainer, batches = compare(*CASES[case], **mode)
    expected = alone.evaluate(batches, return_dict=True, verbose=0)
    assert trainer.evaluate(batches)["a"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_sums_that_gpus_use_join_the_whole_batch(with_collectives):
    compare(*CASES["weighted_rows"], strategy=strategy_of(4))


def test_shards_that_are_padded_alike_are_joined():
    build, strategy = tagger(over_real_tokens), strategy_of(2)
    alone, split = seeded(build), built(strategy, seeded, build)
    alone.train_on_batch(TOKENS[:8], TOKENS[:8])
    halves = tf.data.Dataset.from_tensor_slices((TOKENS[:8], TOKENS[:8])).batch(4)
    dd.Trainer({"a": split}, lambda context: halves).train(1)
    assert_close(split.get_weights(), alone.get_weights())


def cubed(y, p):
    return ops.mean(ops.abs(y - p) ** 3, -1)


def cubed_in_a_loop():
    return lambda y, p: tf.map_fn(lambda row: tf.reduce_mean(tf.abs(row) ** 3), y - p)


@pytest.mark.parametrize(
    "loss, is_gathered",
    [(cubed, False), (cubed_in_a_loop(), True), (dd.per_row(cubed_in_a_loop()), False)],
)
def test_a_loss_is_gathered_unless_it_is_shown_or_declared_per_row(loss, is_gathered, monkeypatch):
    joins, join = [], Place.rows_as_term
    monkeypatch.setattr(Place, "rows_as_term", lambda *a: joins.append(1) or join(*a))
    compare(net(loss), (X, Y, ROW_WEIGHTS), strategy=strategy_of(2))
    assert bool(joins) == is_gathered


DRAWN = {
    "dice": lambda reduction: losses.Dice(reduction=reduction),
    "tversky": lambda reduction: losses.Tversky(reduction=reduction, axis=0),
    "huber": lambda reduction: losses.Huber(reduction=reduction),
    "crossentropy": lambda reduction: losses.BinaryCrossentropy(reduction=reduction),
    "centred": lambda _: centred,
    "ranked": lambda _: ranked,
}


@hypothesis.settings(
    max_examples=6, deadline=None, derandomize=True, database=None, phases=["generate"]
)
@hypothesis.given(
    name=st.sampled_from(sorted(DRAWN)),
    reduction=st.sampled_from(["sum_over_batch_size", "sum", "mean_with_sample_weight"]),
    batch=st.integers(1, 11),
    devices=st.integers(2, 4),
    weights=st.none() | st.lists(st.sampled_from([0.5, 0.0, 2.0]), min_size=11, max_size=11),
)
def test_a_drawn_loss_equals_one_device(name, reduction, batch, devices, weights):
    has_rows = name not in ("dice", "tversky")
    data = (X, MASKS, *([np.float32(weights)] if weights and has_rows else []))
    compare(net(DRAWN[name](reduction), "sigmoid"), data, batch, strategy=strategy_of(devices))


BUILT_IN = [
    name
    for name, kind in vars(losses).items()
    if inspect.isclass(kind) and issubclass(kind, losses.Loss) and kind is not losses.Loss
]


UNLIKE_THE_REST = ("CTC", "SparseCategoricalFocalCrossentropy")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in UNLIKE_THE_REST)) for n in BUILT_IN],
)
def test_every_loss_in_keras_equals_one_device(name):
    loss = getattr(losses, name)()
    takes_classes = name.startswith(("Sparse", "Circle", "CategoricalGeneralized"))
    build, data = net(loss, "softmax"), (X, CLASSES if takes_classes else MASKS)
    if name == "CTC":
        build, data = tagger(loss), (TOKENS, TOKENS[:, :1])
    if name == "MeanAbsolutePercentageError":  # It divides by the targets.
        data = X, 10 + 10 * MASKS
    compare(build, data, strategy=strategy_of(4))


def contrastive(model, gather):
    def loss_fn(batch):
        mine = model(batch[0])
        return tf.reduce_logsumexp(mine @ tf.transpose(gather(mine)), 1)

    return loss_fn


def whole_scalar(model):
    def loss_fn(batch):
        every = dd.whole_batch({"p": model(batch[0]), "y": batch[1]})
        return tf.reduce_mean(ranked(every["y"], every["p"]))

    return loss_fn


def all_gather(tensor):
    return tf.distribute.get_replica_context().all_gather(tensor, axis=0)


OBJECTIVES = {
    "all_gather": lambda model: contrastive(model, all_gather),
    "whole_batch": lambda model: contrastive(model, dd.whole_batch),
    "scalar": whole_scalar,
    "undeclared": lambda model: contrastive(model, tf.identity),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OBJECTIVES)
def test_an_objective_on_the_whole_batch_equals_a_gradient_tape(case, mode, caplog):
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)
    alone = seeded(net(None))
    for batch in batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(OBJECTIVES[case](alone)(batch))
        for weight, gradient in zip(alone.weights, tape.gradient(loss, alone.weights), strict=True):
            weight.assign_sub(0.1 * gradient)
    with mode["strategy"].scope():
        split = seeded(net(None))
        entry = dd.Objective(OBJECTIVES[case](split), trains=split, optimizer=split.optimizer)
    dd.Trainer({"a": entry}, batches, **mode).train(3)
    assert_close(split.get_weights(), alone.get_weights())
    assert not caplog.records


def test_a_loss_fn_is_told_whether_it_trains():
    with strategy_of(2).scope():
        model = net(None, before=[lambda: layers.Dropout(0.5)])()

        def loss_fn(batch, training):
            return tf.reduce_mean((model(batch[0], training=training) - batch[1]) ** 2, 1)

        entry = dd.Objective(loss_fn, trains=model, optimizer=keras.optimizers.SGD(0.0))
    trainer, plain = dd.Trainer({"a": entry}, [(X, Y)]), np.mean((model(X) - Y) ** 2)
    assert trainer.evaluate([(X, Y)])["a"]["loss"] == pytest.approx(plain, rel=1e-5)
    assert trainer.train(1).metrics["a"]["loss"] != pytest.approx(plain, rel=1e-3)
