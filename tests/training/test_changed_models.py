"""Changes to the models take effect at the next step."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.toys import assert_close, assert_identical, built, heads, state_of, weights_of
from tests.training.runs import X, Y


def freeze(models):
    models["a"].get_layer("trunk").trainable = False


def unfreeze(models):
    models["a"].get_layer("trunk").trainable = True


def compile_again(models, names="ab", loss="mae"):
    with models["a"].distribute_strategy.scope():
        optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
        for name in names:
            models[name].compile(optimizer, loss)


def add_lora(models):
    with models["a"].distribute_strategy.scope():
        keras.utils.set_random_seed(1)
        models["a"].get_layer("trunk").enable_lora(2)


def trainer_of(models, **options):
    return dd.Trainer(models, [(X, Y)], policy=dd.policies.cycle(), **options)


def by_keras(models, steps):
    """Takes steps in turn with plain Keras, whose optimizers must know every variable at once."""
    variables = {id(v): v for model in models.values() for v in model.trainable_weights}
    if not models["a"].optimizer.built:
        models["a"].optimizer.build(list(variables.values()))
    for step in range(steps):
        models["ab"[step % 2]].train_on_batch(X, Y)


@pytest.mark.slow
@pytest.mark.parametrize("in_callback", [pytest.param(False, marks=pytest.mark.slow), True])
def test_each_phase_trains_as_keras_does_after_compiling_again(in_callback, mode):
    def change(models, step):
        {2: freeze, 4: unfreeze, 6: add_lora}[step](models)
        compile_again(models)

    expected, models = heads(), built(mode["strategy"], heads)
    trainer = trainer_of(models, steps_per_loop=2, **mode)
    if in_callback:
        trainer.train(8, callbacks=[lambda report: report.step < 8 and change(models, report.step)])
    by_keras(expected, 2)
    for step in (2, 4, 6):
        change(expected, step)
        by_keras(expected, 2)
        if not in_callback:
            trainer.train(step)
            change(models, step)
    trainer.train(8)
    assert_close(weights_of(models), weights_of(expected))


@pytest.mark.slow
def test_freezing_and_unfreezing_need_no_compile_and_keep_the_optimizers_state(mode):
    def moves(until):
        before = trunk.get_weights()[0]
        trainer.train(until)
        return bool((trunk.get_weights()[0] != before).any())

    models = built(mode["strategy"], heads, "adam")
    trunk = models["a"].get_layer("trunk")
    freeze(models)
    trainer = trainer_of(models, **mode)
    assert not moves(2)
    unfreeze(models)
    assert moves(3)
    freeze(models)
    assert not moves(4)
    assert models["a"].optimizer.iterations.numpy() == 4


def test_only_the_entry_that_changed_is_traced_again(caplog):
    models = heads()
    trainer = trainer_of(models)
    trainer.train(2)
    with caplog.at_level(logging.INFO, "distdispatch"):
        compile_again(models, names="b")
        trainer.train(4)
        models["b"].get_layer("head_b").trainable = False
        trainer.train(6)
    assert caplog.messages == ["step 3  tracing 'b'", "step 5  tracing 'b'"]


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return self.dense(x)


def unbuilt():
    net = Net()
    net.compile("adam", "mse")
    return {"a": net}


def test_an_unbuilt_model_is_built_from_its_first_batch_and_resumes(mode, tmp_path):
    batches, expected = [(X[:6], Y[:6]), (X[6:], Y[6:])], unbuilt()
    for batch in batches * 2:
        expected["a"].train_on_batch(*batch)
    for until in (1, 4):
        models = built(mode["strategy"], unbuilt)
        dd.Trainer(models, batches, directory=tmp_path, **mode | {"strategy": None}).train(until)
    assert_close(state_of(models), state_of(expected))


def test_an_entry_that_is_traced_again_and_again_is_named_with_its_shapes(caplog):
    scale = keras.Variable(1.0)
    objective = dd.Objective(
        lambda x: keras.ops.reshape(x * scale, [keras.ops.shape(x)[0]]),
        trains=[scale],
        optimizer=keras.optimizers.SGD(),
    )
    dd.Trainer({"a": objective}, [np.ones([2] + [1] * rank, "f") for rank in range(6)]).train(6)
    [warning] = [message for message in caplog.messages if "again and again" in message]
    assert "'a'" in warning and "1, 1, 1) to float32 of shape" in warning


def slower_trunk():
    rates = {"trunk/.*": keras.optimizers.Adam(1e-3, name="trunk")}
    others = keras.optimizers.Adam(0.1, name="heads")
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(others, rates))


@pytest.mark.slow
def test_entries_that_share_a_multi_optimizer_train_as_under_its_parts_and_resume(mode, tmp_path):
    expected, slow = heads(), keras.optimizers.Adam(1e-3)
    # An Adam for each head, since a variable's bias correction counts its own updates.
    for model, fast in [(model, keras.optimizers.Adam(0.1)) for model in expected.values()] * 2:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        gradients = tape.gradient(loss, model.weights)
        slow.apply(gradients[:2], model.weights[:2])
        fast.apply(gradients[2:], model.weights[2:])
    states = {}
    for until in (2, 3, 4):
        models = built(mode["strategy"], heads, slower_trunk)
        report = trainer_of(models, directory=tmp_path, **mode).train(until)
        states[until] = models["b"].get_weights()
    assert_close(weights_of(models), weights_of(expected))
    assert report.learning_rates["b"] == pytest.approx({"trunk": 1e-3, "heads": 0.1})
    assert_identical(states[3][2:], states[2][2:])  # The idle head, though it has momentum.
    assert 0 < np.abs(states[3][0] - states[2][0]).max() < 2e-3
