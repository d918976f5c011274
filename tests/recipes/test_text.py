"""The text recipe, with a tiny random encoder."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import distdispatch as dd
from distdispatch.cli.main import main
from distdispatch.recipes import text, text_batches, text_encoder, text_pretrained
from distdispatch.recipes.text_corpora import Sentence
from tests.gpu.cases import command_on_null_gpus
from tests.processes import python
from tests.tiny_text import PIECES, weights, write_corpora, write_encoder


@pytest.fixture
def pretrained(tmp_path):
    return text_pretrained.find(str(write_encoder(tmp_path / "bert")))


def bert_in_numpy(ids):
    """One unpadded row through the tiny encoder, with the weights as PyTorch stores them."""
    stored = {name.removeprefix("encoder.layer.0."): array for name, array in weights().items()}

    def linear(x, name):
        return x @ stored[f"{name}.weight"].T + stored[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * stored[f"{name}.LayerNorm.weight"] + stored[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": np.arange(len(ids)), "token_type": 0}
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
    pretrained = text_pretrained.find(str(write_encoder(tmp_path / "bert", rename)))
    ids = [2, 5, 6, 8, 3]
    found = text_encoder.load(pretrained)(np.array([[*ids, 0, 0, 0]]))
    np.testing.assert_allclose(found[0, :5], bert_in_numpy(ids), atol=1e-4)


def test_weights_that_the_file_lacks_are_named(tmp_path):
    folder = write_encoder(tmp_path / "bert", lambda name: name.replace("intermediate", "other"))
    with pytest.raises(ValueError, match="block0_expand"):
        text_encoder.load(text_pretrained.find(str(folder)))


def test_only_the_first_piece_of_a_word_is_tagged(pretrained):
    sentences = [Sentence(["Cats", "runs", "fast"], [7, 15, 2]), Sentence(["the"], [5])]
    ids, tags, weight = text_batches.tagged(pretrained, sentences).arrays
    assert " ".join(PIECES[i] for i in ids[0]) == "[CLS] cat ##s run ##s fast [SEP]"
    assert weight.tolist() == [[0, 1, 0, 1, 0, 1, 0], [0, 1, 0, 0, 0, 0, 0]]
    assert tags[weight > 0].tolist() == [7, 15, 2, 5]


def test_a_long_text_is_cut_to_the_encoders_positions(pretrained):
    tagged = text_batches.tagged(pretrained, [Sentence(["cat"] * 30, [7] * 30)])
    whole = text_batches.classified(pretrained, ["cat " * 30], [0])
    assert tagged.arrays[0].tolist() == whole.arrays[0].tolist() == [[2, *[6] * 18, 3]]
    assert tagged.label_count == 18


def test_every_word_of_a_long_sentence_can_be_scored(pretrained):
    tags = [index % 17 for index in range(40)]
    examples = text_batches.tagged(pretrained, [Sentence(["cats"] * 40, tags)], cut=False)
    ids, labels, weight = examples.arrays
    assert ids.shape == (5, 20) and labels[weight > 0].tolist() == tags


def test_batches_hold_each_row_once_and_whole_in_few_widths(pretrained):
    texts = ["cat " * (index % 18) for index in range(72)]
    examples = text_batches.classified(pretrained, texts, range(72))
    for dataset in (text_batches.shuffled(examples, 4, 0), text_batches.in_order(examples, 5)):
        batches = list(dataset.as_numpy_iterator())
        cats = {y: (x == 6).sum() for batch in batches for x, y in zip(*batch, strict=True)}
        assert cats == {index: index % 18 for index in range(72)} and len(dataset) == len(batches)
        assert {ids.shape[1] for ids, _ in batches} == {8, 16, 19}


@pytest.mark.slow
def test_the_recipe_learns_all_three_tasks_and_keeps_its_best(tmp_path, capfd):
    data, encoder = write_corpora(tmp_path / "data"), write_encoder(tmp_path / "bert")
    flags = [f"--data_dir={data}", f"--encoder={encoder}", f"--run_dir={tmp_path / 'run'}"]
    flags += ["--steps=200", "--eval_every=100", "--learning_rate=2e-3", "--batch_size=16"]
    assert main(["text", *flags, "--json"]) == 0, capfd.readouterr().err
    scores = json.loads(capfd.readouterr().out)["eval"]
    assert list(scores) == ["intent", "domain", "pos"]
    assert min(score["accuracy"] for score in scores.values()) > 0.9
    assert main(["show", str(tmp_path / "run"), "--json"]) == 0
    [run] = json.loads(capfd.readouterr().out)["runs"]
    rates = run["entries"]["pos"]["learning_rate"]
    assert rates["heads"] == pytest.approx(50 * rates["trunk"]) and run["best"]["value"] > 0.9
    assert rates["trunk"] == pytest.approx(0.05 * 2e-3, rel=1e-3)  # The end of the cosine.
    assert all(entry["epochs"] > 1 for entry in run["entries"].values())


def test_the_rates_follow_the_runs_length(tmp_path):
    job = text.job(write_corpora(tmp_path / "data"), encoder=str(write_encoder(tmp_path / "bert")))
    optimizers = job.registry["intent"].optimizer.optimizers
    [rate] = [part._learning_rate for part in optimizers if part.name == "trunk"]
    expected = pytest.approx([0, 2e-4, 1.05e-4, 1e-5], rel=1e-4)
    assert [float(rate(step)) for step in (0, 40, 420, 800)] == expected
    job.on_start(4000)
    assert [float(rate(step)) for step in (0, 200, 2100, 4000)] == expected


def test_a_missing_folder_is_explained(tmp_path, capfd):
    write_corpora(tmp_path / "data")
    assert main(["text"]) == 2 and "needs --data_dir" in capfd.readouterr().err
    assert main(["text", f"--data_dir={tmp_path / 'dta'}"]) == 1
    assert f"Did you mean {str(tmp_path / 'data')!r}" in capfd.readouterr().err


@pytest.mark.slow
def test_a_saved_entry_predicts_without_this_package(tmp_path):
    job = text.job(write_corpora(tmp_path / "data"), encoder=str(write_encoder(tmp_path / "bert")))
    model, ids = job.registry["intent"], [[2, 10, 3, 0]]
    model.get_layer("intent_head").kernel.assign(keras.random.normal((16, 4)))
    model.save(tmp_path / "intent.keras")
    code = f"""
