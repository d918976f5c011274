"""Layers of every kind that a cut could get wrong, and a comparison with Keras on one device."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import distdispatch as dd
from tests.toys import assert_close, built

RNG = np.random.default_rng(3)
X, Y = RNG.normal(size=(16, 3)).astype("f"), RNG.normal(size=(16, 1)).astype("f")


def in_batches(*arrays):
    """Batches of 7, 8 and 1 rows: uneven shards, even ones and empty ones."""
    return [tuple(a[rows] for a in arrays) for rows in (slice(7), slice(7, 15), slice(15, 16))]


BATCHES = in_batches(X, Y)


class Apply(layers.Layer):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


class Penalty(Apply):
    def call(self, x):
        self.add_loss(0.1 * self.function(x**2))
        return x


class Remember(Apply):
    """Keeps `function(its state, the batch)`."""

    def __init__(self, function, kind="float32"):
        super().__init__(function)
        self.state = self.add_weight((), "zeros", kind, trainable=False)

    def call(self, x):
        self.state.assign(self.function(self.state, x))
        return x + 0.01 * ops.cast(self.state, x.dtype)


class Draw(Apply):
    """Adds `function(x, seeds)`."""

    def __init__(self, function):
        super().__init__(function)
        self.seeds = keras.random.SeedGenerator()

    def call(self, x):
        return x + ops.cast(self.function(x, self.seeds), x.dtype)


@tf.custom_gradient
def clipping_its_gradient(x):
    return tf.identity(x), lambda gradient: tf.clip_by_norm(gradient, 0.1)


@tf.custom_gradient
def reversing_its_gradient(x):
    return tf.identity(x), tf.negative


def as_sequence(*inner):
    return keras.Sequential([layers.Reshape((2, 2)), *inner, layers.Reshape((4,))])


def attend(x, attention):
    rows = ops.reshape(x, (-1, 2, 2))
    return ops.reshape(attention(rows, rows), (-1, 4))


class Attention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(3, 2, dropout=0.3)

    def call(self, x):
        return attend(x, self.attention)


# Each maps rows of four numbers to rows of four numbers.
STAY_CUT = {
    "dropout": lambda: layers.Dropout(0.5),
    "dropout_of_odd_width": lambda: keras.Sequential(
        [layers.Dense(5), layers.Dropout(0.5), layers.Dense(4)]
    ),
    "shared_mask": lambda: layers.Dropout(0.5, noise_shape=(1, 4)),
    "noise": lambda: layers.GaussianNoise(0.5),
    "attention": Attention,
    "recurrent": lambda: as_sequence(
        layers.LSTM(2, return_sequences=True, dropout=0.3, recurrent_dropout=0.3)
    ),
    "rows_last": lambda: Draw(
        lambda x, seeds: ops.transpose(keras.random.uniform((4, ops.shape(x)[0]), seed=seeds))
    ),
    "whole_numbers": lambda: Draw(lambda x, s: keras.random.randint(ops.shape(x), 0, 3, seed=s)),
    "choice": lambda: dd.RandomChoice([layers.Dropout(0.5), layers.GaussianNoise(0.5)]),
    "choice_per_row": lambda: dd.RandomChoice([ops.tanh, ops.sin], per_example=True),
    "batch_norm": layers.BatchNormalization,
    "synchronized": lambda: layers.BatchNormalization(synchronized=True),
    "centre": lambda: Apply(lambda x: x - ops.mean(x, 0)),
    "summed_penalty": lambda: Penalty(ops.sum),
    "largest_penalty": lambda: Penalty(ops.max),
    "counter": lambda: Remember(lambda n, x: n + ops.cast(ops.shape(x)[0], "int32"), "int32"),
    "moving_mean": lambda: Remember(lambda mean, x: 0.5 * mean + ops.mean(x)),
    "row_numbers": lambda: Apply(
        lambda x: x + ops.arange(ops.shape(x)[0], dtype="float32")[:, None]
    ),
    "folded_rows": lambda: Apply(
        lambda x: ops.reshape(ops.softmax(ops.reshape(x, (-1, 2))), (-1, 4))
    ),
    "swish": lambda: layers.Activation("silu"),
    "reversed_gradient": lambda: Apply(reversing_its_gradient),
    "in_a_function": lambda: Apply(tf.function(lambda x: tf.nn.softmax(x) * x)),
    "neighbours": lambda: Apply(lambda x: x + ops.roll(x, 1, 0)),
    "running_maximum": lambda: Remember(lambda top, x: ops.maximum(top, ops.max(x))),
    "branch_on_the_batch": lambda: Apply(
        lambda x: tf.cond(tf.reduce_max(x) > 1, lambda: x / 2, lambda: x)
    ),
    "shuffled_rows": lambda: Draw(lambda x, seeds: keras.random.shuffle(x, seed=seeds)),
}
UNCUT = {
    "rolled_rows": lambda: Apply(lambda x: ops.roll(x, 1, 0)),
    "clipped_gradient": lambda: Apply(clipping_its_gradient),
    "python": lambda: Apply(
        lambda x: x + tf.reshape(tf.numpy_function(np.median, [tf.stop_gradient(x)], x.dtype), [])
    ),
}
KINDS = STAY_CUT | UNCUT


def net(*middle, kind=keras.Sequential, inputs=None, loss="mse", optimizer=None, **options):
    """Returns a function that builds it. `middle` are functions that make layers."""

    def build():
        keras.utils.set_random_seed(0)
        first = [keras.Input((3,)), layers.Dense(4, "tanh")] if inputs is None else inputs()
        model = kind([*first, *(make() for make in middle), layers.Dense(1)])
        made = optimizer() if optimizer else keras.optimizers.SGD(0.1)
        metrics = [make() for make in options.get("metrics", ())] or None
        model.compile(made, loss, metrics=metrics, jit_compile=options.get("jit_compile", False))
        return model

    return build


def random_net(kinds):
    """Clips, so that no combination diverges."""
    return net(*map(KINDS.get, kinds), optimizer=lambda: keras.optimizers.SGD(0.1, clipnorm=1.0))


def by_keras(build, batches=BATCHES, traced=False):
    """Returns the variables after a step on each batch, and the metrics over all."""
    model = build()
    model.optimizer.build(model.trainable_variables)
    step = model.train_step  # For so few steps, eager is quicker.
    if traced or model.jit_compile:
        specs = tuple(tf.TensorSpec([None, *one.shape[1:]], one.dtype) for one in batches[0])
        step = tf.function(step, input_signature=[specs], jit_compile=model.jit_compile or None)
    for batch in batches:
        logs = step(tuple(map(tf.convert_to_tensor, batch)))
    return [variable.numpy() for variable in model.variables], logs


def by_trainer(build, strategy, batches=BATCHES, **options):
    model = built(strategy, build)
    report = dd.Trainer({"a": model}, batches, strategy=strategy, **options).train(len(batches))
    dd.testing.assert_replicas_equal(model)
    return [variable.numpy() for variable in model.variables], report.metrics["a"]


def assert_same(found, expected, atol=2e-5):
    assert_close(found[0], expected[0], atol)
    for name, value in found[1].items():
        np.testing.assert_allclose(value, expected[1][name], 1e-4, 1e-5, err_msg=name)


def compare(build, strategy, batches=BATCHES, traced=False, **options):
    assert_same(by_trainer(build, strategy, batches, **options), by_keras(build, batches, traced))


def is_uncut(caplog):
    return any("runs uncut" in message for message in caplog.messages)
