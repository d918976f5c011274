"""PyTorch's weights give PyTorch's outputs. peers/torch_samples.py wrote the samples."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from safetensors.numpy import load_file

import distdispatch as dd
from tests.weights import pretrained
from tests.weights.nets import net, npz

SAMPLES = Path(__file__).parents[2] / "samples" / "torch"
MANUAL = Path(__file__).parents[3] / "docs" / "fusing.md"
MODULES = SAMPLES / "modules.safetensors"
VALUES = load_file(SAMPLES / "modules_values.safetensors")
W = np.arange(9, dtype="f").reshape(3, 3)
SEQUENCES = {"return_sequences": True}
LAYERS = {
    "linear": lambda: layers.Dense(4),
    "conv1d": lambda: layers.Conv1D(4, 4),
    "conv2d": lambda: layers.Conv2D(4, (2, 3)),
    "conv3d": lambda: layers.Conv3D(4, 2),
    "grouped": lambda: layers.Conv2D(4, 2, groups=2),
    "pointwise": lambda: layers.Dense(4),
    "transposed": lambda: layers.Conv2DTranspose(3, 2, 2),
    "depthwise1d": lambda: layers.DepthwiseConv1D(3),
    "depthwise2d": lambda: layers.DepthwiseConv2D(2, depth_multiplier=2),
    "embedding": lambda: layers.Embedding(4, 4),
    "batch_norm": lambda: layers.BatchNormalization(epsilon=1e-5),
    "layer_norm": lambda: layers.LayerNormalization(epsilon=1e-5),
    "group_norm": lambda: layers.GroupNormalization(2, epsilon=1e-5),
    "rms_norm": lambda: layers.RMSNormalization(epsilon=1e-6),
    "prelu": lambda: layers.PReLU(shared_axes=[1, 2]),
    "one_slope": layers.PReLU,
    "attention": lambda: layers.MultiHeadAttention(2, 2),
    "cross_attention": lambda: layers.MultiHeadAttention(2, 2),
    "timm_attention": lambda: layers.GroupQueryAttention(2, 2, 2),
    "simple_rnn": lambda: layers.SimpleRNN(4, **SEQUENCES),
    "lstm": lambda: layers.Bidirectional(layers.LSTM(2, **SEQUENCES)),
    "gru": lambda: layers.GRU(4, **SEQUENCES),
}


def torch_file(folder, **arrays):
    return npz(folder / "torch", **{key.replace("__", "."): a for key, a in arrays.items()})


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_computes_what_pytorch_did(name, caplog):
    layer, x = LAYERS[name](), VALUES[f"{name}.x"]
    inputs = (x, x[..., :3] if "cross" in name else x) if "attention" in name else (x,)
    layer(*(keras.Input(array.shape[1:], dtype=array.dtype.name) for array in inputs))
    source = dd.Source(MODULES, layout="torch", include=f"{name}/*", rename={name: layer.name})
    report = dd.load_into(layer, source)
    np.testing.assert_allclose(layer(*inputs), VALUES[f"{name}.y"], atol=1e-5)
    assert report.untouched == [] and not caplog.records
    assert all(name.endswith("num_batches_tracked") for name in report.unused)


class Block(keras.Model):
    def __init__(self):
        super().__init__()
        self.steps = [layers.Dense(3, use_bias=False), layers.Dense(3, use_bias=False)]
        self.token = self.add_weight((3, 3))

    def call(self, x):
        return self.steps[1](self.steps[0](x))


def test_attributes_match_modules_and_other_parameters_keep_their_axes(tmp_path):
    path = torch_file(tmp_path, steps__0__weight=W, steps__1__weight=-W, token=W)
    (model := Block())(W)
    dd.load_into(model, dd.Source(path, layout="torch"))
    np.testing.assert_array_equal(model.get_weights(), [W, W.T, -W.T])


@pytest.mark.parametrize("name", ["enc.0.fc", "enc_0_fc", "0_fc", "fc"])
def test_a_layer_is_found_by_the_modules_path_or_its_end(name, tmp_path):
    model = net(name, "head")
    path = torch_file(tmp_path, enc__0__fc__weight=W, enc__0__fc__bias=W[0])
    report = dd.load_into(model, dd.Source(path, layout="torch"))
    assert list(report.origin) == [f"{name}/kernel", f"{name}/bias"]
    np.testing.assert_array_equal(model.layers[0].kernel, W.T)


def test_a_name_that_fits_two_modules_or_two_layers_is_refused(tmp_path):
    path = torch_file(
        tmp_path, a__fc__weight=W, b__fc__weight=-W, a__fc__bias=W[0], b__fc__bias=W[0]
    )
    with pytest.raises(ValueError, match=r"ambiguous.*include='a/fc/\*'"):
        dd.load_into(net("fc"), dd.Source(path, layout="torch"))
    twins = keras.Sequential([keras.Input((3,)), net("fc", name="x"), net("fc", name="y")])
    with pytest.raises(ValueError, match=r"'x/fc'.*ambiguous|'y/fc'.*ambiguous"):
        dd.load_into(twins, dd.Source(path, layout="torch", include="a.*", rename={"a": ""}))
    dd.load_into(twins, dd.Source(path, layout="torch", rename={"a": "y", "b": "x"}))
    np.testing.assert_array_equal(twins.get_weights()[::2], [-W.T, W.T])


def test_the_end_of_a_path_never_fills_a_layer_with_an_automatic_name(tmp_path):
    model = net(None)
    path = npz(tmp_path / "m", **{f"pooler.{model.layers[0].name}.weight": W})
    with pytest.raises(ValueError, match=r"Nothing in .* matches"):
        dd.load_into(model, dd.Source(path, layout="torch"))


def test_variables_without_their_layers_are_targets_too(tmp_path):
    source = dd.Source(torch_file(tmp_path, fc__weight=W, fc__bias=W[0]), layout="torch")
    model, variable = net("fc"), tf.Variable(W * 0)
    dd.load_into(model.weights, source)
    dd.load_into({"fc/kernel": variable}, source)
    np.testing.assert_array_equal([model.weights[0], variable], [W.T, W.T])


def test_a_kernel_that_is_already_in_keras_order_is_not_reshaped_to_fit(tmp_path):
    path = torch_file(tmp_path, fc__weight=W[:, :2], fc__bias=W[0, :2])
    model = net("fc", widths={"fc": 2})
    with pytest.raises(ValueError, match=r"\(3, 2\), which in Keras's layout is \(2, 3\)"):
        dd.load_into(model, dd.Source(path, layout="torch"))
    dd.load_into(model, dd.Source(path, layout="torch", transform=lambda name, array: array.T))
    np.testing.assert_array_equal(model.weights[0], W[:, :2])


@pytest.mark.parametrize(
    "model_type, wide, transform, expected",
    [
        ("gpt2", None, None, W),
        ("gpt2", None, lambda name, array: array.T, W),
        ("gpt2", None, lambda name, array: array.astype("float16"), W),
        (None, (3, 9), None, W),
        (None, (9, 3), None, W.T),
        ("gpt_bigcode", (9, 3), None, W.T),
    ],
)
def test_the_config_or_a_wide_kernel_tells_conv1d_from_linear(
    model_type, wide, transform, expected, tmp_path
):
    beside = {"attn__c_attn__weight": np.ones(wide, "f")} if wide else {}
    path = torch_file(tmp_path, attn__c_proj__weight=W, attn__c_proj__bias=W[0], **beside)
    if model_type:
        (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    model = net("attn_c_proj")
    dd.load_into(model, dd.Source(path, layout="torch", transform=transform))
    np.testing.assert_array_equal(model.weights[0], expected)


@pytest.mark.slow
def test_the_manuals_minilm_gives_pytorchs_outputs(tmp_path, monkeypatch):
    pretrained.downloaded("sentence-transformers/all-MiniLM-L6-v2")
    # The fence "py" keeps this download out of the quick test of the manual's examples.
    [code] = re.findall(r"^```py\n(.*?)^```", MANUAL.read_text("utf-8"), re.M | re.S)
    monkeypatch.chdir(tmp_path)
    exec(code, job := {})
    values = load_file(SAMPLES / "pretrained_values.safetensors")
    np.testing.assert_allclose(job["hidden"][0], values["minilm.hidden"][1, :6], 0, 1e-4)
    model = keras.models.load_model("minilm.keras")
    np.testing.assert_allclose(model(values["minilm.ids"]), values["minilm.hidden"], 0, 1e-4)


@pytest.mark.slow
def test_resnet18_gives_pytorchs_outputs():
    path, model = pretrained.downloaded("timm/resnet18.a1_in1k"), pretrained.resnet18()
    assert dd.load_into(model, dd.Source(path, layout="torch")).untouched == []
    images = np.sin(np.arange(2 * 64 * 64 * 3) ** 1.1).reshape(2, 64, 64, 3).astype("f")
    expected = load_file(SAMPLES / "pretrained_values.safetensors")["resnet18.logits"]
    np.testing.assert_allclose(model(images), expected, 0, 1e-4)
