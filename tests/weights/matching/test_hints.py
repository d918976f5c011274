"""A rename that an error suggests works when it is pasted."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import distdispatch as dd
from tests.weights.nets import (
    KERAS_FORMATS,
    net,
    npz,
    randomized,
    same,
    saved,
    suggested_rename,
)

MAKERS = {
    "dense": lambda: layers.Dense(2),
    "norm": layers.LayerNormalization,
    "gru": lambda: layers.GRU(2, return_sequences=True),
    "both_ways": lambda: layers.Bidirectional(layers.SimpleRNN(1, return_sequences=True)),
    "nested": lambda: keras.Sequential([layers.Dense(2), layers.Dense(2)]),
}


def chain(kinds, seed):
    return randomized(keras.Sequential([keras.Input((1, 2)), *(MAKERS[k]() for k in kinds)]), seed)


def stored(model, folder, kind):
    if kind != "names":
        return saved(model, folder / "m", kind)
    return npz(folder / "m", **{w.path.removeprefix(f"{model.name}/"): w for w in model.weights})


def check_pasting(folder, kinds, more, kind):
    source, target = chain(kinds, 0), chain([*kinds, more], 1)
    path = stored(source, folder, kind)
    with pytest.raises(ValueError, match="rename=") as caught:
        dd.load_into(target, path)
    report = dd.load_into(target, dd.Source(path, rename=suggested_rename(caught.value)))
    assert report.unused == [] and len(report.origin) == len(source.weights)
    if "nested" not in (*kinds, more):
        assert all(map(same, source.layers, target.layers))


CASES = (
    st.lists(st.sampled_from(list(MAKERS)), min_size=1, max_size=3),
    st.sampled_from(list(MAKERS)),
    st.sampled_from([*KERAS_FORMATS, "names"]),
)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(*CASES)
def test_layers_in_another_structure(tmp_path_factory, kinds, more, kind):
    check_pasting(tmp_path_factory.mktemp("m"), kinds, more, kind)


@pytest.mark.slow
@settings(max_examples=120, deadline=None, derandomize=True)
@given(*CASES)
def test_layers_in_many_other_structures(tmp_path_factory, kinds, more, kind):
    check_pasting(tmp_path_factory.mktemp("m"), kinds, more, kind)


@pytest.mark.parametrize("kind", KERAS_FORMATS)
def test_the_rename_leads_to_a_layer_of_the_same_shapes(kind, tmp_path):
    source, target = (
        net(None, widths={None: 2}),
        net("wide", "narrow", widths={"narrow": 2}, seed=1),
    )
    path = saved(source, tmp_path / "m", kind)
    with pytest.raises(ValueError, match="rename=") as caught:
        dd.load_into(target, path)
    dd.load_into(target, dd.Source(path, rename=suggested_rename(caught.value)))
    assert same(target.get_layer("narrow"), source)


@pytest.mark.parametrize("kind", ["weights.h5", "h5"])
def test_the_rename_keeps_to_one_level_of_nesting(kind, tmp_path):
    source, target = chain(["nested", "dense"], 0), chain(["nested", "dense", "dense"], 1)
    path = saved(source, tmp_path / "m", kind)
    with pytest.raises(ValueError, match="rename=") as caught:
        dd.load_into(target, path)
    dd.load_into(target, dd.Source(path, rename=suggested_rename(caught.value)))
    assert all(map(same, source.layers, target.layers))


@pytest.mark.parametrize("kind", ["weights.h5", "h5", "ckpt"])
def test_a_rename_moves_a_layer_one_level_down_beside_others(kind, tmp_path):
    def model(inner, outer, seed):
        encoder = keras.Sequential([layers.Dense(2, name=name) for name in inner], name="encoder")
        rest = [layers.Dense(2, name=name) for name in outer]
        return randomized(keras.Sequential([keras.Input((2,)), encoder, *rest]), seed)

    source, target = model(["first"], ["extra"], 0), model(["first", "second"], [], 1)
    path = saved(source, tmp_path / "m", kind)
    dd.load_into(target, dd.Source(path, rename={"extra": "encoder/second"}))
    assert same(source, target)


@pytest.mark.parametrize("kind", ["weights.h5", "h5", "ckpt"])
def test_one_structure_under_other_given_names(kind, tmp_path):
    source, target = net("a", "b"), net("x", "y", seed=1)
    path = saved(source, tmp_path / "m", kind)
    with pytest.raises(ValueError, match="other names") as caught:
        dd.load_into(target, path)
    dd.load_into(target, dd.Source(path, rename=suggested_rename(caught.value)))
    assert same(target, source)


@pytest.mark.parametrize("kind", KERAS_FORMATS)
def test_the_rename_keeps_the_one_that_was_given(kind, tmp_path):
    source, target = net("old", None), net("new", None, None, seed=1)
    path = saved(source, tmp_path / "m", kind)
    with pytest.raises(ValueError, match="rename=") as caught:
        dd.load_into(target, dd.Source(path, rename={"old": "new"}))
    dd.load_into(target, dd.Source(path, rename=suggested_rename(caught.value)))
    assert all(map(same, source.layers, target.layers))


@pytest.mark.parametrize("kind", KERAS_FORMATS)
def test_a_name_that_two_layers_have(kind, tmp_path):
    source, towers = net("fc"), [net("fc", name=name, seed=1) for name in ("left", "right")]
    target, path = (
        keras.Sequential([keras.Input((3,)), *towers]),
        saved(source, tmp_path / "m", kind),
    )
    with pytest.raises(ValueError, match="ambiguous") as caught:
        dd.load_into(target, path)
    dd.load_into(target, dd.Source(path, rename=suggested_rename(caught.value)))
    assert same(towers[0], source) and not same(towers[1], source)


@pytest.mark.parametrize(
    "kinds", [("weights.h5", "npz"), ("weights.h5", "ckpt"), ("ckpt", "keras")]
)
def test_variables_that_a_merge_finds_named_in_two_ways(kinds, tmp_path):
    models = [net("enc", None, seed=seed) for seed in range(3)]
    first, second = (saved(models[i], tmp_path / "m", kind) for i, kind in enumerate(kinds))
    with pytest.raises(ValueError, match="two ways") as caught:
        dd.merge([first, second], tmp_path / "out.npz", on_conflict="mean")
    renamed = dd.Source(second, rename=suggested_rename(caught.value))
    dd.merge([first, renamed], tmp_path / "out.npz", on_conflict="mean")
    assert dd.load_into(models[2], tmp_path / "out.npz").unused == []
    for one, other, mean in zip(*(model.get_weights() for model in models), strict=True):
        np.testing.assert_allclose(mean, (one + other) / 2, rtol=1e-6)
