"""The encoders' outputs, against NumPy."""

import json
import re

import numpy as np
import pytest
from scipy import special

from distdispatch.encoders import model
from distdispatch.encoders.pretrained import find
from tests.tiny_text import CONFIG, weights, write_encoder


def bert_in_numpy(ids, segments=0, first_position=0):
    """One unpadded row through the tiny encoder, with the weights as PyTorch stores them."""
    stored = {name.removeprefix("encoder.layer.0."): array for name, array in weights().items()}

    def linear(x, name):
        return x @ stored[f"{name}.weight"].T + stored[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * stored[f"{name}.LayerNorm.weight"] + stored[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": first_position + np.arange(len(ids)), "token_type": segments}
    x = norm(
        sum(stored[f"embeddings.{n}_embeddings.weight"][i] for n, i in rows.items()), "embeddings"
    )
    q, k, v = (
        linear(x, f"attention.self.{n}").reshape(-1, 2, 8) for n in ("query", "key", "value")
    )
    attention = special.softmax(np.einsum("qhd,khd->hqk", q, k) / 8**0.5, axis=-1)
    mixed = np.einsum("hqk,khd->qhd", attention, v).reshape(-1, 16)
    x = norm(x + linear(mixed, "attention.output.dense"), "attention.output")
    wide = linear(x, "intermediate.dense")
    return norm(x + linear(wide * special.ndtr(wide), "output.dense"), "output")


def as_in_the_first_berts(name):
    name = re.sub(r"LayerNorm.weight", "LayerNorm.gamma", name)
    return "bert." + re.sub(r"LayerNorm.bias", "LayerNorm.beta", name)


@pytest.mark.parametrize("rename", [str, as_in_the_first_berts])
def test_the_encoder_is_bert_whatever_the_padding(tmp_path, rename):
    pretrained = find(str(write_encoder(tmp_path / "bert", rename)))
    ids = [2, 5, 6, 8, 3]
    found = model.load(pretrained)(np.array([[*ids, 0, 0, 0]]))
    np.testing.assert_allclose(found[0, :5], bert_in_numpy(ids), atol=1e-4)


def test_weights_that_the_file_lacks_are_named(tmp_path):
    folder = write_encoder(tmp_path / "bert", lambda name: name.replace("intermediate", "other"))
    with pytest.raises(ValueError, match="block0_expand"):
        model.load(find(str(folder)))


def test_a_second_text_gets_its_own_token_type(tmp_path):
    encoder = model.load(find(str(write_encoder(tmp_path / "bert"))), takes_segments=True)
    ids, segments = np.array([[2, 5, 3, 6, 3]]), np.array([[0, 0, 0, 1, 1]])
    expected = bert_in_numpy(ids[0], segments[0])
    np.testing.assert_allclose(encoder([ids, segments])[0], expected, atol=1e-4)


def test_roberta_counts_positions_on_from_its_padding(tmp_path):
    folder = write_encoder(tmp_path / "bert", "roberta.{}".format)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": "roberta"}))
    pretrained, ids = find(str(folder)), [2, 5, 6, 8, 3]
    found = model.load(pretrained)(np.array([[*ids, 1, 1]]))
    np.testing.assert_allclose(found[0, :5], bert_in_numpy(ids, first_position=2), atol=1e-4)
    assert pretrained.tokenizer.longest == 18
