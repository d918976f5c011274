"""Fails when TensorFlow or Keras changes a private interface that the package uses."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.compat import datasets as data_compat
from distdispatch.compat import keras as keras_compat
from distdispatch.compat import layers as layers_compat
from distdispatch.compat import losses as losses_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.compat import tensorflow as tf_compat
from tests.toys import arrays, heads, strategy_of


def test_what_tensorflow_says_of_itself():
    assert tf_compat.has_kernel("AddV2") and not tf_compat.has_kernel("NoSuchOp")
    assert tf_compat.reduces_on_one_device(strategy_of(2)) and tf_compat.has_started()
    assert not tf_compat.reduces_on_one_device(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_xla_is_recognised(jit_compile):
    function = tf.function(lambda: tf.constant(tf_compat.inside_xla()), jit_compile=jit_compile)
    assert bool(function()) == tf_compat.is_compiled(function) == jit_compile


def test_a_flat_call_runs_converted_control_flow_with_its_captures():
    offset = tf.Variable(1.0)

    def shifted(x):
        if x > 0:
            x += offset
        return x

    function = tf.function(tf_compat.with_autograph(shifted), autograph=False)
    call = tf_compat.flat_caller(function.get_concrete_function(tf.TensorSpec([])))
    assert [float(call([tf.constant(x)])[0]) for x in (2.0, -2.0)] == [3, -2]


def test_tapes_record_outside_any_graph():
    x = tf.constant(3.0)
    assert not tf_compat.tape_is_recording()
    with tf_compat.outside_any_graph(), tf.GradientTape() as tape:
        tape.watch(x)
        assert tf_compat.tape_is_recording() and tape.gradient(x * x, x) == 6


def test_a_position_moves_to_another_iterator():
    first, second = (iter(tf.data.Dataset.range(5)) for _ in range(2))
    next(first)
    data_compat.restore_position(second, data_compat.save_position(first))
    assert int(data_compat.flat_reader(second)()[0]) == 1


def test_the_stages_of_a_dataset_show_their_settings_and_ops():
    numbers = tf.data.Dataset.range(5)
    dataset = numbers.shuffle(4, seed=1).map(lambda _: tf.random.uniform([]))
    mapped, shuffled, source = data_compat.stages_of(dataset)
    assert source is numbers and data_compat.kind_of(shuffled) == "Shuffle"
    assert data_compat.settings_of(shuffled)["buffer_size"] == 4
    assert "RandomUniform" in [node.op for node in data_compat.nodes_of(mapped)]


def test_a_keras_variable_is_stored_elsewhere_for_a_while():
    variable, storage = keras.Variable(1.0), tf.Variable(5.0)
    with keras_compat.stored_in([(variable, storage)]):
        variable.assign_add(1.0)
    assert (variable.numpy(), storage.numpy()) == (1, 6)


def test_the_parts_of_a_model_and_an_optimizer_are_found():
    metric = keras.metrics.MeanAbsoluteError()
    model = heads(
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), metrics=[metric]
    )["a"]
    (inner,) = optimizers_compat.inner_optimizers(model.optimizer)
    inner.build(model.weights)
    assert list(map(id, optimizers_compat.optimized_variables(inner))) == list(
        map(id, model.weights)
    )
    assert "_distribution_strategy" in vars(inner)
    assert keras_compat.compiled_metrics(model) == [metric]
    assert layers_compat.sublayers(model) == model.layers and not layers_compat.own_weights(model)
    names, ids = layers_compat.saved_layout(model)
    assert (names["layers/dense"], ids["layers/dense/vars/0"]) == ("trunk", id(model.weights[0]))


def test_a_models_loss_is_computed_as_in_its_train_step():
    model, (x, y) = heads()["a"], arrays()
    predicted = keras_compat.forward(model, x, training=True)
    loss, _ = losses_compat.loss_with_parts(model, (x, y, predicted, None), training=True)
    assert float(loss) == pytest.approx(np.mean((predicted - y) ** 2))
    assert keras_compat.metrics_besides_losses(model) == []


def test_unseeded_draws_come_from_the_given_generator():
    with keras_compat.global_seeds_from(keras.random.SeedGenerator(3)):
        drawn = keras.random.normal([4])
    np.testing.assert_array_equal(
        drawn, keras.random.normal([4], seed=keras.random.SeedGenerator(3))
    )


def test_no_patch_outlasts_a_call():
    def patchable():
        loss_module = sys.modules["keras.src.losses.loss"]
        count = tf.distribute.Strategy.num_replicas_in_sync
        return count, loss_module.reduce_weighted_values, tf.__internal__.smart_cond.smart_cond

    before = patchable()
    rate = keras.optimizers.schedules.CosineDecay(0.1, 5)
    with strategy_of(2).scope():
        model = heads(lambda: keras.optimizers.AdamW(rate), names="a", metrics=["mae"])["a"]
    dd.Trainer({"a": model}, [arrays()]).train(1)
    assert patchable() == before
    parts = [*model.layers, *model.metrics, model.optimizer, model._compile_loss]
    assert not any({"call", "update_state", "update_step"} & {*vars(p)} for p in parts)
