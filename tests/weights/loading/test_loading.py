import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import distdispatch as dd
from tests import toys
from tests.weights.nets import KERAS_FORMATS, net, npz, randomized, same, saved

every_format = pytest.mark.parametrize("kind", KERAS_FORMATS)


@every_format
def test_an_encoder_and_a_decoder_come_from_two_files(kind, tmp_path):
    a, b = net("enc", "dec", "rest"), net("dec", seed=1)
    target, before = net("enc", "dec", "rest", seed=2), net("enc", "dec", "rest", seed=2)
    sources = [
        dd.Source(saved(a, tmp_path / "a", kind), include=["enc/*"]),
        saved(b, tmp_path / "b", kind),
    ]
    report = dd.load_into(target, sources)
    assert all(map(same, target.layers, [a.layers[0], b.layers[0], before.layers[2]]))
    assert (report.untouched, report.by_structure) == (["rest/kernel", "rest/bias"], [])
    assert report.origin["dec/kernel"] == sources[1]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.permutations("abcd"), st.permutations("abce"), st.sampled_from(KERAS_FORMATS))
def test_named_layers_match_in_any_order(tmp_path_factory, ours, theirs, kind):
    source, target = net(*ours), net(*theirs, seed=1)
    dd.load_into(target, saved(source, tmp_path_factory.mktemp("m") / "m", kind))
    assert all(same(target.get_layer(name), source.get_layer(name)) for name in "abc")
    assert not same(target.get_layer("e"), source.get_layer("d"))


