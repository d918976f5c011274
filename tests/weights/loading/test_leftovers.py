"""Weights that would be wrong are never left in silence."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from tests.weights.nets import KERAS_FORMATS, net, npz, same, saved

W = np.arange(9, dtype="f").reshape(3, 3)


def arrays(folder, values):
    return npz(folder / "m", **values)


def test_a_named_lstm_is_filled_from_a_file_that_has_no_cell(tmp_path, caplog):
    source, target = (
        keras.Sequential([keras.Input((2, 3)), layers.LSTM(3, name="rnn")]) for _ in range(2)
    )
    dd.load_into(target, arrays(tmp_path, {f"rnn/{w.name}": w.numpy() for w in source.weights}))
    assert same(target, source) and caplog.messages == []


@pytest.mark.parametrize(
    "stored, unfilled, spare",
    [
        ({"odd/W": W, "odd/b": W[0]}, "'odd/kernel', 'odd/bias'", "'odd/W', 'odd/b'"),
        ({"odd/kernel": W}, "'odd/bias'", None),
        ({"odd/inner/kernel": W}, "'odd/kernel', 'odd/bias'", "'odd/inner/kernel'"),
        ({"odd/kernel": W, "odd/bias": W[0], "odd/gain": W}, None, "'odd/gain'"),
    ],
)
def test_a_matched_layer_with_unmatched_variables_is_named(
    stored, unfilled, spare, tmp_path, caplog
):
    dd.load_into(net("ok", "odd"), arrays(tmp_path, {"ok/kernel": W, "ok/bias": W[0], **stored}))
    [message] = caplog.messages
    assert message.startswith("The layers 'odd' are in")
    assert (f"keep their values: {unfilled}." in message) == bool(unfilled)
    assert (f"not loaded: {spare}." in message) == bool(spare)


@pytest.mark.parametrize("kind", ["h5", "ckpt", "npz"])
def test_a_bias_that_only_one_side_has_is_named(kind, tmp_path, caplog):
    plain = keras.Sequential([keras.Input((3,)), layers.Dense(3, use_bias=False, name="a")])
    dd.load_into(net("a"), saved(plain, tmp_path / "plain", kind))
    dd.load_into(plain, saved(net("a"), tmp_path / "biased", kind))
    lacking, spare = (r.message for r in caplog.records if r.name == "distdispatch")
    assert "keep their values: 'a/bias'" in lacking and "not loaded" in spare


@pytest.mark.parametrize("kind", KERAS_FORMATS)
def test_what_is_left_out_on_purpose_or_has_no_layer_is_no_warning(kind, tmp_path, caplog):
    path = saved(net("a", "b", "gone"), tmp_path / "m", kind)
    caplog.clear()
    dd.load_into(
        net("a", "b", "new"),
        dd.Source(path, exclude="b/1" if "keras" in kind or "weights" in kind else "b/bias"),
    )
    assert caplog.messages == []


def test_a_pytorch_module_that_fills_only_part_of_its_layer_is_named(tmp_path, caplog):
    stored = {"fc.weight": W, "fc.lora_A.weight": W}
    dd.load_into(net("fc"), dd.Source(arrays(tmp_path, stored), layout="torch"))
    assert "keep their values: 'fc/bias'" in caplog.text and "'fc/lora_A/weight'" in caplog.text


def test_pytorchs_weights_without_a_layout_are_pointed_out(tmp_path, caplog):
    path, model = arrays(tmp_path, {"fc.weight": W, "fc.bias": W[0]}), net("fc")
    with pytest.raises(ValueError, match='layout="torch"'):
        dd.load_into(model, path)
    rename = {"fc.weight": "fc/kernel", "fc.bias": "fc/bias"}
    dd.load_into(model, dd.Source(path, rename=rename, layout="keras"))
    dd.load_into({"fc.weight": tf.Variable(W)}, path)
    dd.merge(path, tmp_path / "copy.npz")
    assert caplog.messages == []
    dd.load_into(model, dd.Source(path, rename=rename))
    dd.merge(dd.Source(path, rename=rename), tmp_path / "renamed.npz")
    assert ['layout="torch"' in message for message in caplog.messages] == [True, True]
    np.testing.assert_array_equal(model.weights[0], W)
    dd.load_into(model, dd.Source(path, rename=rename, layout="torch"))
    np.testing.assert_array_equal(model.weights[0], W.T)
