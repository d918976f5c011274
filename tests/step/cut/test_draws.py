"""Random draws depend neither on the devices nor on where a run was resumed."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from tests.marks import slow_but
from tests.step.cut.models import BATCHES, RNG, Y, compare, in_batches, is_uncut, net
from tests.toys import assert_close, assert_identical, strategy_of

IMAGES = RNG.random((16, 6, 6, 3)).astype("f")
SETTINGS = {
    "RandomCrop": {"height": 4, "width": 4},
    "RandomPosterization": {"factor": 4, "value_range": (0, 1)},
    "RandomTranslation": {"height_factor": 0.2, "width_factor": 0.2},
    "RandomZoom": {"height_factor": 0.2},
    "RandomColorJitter": {"value_range": (0, 1), "brightness_factor": 0.2, "hue_factor": 0.2},
    "RandomShear": {"x_factor": 0.2},
    "AugMix": {"value_range": (0, 1), "num_chains": 1, "chain_depth": 1},
    "RandAugment": {"value_range": (0, 1), "num_ops": 1},
}
NOT_FOR_IMAGES = ("SpatialDropout1D", "SpatialDropout3D")
RANDOM_LAYERS = [
    name
    for name, kind in sorted(vars(layers).items())
    if inspect.isclass(kind)
    and "seed" in inspect.signature(kind.__init__).parameters
    and not issubclass(kind, layers.RNN)
    and not name.endswith(("Cell", "Attention", "Layer", *NOT_FOR_IMAGES))
]


def random_layer(name):
    kind = getattr(layers, name)
    usual = {"factor": 0.3, "rate": 0.3, "stddev": 0.3, "value_range": (0, 1)}
    known = inspect.signature(kind.__init__).parameters
    return kind(**SETTINGS.get(name, {key: usual[key] for key in usual if key in known}))


@pytest.mark.parametrize("name", slow_but(RANDOM_LAYERS, ["RandomFlip"]))
def test_every_random_layer_in_keras_equals_one_device(name, caplog):
    def inputs():
        return [keras.Input((6, 6, 3)), random_layer(name), layers.Flatten()]

    build = net(inputs=inputs, optimizer=lambda: keras.optimizers.SGD(0.01))
    compare(build, strategy_of(3), in_batches(IMAGES, Y), traced=True)
    usual = ("Dropout", "Noise", "Flip", "Rotation", "Translation", "Zoom", "Contrast", "Crop")
    assert not (is_uncut(caplog) and name.endswith(usual)), caplog.messages


def in_a_loop(x):
    turn = tf.while_loop(
        lambda turn, total: turn < 2,
        lambda turn, total: (turn + 1, tf.random.normal(tf.shape(x)) - total),
        (0, tf.zeros_like(x)),
    )
    return turn[1]


NOISES = {
    "uniform": lambda x: tf.random.uniform(tf.shape(x)),
    "normal": lambda x: tf.random.normal(tf.shape(x)),
    "truncated": lambda x: tf.random.truncated_normal(tf.shape(x)),
    "whole_numbers": lambda x: tf.cast(tf.random.uniform(tf.shape(x), 0, 9, tf.int32), "float32"),
    "gamma": lambda x: tf.random.gamma(tf.shape(x), 2.0),
    "poisson": lambda x: tf.random.poisson(tf.shape(x), 2.0),
    "categorical": lambda x: tf.cast(tf.random.categorical(x, 3), "float32"),
    "shuffle": tf.random.shuffle,
    "one_for_all": lambda x: tf.random.normal([]) + 0 * x,
    "dropout": lambda x: tf.nn.dropout(x, 0.5),
    "unseeded_keras": lambda x: keras.random.normal(keras.ops.shape(x)),
    "in_a_function": tf.function(lambda x: tf.random.normal(tf.shape(x))),
    "in_a_branch": lambda x: tf.cond(
        tf.random.uniform([]) < 2, lambda: tf.random.normal(tf.shape(x)), lambda: x
    ),
    "in_a_loop": in_a_loop,
}


def trained(noise, *runs, directory=None):
    """Each of `runs` is a number of devices, and the step up to which they train."""
    for devices, until in runs:
        with strategy_of(devices).scope():
            model = net()()
            entry = dd.Objective(
                lambda batch, model=model: (model(batch[0] + noise(batch[0])) - batch[1]) ** 2,
                trains=model,
                optimizer=keras.optimizers.SGD(0.02),
            )
        dd.Trainer({"a": entry}, BATCHES, directory=directory).train(until)
    return model.get_weights()


@pytest.mark.parametrize("name", slow_but(NOISES, ["in_a_function"]))
def test_tensorflows_own_draws_go_on_alike_after_a_resume_on_other_devices(name, tmp_path):
    expected = trained(NOISES[name], (1, 4))
    assert_close(trained(NOISES[name], (2, 2), (3, 4), directory=tmp_path), expected)


@pytest.mark.slow
def test_a_resume_on_the_same_devices_is_bit_identical(tmp_path):
    resumed = trained(NOISES["normal"], (2, 2), (2, 4), directory=tmp_path)
    assert_identical(resumed, trained(NOISES["normal"], (2, 4)))


@pytest.mark.parametrize("name", slow_but(["uniform", "in_a_function", "in_a_loop"], ["uniform"]))
def test_draws_differ_between_calls_rows_and_steps(name):
    with strategy_of(2).scope():
        table = tf.Variable(tf.zeros((2, 4, 1)))

        def loss_fn(rows):
            ones = tf.ones_like(rows, "float32")[:, None]
            return sum(tf.gather(table[call], rows) * NOISES[name](ones) for call in range(2))

        entry = dd.Objective(loss_fn, trains=table, optimizer=keras.optimizers.SGD(4.0))
    trainer, drawn = dd.Trainer({"a": entry}, [np.arange(4)]), []
    for step in (1, 2):
        table.assign(tf.zeros_like(table))
        trainer.train(step)
        drawn += table.numpy().ravel().tolist()
    assert len(set(drawn) - {0}) == 16


def test_dividing_by_the_number_of_replicas_changes_nothing():
    def weights(devices):
        strategy = strategy_of(devices)
        with strategy.scope():
            model = net()()
            entry = dd.Objective(
                lambda batch: (model(batch[0]) - batch[1]) ** 2 / strategy.num_replicas_in_sync,
                trains=model,
                optimizer=model.optimizer,
            )
        dd.Trainer({"a": entry}, BATCHES).train(3)
        return model.get_weights()

    assert_close(weights(2), weights(1))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_sampler_that_cannot_resume_is_refused_where_a_run_may(tmp_path, is_saved):
    table = tf.Variable(tf.ones((9, 3)))

    def loss_fn(rows):
        labels = tf.zeros_like(rows[:, :1], tf.int64)
        return tf.nn.sampled_softmax_loss(table, tf.zeros(9), labels, rows, 4, 9)

    entry = dd.Objective(loss_fn, trains=table, optimizer=keras.optimizers.SGD())
    trainer = dd.Trainer(
        {"a": entry}, [np.ones((2, 3), "f")], directory=tmp_path if is_saved else None
    )
    if is_saved:
        with pytest.raises(ValueError, match=r"LogUniformCandidateSampler.*sampled_values"):
            trainer.train(1)
    else:
        assert trainer.train(1).step == 1