def zoo(seed):
    """Automatic names throughout, and layers inside layers."""
    head = layers.Dense(4)
    x = inputs = keras.Input((5,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(layers.Embedding(9, 4)(x))
    x = layers.MultiHeadAttention(1, 4)(x, x)
    x = layers.MultiHeadAttention(1, 4)(x, x)
    x = keras.Sequential([layers.Dense(4), layers.Dropout(0.1), layers.BatchNormalization()])(x)
    return randomized(keras.Model(inputs, head(layers.Dense(4)(x))), seed)


@every_format
def test_automatic_names_match_where_the_whole_structure_agrees(kind, tmp_path):
    source, target = zoo(0), zoo(1)
    report = dd.load_into(target, saved(source, tmp_path / "m", kind))
    assert same(target, source) and len(report.by_structure) == len(target.weights)


@every_format
def test_automatic_names_in_another_structure_raise_with_a_rename_that_works(kind, tmp_path):
    source, target = net(None), net(None, None, seed=1)
    target.layers[0].name = source.layers[0].name  # The same automatic name proves nothing.
    path = saved(source, tmp_path / "m", kind)
    with pytest.raises(ValueError, match="rename=") as caught:
        dd.load_into(target, path)
    assert same(target, net(None, None, seed=1))
    old = re.search(r"rename=\{'(.*?)'", str(caught.value))[1]
    dd.load_into(target, dd.Source(path, rename={old: target.layers[1].name}))
    assert same(target.layers[1], source) and not same(target.layers[0], source)


class Pair(keras.Model):
    def __init__(self, order):
        super().__init__()
        for attribute in order:
            setattr(self, attribute, layers.Dense(3))
        self.blocks = [layers.Dense(3), layers.Dense(3)]
        self.scale = self.add_weight((), "ones")

    def call(self, x):
        return self.scale * self.blocks[1](self.blocks[0](self.b(self.a(x))))


def test_a_subclassed_model_matches_by_attribute(tmp_path):
    source, target, x = Pair("ab"), Pair("ba"), np.ones((1, 3))
    source(x)
    path = saved(randomized(source, 0), tmp_path / "m")
    with pytest.raises(ValueError, match="Build the model"):
        dd.load_into(target, path)
    target(x)
    assert dd.load_into(target, path).untouched == []
    np.testing.assert_array_equal(target(x), source(x))


def nested(seed, frozen=None):
    inner = net("one", "two", name="encoder")
    model = randomized(
        keras.Sequential([keras.Input((3,)), inner, layers.Dense(3, name="head")]), seed
    )
    if frozen:
        inner.get_layer(frozen).trainable = False
    return model


@every_format
def test_weights_land_in_the_right_layers_whatever_is_frozen(kind, tmp_path):
    source, target = nested(0, frozen="one"), nested(1, frozen="two")
    dd.load_into(target, saved(source, tmp_path / "m", kind))
    np.testing.assert_array_equal(target(np.ones((1, 3))), source(np.ones((1, 3))))


def test_a_part_loads_into_the_whole_and_the_whole_into_a_part(tmp_path):
    part = net(None, None, name="encoder")
    whole = keras.Sequential(
        [keras.Input((3,)), net(None, None, name="encoder", seed=1), layers.Dense(3, name="head")]
    )
    dd.load_into(whole, saved(part, tmp_path / "part"))
    assert same(whole.layers[0], part)
    for target, expected in (
        (net(None, None, name="encoder", seed=2), part),
        (net("head").layers[0], whole.layers[1]),
    ):
        dd.load_into(target, saved(whole, tmp_path / "whole"))
        assert same(target, expected)


@every_format
def test_one_tensor_seeds_several_independent_variables(kind, tmp_path):
    source, target = net("tower"), net("left", "right", seed=1)
    path = saved(source, tmp_path / "m", kind)
    dd.load_into(target, [dd.Source(path, rename={"tower": side}) for side in ("left", "right")])
    target.layers[0].kernel.assign_add(np.ones((3, 3)))
    assert same(target.layers[1], source) and not same(target.layers[0], source)


@pytest.mark.parametrize("new", ["second", "layers/dense_1"])
def test_a_rename_also_takes_stored_names(new, tmp_path):
    source, target = net(None), net("first", "second", seed=1)
    dd.load_into(target, dd.Source(saved(source, tmp_path / "m"), rename={"layers/dense": new}))
    assert same(target.layers[1], source) and not same(target.layers[0], source)


def test_statistics_load_into_every_replica_and_predictions_match(tmp_path):
    def build():
        return keras.Sequential(
            [keras.Input((3,)), layers.Normalization(), layers.BatchNormalization()]
        )

    source, target, x = (
        randomized(build(), 0),
        toys.built(toys.strategy_of(2), build),
        toys.arrays()[0],
    )
    source.layers[0].finalize_state()
    dd.load_into(target, saved(source, tmp_path / "m"))
    dd.testing.assert_replicas_equal(target)
    np.testing.assert_allclose(target(x), source(x), rtol=1e-6)


@pytest.mark.parametrize(
    "options, nearest",
    [
        ({"include": "haed/*"}, "head"),
        ({"exclude": "encc"}, "enc"),
        ({"rename": {"hed": "x"}}, "head"),
        ({"rename": {"head": "heads", "enc": "e"}}, "head/kernel"),
    ],
)
def test_whatever_matches_nothing_raises_with_the_nearest_names(options, nearest, tmp_path):
    with pytest.raises(ValueError, match=f"Did you mean '{nearest}"):
        dd.load_into(
            net("enc", "head"),
            dd.Source(saved(net("head", "enc"), tmp_path / "m", "h5"), **options),
        )


def test_a_name_that_only_shares_its_path_is_not_suggested(tmp_path):
    path = npz(tmp_path / "m", **{"encoder/block/query/kernel": 1.0})
    for source in (path, dd.Source(path, include="encoder/block/value/kernel")):
        with pytest.raises(ValueError, match="query") as caught:
            dd.load_into({"encoder/block/key/kernel": tf.Variable(0.0)}, source)
        assert "Did you mean" not in str(caught.value)


@every_format
@pytest.mark.parametrize("names", [("enc", "head"), (None, None)])
def test_a_resized_head_loads_nothing_unless_it_is_skipped(kind, names, tmp_path):
    source = net(*names)
    target = keras.Sequential(
        [keras.Input((3,)), layers.Dense(3, name=names[0]), layers.Dense(5, name=names[1])]
    )
    path, head = saved(source, tmp_path / "m", kind), target.layers[1].name
    with pytest.raises(ValueError, match=rf"{head}/kernel.*\(3, 3\).*\(3, 5\)"):
        dd.load_into(target, path)
    assert not same(target.layers[0], source.layers[0])
    assert set(dd.load_into(target, path, on_mismatch="skip").skipped) == {
        f"{head}/kernel",
        f"{head}/bias",
    }
    assert same(target.layers[0], source.layers[0])


def test_positions_are_not_trusted_between_layers_with_other_variables(tmp_path):
    source, target = (
        keras.Sequential([keras.Input((3,)), layers.BatchNormalization(scale=s, name="bn")])
        for s in (False, True)
    )
    with pytest.raises(ValueError, match="3 variable"):
        dd.load_into(target, saved(source, tmp_path / "m"))


@pytest.mark.parametrize(
    "value, dtype",
    [(0.5, "int32"), (0.1, "float32"), (1e9, "float16"), (-1, "uint64"), ("1", "float32")],
)
def test_a_lossy_cast_raises_before_anything_is_assigned(value, dtype, tmp_path):
    target = {"a": tf.Variable(0.0), "b": tf.Variable(tf.zeros((), dtype))}
    with pytest.raises(ValueError, match=r"'b'.*cast"):
        dd.load_into(target, npz(tmp_path / "m", a=2.0, b=value))
    assert target["a"] == 0
    dd.load_into(target, npz(tmp_path / "m", a=2.0, b=3.0))
    assert (target["a"], target["b"]) == (2, 3)


def test_an_unbuilt_model_raises(tmp_path):
    with pytest.raises(ValueError, match="Build the model"):
        dd.load_into(
            keras.Sequential([layers.Dense(3, name="enc")]), saved(net("enc"), tmp_path / "m")
        )


class Module(tf.Module):
    def __init__(self, value):
        self.parts = [tf.Variable(value), tf.Variable(value + 1)]
        self.dense = net("inner", seed=int(value)).layers[0]


def test_a_module_matches_by_attribute_under_any_one_root(tmp_path):
    one, other, target = Module(1.0), Module(5.0), Module(9.0)
    path = tf.train.Checkpoint(one=one, other=other).save(tmp_path / "m")
    with pytest.raises(ValueError, match="ambiguous"):
        dd.load_into(target, path)
    assert dd.load_into(target, dd.Source(path, include="other/*")).untouched == []
    assert target.parts == [5, 6] and same(target.dense, other.dense)


def test_variables_of_one_name_are_ambiguous(tmp_path):
    with pytest.raises(ValueError, match="ambiguous"):
        dd.load_into(
            [tf.Variable(0.0, name="w"), tf.Variable(0.0, name="w")], npz(tmp_path / "m", w=1.0)
        )


def test_a_list_of_keras_variables_and_a_tensorflow_1_graph_are_targets(tmp_path):
    source, target = net("enc", "head"), net("head", "enc", seed=1)
    dd.load_into(target.weights, saved(source, tmp_path / "m"))
    assert same(target.layers[0], source.layers[1])
    path = tf.train.Checkpoint(w=tf.Variable(4.0)).write(tmp_path / "w")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dd.load_into([variable := tf.compat.v1.Variable(0.0, name="w")], path)
        assert session.run(variable) == 4


def test_optimizer_state_loads_when_asked_for_and_only_where_it_fits(tmp_path):
    source, target = net("enc"), net("enc", seed=1)
    for model in (source, target):
        model.compile("adam", "mse")
    source.optimizer.apply([tf.ones(weight.shape) for weight in source.weights], source.weights)
    wanted = dd.Source(saved(source, tmp_path / "m"), optimizer_state=True)
    with pytest.raises(ValueError, match=r"optimizer\.build"):
        dd.load_into(target, wanted)
    target.optimizer.build(target.weights)
    dd.load_into(target, wanted.path)
    assert target.optimizer.iterations == 0
    dd.load_into(target, wanted)
    toys.assert_identical(target.optimizer.variables, source.optimizer.variables)


def test_a_run_directory_is_a_source(tmp_path):
    models = {**toys.heads("adam"), "x": net(None, "out"), "y": net(None, "out", seed=1)}
    for name in "xy":
        models[name].compile("sgd", "mse")
    dd.Trainer(models, toys.dataset(), directory=tmp_path, policy=dd.policies.cycle()).train(2)
    target = toys.heads()["b"]
    assert dd.load_into(target, dd.Source(tmp_path, include="b/*")).untouched == [] and same(
        target, models["b"]
    )
    np.testing.assert_array_equal(dd.open_weights(tmp_path)["head_a/bias"], models["a"].weights[-1])
    target = net(None, "out", seed=2)
    with pytest.raises(ValueError, match="ambiguous"):
        dd.load_into(target, tmp_path)
    dd.load_into(target, dd.Source(tmp_path, include="y/*"))
    assert same(target, models["y"])
