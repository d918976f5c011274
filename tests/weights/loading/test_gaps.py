"""A layer loads whole, or the load is refused."""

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
def test_a_layer_of_which_only_some_variables_match_is_refused(stored, unfilled, spare, tmp_path):
    model, path = net("ok", "odd"), arrays(tmp_path, {"ok/kernel": W, "ok/bias": W[0], **stored})
    with pytest.raises(ValueError, match=r"the layers 'odd' match.*on_mismatch") as caught:
        dd.load_into(model, path)
    assert (f"No source holds {unfilled}." in str(caught.value)) == bool(unfilled)
    assert (f"no variable for {spare}." in str(caught.value)) == bool(spare)
    assert same(model, net("ok", "odd"))
    assert dd.load_into(model, dd.Source(path, exclude="odd")).untouched[0] == "odd/kernel"
    report = dd.load_into(model, path, on_mismatch="skip")
    assert (bool(report.untouched), bool(report.unused)) == (bool(unfilled), bool(spare))


@pytest.mark.parametrize("kind", ["h5", "ckpt", "npz"])
def test_a_bias_that_only_one_side_has_is_refused(kind, tmp_path):
    plain = keras.Sequential([keras.Input((3,)), layers.Dense(3, use_bias=False, name="a")])
    path = saved(plain, tmp_path / "plain", kind)
    with pytest.raises(ValueError, match="No source holds 'a/bias'"):
        dd.load_into(net("a"), path)
    assert not dd.load_into(net("a"), [path, arrays(tmp_path, {"a/bias": W[0]})]).untouched
    with pytest.raises(ValueError, match=r"no variable for '\S*a/bias'"):
        dd.load_into(plain, saved(net("a"), tmp_path / "biased", kind))


def test_attention_without_its_output_projection_is_refused(tmp_path):
    x = keras.Input((2, 3))
    model = keras.Model(x, layers.MultiHeadAttention(1, 3, use_bias=False, name="mix")(x, x))
    stored = {f"mix.{name}.weight": W for name in ("query", "key", "value", "dense")}
    with pytest.raises(ValueError, match="No source holds 'mix/attention_output/kernel'"):
        dd.load_into(model, dd.Source(arrays(tmp_path, stored), layout="torch"))


@pytest.mark.parametrize("kind", KERAS_FORMATS)
def test_what_is_left_out_on_purpose_or_has_no_layer_is_ordinary(kind, tmp_path, caplog):
    path = saved(net("a", "b", "gone"), tmp_path / "m", kind)
    caplog.clear()
    dd.load_into(
        net("a", "b", "new"),
        dd.Source(path, exclude="b/1" if "keras" in kind or "weights" in kind else "b/bias"),
    )
    assert caplog.messages == []


@pytest.mark.parametrize(
    "stored, message",
    [
        ({"fc.weight": W}, "No source holds 'fc/bias'"),
        ({"fc.weight_g": W, "fc.weight_v": W}, "no variable for 'fc/weight_g'"),
    ],
)
def test_a_pytorch_module_that_fills_only_part_of_its_layer_is_refused(stored, message, tmp_path):
    path = arrays(tmp_path, {"ok.weight": W, "ok.bias": W[0], **stored})
    with pytest.raises(ValueError, match=message):
        dd.load_into(net("ok", "fc"), dd.Source(path, layout="torch"))


def test_pytorchs_kernels_need_a_layout(tmp_path):
    path, model = arrays(tmp_path, {"fc.weight": W, "fc.bias": W[0]}), net("fc")
    rename = {"fc.weight": "fc/kernel", "fc.bias": "fc/bias"}
    for source in (path, dd.Source(path, rename=rename)):
        with pytest.raises(ValueError, match='layout="torch"'):
            dd.load_into(model, source)
    with pytest.raises(ValueError, match='layout="torch"'):
        dd.merge(dd.Source(path, rename=rename), tmp_path / "renamed.npz")
    assert same(model, net("fc")) and not (tmp_path / "renamed.npz").exists()
    dd.load_into({"fc.weight": (variable := tf.Variable(0 * W))}, path)
    np.testing.assert_array_equal(variable, W)
    for options, expected in [
        ({"layout": "keras"}, W),
        ({"layout": "torch"}, W.T),
        ({"transform": lambda name, array: array.T}, W.T),
    ]:
        dd.load_into(model := net("fc"), dd.Source(path, rename=rename, **options))
        np.testing.assert_array_equal(model.weights[0], expected)
