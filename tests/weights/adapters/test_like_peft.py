"""Adapters that PEFT wrote give the weights and the outputs of its `merge_and_unload()`.

peers/peft_samples.py writes the files. It runs in `.venv-peft`, or in the Python that PEFT_PYTHON
names, since PyTorch is no dependency of the project.
"""

import os
import subprocess
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import distdispatch as dd
from tests.weights import pretrained

PYTHON = Path(os.environ.get("PEFT_PYTHON") or Path(__file__).parents[3] / ".venv-peft/bin/python")
SCRIPT = Path(__file__).parents[1] / "peers" / "peft_samples.py"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason=f"{PYTHON} is missing: run `make test-all`."),
]
ADAPTERS = [
    *(("bert", name) for name in ("plain", "patterns", "embedding", "saved_embedding", "biases")),
    ("gpt2", "plain"),
    ("gpt2", "patterns"),
    ("convolutions", "plain"),
]


def convolutions():
    parts = [layers.Conv2D(4, (2, 3), name="wide"), layers.Conv2D(4, 1, name="point")]
    head = [layers.Flatten(), layers.Dense(2, name="fc")]
    return keras.Sequential([keras.Input((3, 5, 3)), *parts, *head])


BUILD = {
    "bert": lambda: pretrained.bert_classifier(10, 5, 8, 2, 2, inner_width=12, classes=3),
    "gpt2": lambda: pretrained.gpt2(vocabulary=10, positions=5, width=8, heads=2, blocks=2),
    "convolutions": convolutions,
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    subprocess.run([PYTHON, SCRIPT, folder], check=True, timeout=300)
    return folder


def source(path):
    return dd.Source(path, layout="torch", rename=pretrained.bert_rename)


def assert_computes(model, values, tolerance=1e-5):
    x = np.moveaxis(values["x"], 1, -1)  # Channels last. Token ids have only that axis.
    np.testing.assert_allclose(model(x), values["y"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("family, name", ADAPTERS)
def test_a_load_and_a_merge_give_pefts_model(samples, family, name, tmp_path):
    base, adapter = samples / family / "base", samples / family / name
    values, output = np.load(f"{adapter}.npz"), tmp_path / "merged.safetensors"
    dd.merge([base, adapter], output)
    expected = {k.removeprefix("bert.").removeprefix("transformer."): v for k, v in values.items()}
    with dd.open_weights(output) as merged:
        assert expected.keys() - merged.keys() <= {"x", "y", "lm_head.weight"}
        for key in merged:
            np.testing.assert_allclose(merged[key], expected[key], rtol=0, atol=1e-6, err_msg=key)
    for sources in ([source(base), adapter], source(output)):
        report = dd.load_into(model := BUILD[family](), sources)
        assert report.untouched == report.unused == []
        assert_computes(model, values)


@pytest.mark.parametrize(
    "family, name, adapted",
    [
        ("convolutions", "plain", ["wide", "point", "fc"]),
        ("gpt2", "plain", ["h_0_attn_c_attn", "h_1_attn_c_attn"]),
    ],
)
def test_an_adapter_alone_goes_into_the_targets_adapters(samples, family, name, adapted):
    dd.load_into(model := BUILD[family](), source(samples / family / "base"))
    for layer in adapted:
        model.get_layer(layer).enable_lora(2)
    dd.load_into(model, samples / family / name)
    assert_computes(model, np.load(samples / family / f"{name}.npz"))


def test_dora_is_refused_by_name(samples):
    with pytest.raises(ValueError, match="DoRA"):
        dd.load_into(BUILD["bert"](), [source(samples / "bert/base"), samples / "bert/dora"])


@pytest.fixture
def in_float64():
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_dtype_policy(before)


def test_distilgpt2_gives_pytorchs_logits(tmp_path, in_float64):
    """Both compute in float64: in float32, rounding alone moves logits near -80 by 1e-4."""
    folder = pretrained.downloaded("distilbert/distilgpt2")
    subprocess.run([PYTHON, SCRIPT, tmp_path, "distilgpt2"], check=True, timeout=300)
    model = pretrained.gpt2(vocabulary=50257, positions=1024, width=768, heads=12, blocks=6)
    assert dd.load_into(model, dd.Source(folder, layout="torch")).untouched == []
    assert_computes(model, np.load(tmp_path / "distilgpt2.npz"), tolerance=1e-4)
