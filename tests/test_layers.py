import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.processes import python
from tests.toys import arrays, built, dataset, heads, strategy_of

WEIGHTS = {"1": 5, "2": 3, "3": 0, "4": 2}


def adding(**options):
    """A layer whose output on zeros is the picked entry's name."""
    choices = {name: keras.layers.Rescaling(1.0, float(name)) for name in WEIGHTS}
    return dd.RandomChoice(choices, weights=WEIGHTS, seed=0, **options)


def names(outputs):
    return [str(int(value)) for value in np.ravel(outputs)]


@pytest.mark.parametrize("per_example", [False, True])
def test_picks_follow_the_weights_with_and_without_xla(per_example):
    zeros, found = tf.zeros((20, 1)), []
    for jit_compile in (False, True):
        layer = adding(per_example=per_example)
        call = tf.function(lambda x, f=layer: f(x, training=True), jit_compile=jit_compile)
        found.append(np.stack([call(zeros) for _ in range(300)]))
    np.testing.assert_array_equal(*found)
    assert (np.ptp(found[0], axis=1).max() > 0) == per_example
    dd.testing.assert_frequencies(names(found[0] if per_example else found[0][:, 0]), WEIGHTS)


def test_in_a_pipeline_only_the_picked_entry_runs_and_shapes_stay():
    runs = tf.Variable(0)

    def counted(x):
        runs.assign_add(1)
        return x + 1

    layer = dd.RandomChoice([counted, tf.identity], seed=0)
    data = tf.data.Dataset.from_tensors(tf.zeros((2, 3))).repeat(100)
    data = data.map(lambda x: layer(x, training=True))
    assert data.element_spec.shape == (2, 3)
    assert 30 < sum(int(x[0, 0]) for x in data) == int(runs) < 70


@pytest.mark.parametrize("inference, expected", [("identity", 0), ("mean", 1.9), ("4", 4)])
def test_inference_does_what_it_says(inference, expected):
    assert float(adding(inference=inference)(tf.zeros((1, 1)))[0, 0]) == pytest.approx(expected)


@pytest.mark.parametrize("per_example", [False, True])
def test_replicas_agree_on_a_batch_and_differ_per_example(per_example):
    strategy = strategy_of(2)
    layer = built(strategy, adding, per_example=per_example)
    call = tf.function(lambda: strategy.run(lambda: layer(tf.zeros((8, 1)), training=True)))
    first, second = np.stack([call().values for _ in range(20)], 1)
    assert np.array_equal(first, second) != per_example and len(set(names(first))) == 3


def dense_choice():
    choices = [keras.layers.Dense(4, name=f"path{index}") for index in range(2)]
    return [dd.RandomChoice(choices, seed=1, inference="mean", name="choice")]


def test_a_step_trains_the_picked_entry_as_keras_does(mode):
    ours = built(mode["strategy"], heads, names="a", middle=dense_choice)["a"]
    plain = heads(names="a", middle=dense_choice)["a"]
    trainer, moved = dd.Trainer({"a": ours}, dataset(batch=11), **mode), []
    for step in range(1, 9):
        trainer.train(step)
        before = [path.kernel.numpy() for path in plain.get_layer("choice").choices]
        plain.train_on_batch(*arrays())
        after = [path.kernel.numpy() for path in ours.get_layer("choice").choices]
        moved.append(
            tuple(not np.allclose(a, b, atol=1e-6) for a, b in zip(before, after, strict=True))
        )
    assert set(moved) == {(True, False), (False, True)}
    for found, expected in zip(ours.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_a_fitted_model_loads_in_a_new_process(tmp_path):
    model = built(strategy_of(2), heads, names="a", middle=dense_choice)["a"]
    losses = model.fit(dataset(arrays(rows=12), 6), epochs=9, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    code = "import keras, numpy, distdispatch.layers\n"
    code += "print(float(keras.saving.load_model('model.keras')(numpy.ones((1, 3)))[0, 0]))"
    found = float(python("-c", code, cwd=tmp_path).stdout)
    assert found == pytest.approx(float(model(np.ones((1, 3)))[0, 0]))


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="'mean'"):
        adding(inference="maen")
    with pytest.raises(ValueError, match="one number for each"):
        dd.RandomChoice([tf.sin, tf.cos], weights=[1])
    with pytest.raises(ValueError, match="Entry 'crop' returns"):
        dd.RandomChoice({"crop": lambda x: x[:, :1]})(tf.zeros((2, 3)), training=True)