import sys, keras, numpy
print(keras.saving.load_model("intent.keras")(numpy.array({ids})).numpy().tolist())
assert "distdispatch" not in sys.modules
"""
    found = json.loads(python("-c", code, cwd=tmp_path).stdout)
    np.testing.assert_allclose(found, model(np.array(ids)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_new_lengths_cause_no_trace_and_few_compilations(tmp_path, monkeypatch, jit_compile):
    job = text.job(write_corpora(tmp_path / "data"), encoder=str(write_encoder(tmp_path / "bert")))
    model = job.registry["intent"]
    texts = ["cat " * length for length in range(18) for _ in range(2)]
    examples = text_batches.classified(
        text_pretrained.find(str(tmp_path / "bert")), texts, [0] * 36
    )
    batches = text_batches.in_order(examples, 2)
    trainer = dd.Trainer({"intent": model}, batches, jit_compile=jit_compile)
    trainer.train(1)
    graphs, make = [], tf.Graph.__init__
    monkeypatch.setattr(tf.Graph, "__init__", lambda self: (graphs.append(self), make(self))[1])
    trainer.train(18)
    # XLA compiles once for each shape.
    assert not graphs and len({tuple(ids.shape) for ids, _ in batches}) == 3


@pytest.mark.slow
def test_the_recipe_trains_on_eight_gpus(tmp_path):
    data, encoder = write_corpora(tmp_path / "data"), write_encoder(tmp_path / "bert")
    flags = [f"--data_dir={data}", f"--encoder={encoder}", f"--run_dir={tmp_path / 'run'}"]
    flags += ["--steps=6", "--eval_every=6", "--policy=even"]
    report, counts = command_on_null_gpus(8, "run", "text", *flags, seconds=400)
    assert len(report["devices"]) == 8 and all(report["counts"].values())
    assert counts.sums.min() >= 6 and list(report["eval"]) == ["intent", "domain", "pos"]
