"""Real encoders of each family give transformers' token ids and hidden states.

transformers_values.py runs in the environment that the tests of PEFT's adapters use.
"""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from distdispatch.encoders import model, pretrained
from tests.processes import ROOT
from tests.weights.adapters.test_like_peft import PYTHON
from tests.weights.adapters.test_like_peft import pytestmark as pytestmark

ENCODERS = [
    pretrained.ENCODER,
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
# Each is MiniLM's or RoBERTa's tokenizer, with other settings or without its tokenizer.json.
CHANGES = {
    "cased": (0, {"do_lower_case": False}),
    "accents": (0, {"strip_accents": False}),
    "chinese": (0, {"tokenize_chinese_chars": False}),
    "left": (0, {"truncation_side": "left"}),
    "vocabulary": (0, {}),
    "prefix": (2, {"add_prefix_space": True}),
}
TEXTS = [
    "I am still waiting on my card?",
    ("A cat sits on a tree.", "Ein Kätzchen sitzt im Baum."),
    "Café ÜBER naïve… 東京は日本の首都です 😀",
    "  two  spaces,\ta tab\nand a line ",
    "long " * 60 + "end",
    ("first " * 40, "second " * 30),
    "Привет, мир! مرحبا ½ ﬁ \u200b no\u00a0break",
]
if (PUBLIC := ROOT.parent / "shared/data/tables/banking77/test.csv").is_file():
    with PUBLIC.open(newline="", encoding="utf-8") as file:
        TEXTS += [row["text"] for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("encoders"), {name: name for name in ENCODERS}
    for change, (number, settings) in CHANGES.items():
        original = pretrained.find(ENCODERS[number]).weights
        left_out = ["*.safetensors", *["tokenizer.json"] * (change == "vocabulary")]
        shutil.copytree(original.parent, folder / change, ignore=shutil.ignore_patterns(*left_out))
        (folder / change / original.name).symlink_to(original)
        path = folder / change / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        names[change] = str(folder / change)
    request = {"texts": TEXTS, "encoders": {name: name in ENCODERS for name in names.values()}}
    (folder / "request.json").write_text(json.dumps(request))
    script = Path(__file__).with_name("transformers_values.py")
    subprocess.run([PYTHON, script, folder], check=True, timeout=1200)
    answers = json.loads((folder / "answers.json").read_text())
    return {key: {"name": name, **answers[name]} for key, name in names.items()}


@pytest.mark.parametrize("key", [*ENCODERS, *CHANGES])
def test_the_token_ids_are_equal(theirs, key):
    rows = pretrained.find(theirs[key]["name"], 48).tokenizer.encode(TEXTS)
    assert [row.ids for row in rows] == theirs[key]["ids"]


@pytest.mark.parametrize("name", ENCODERS)
def test_the_hidden_states_agree(theirs, name):
    found = pretrained.find(name, 48)
    encoder = model.load(found, takes_segments=found.config.has_segments)
    rows = found.tokenizer.encode(TEXTS[:6])
    ids, segments = np.full((6, 48), found.tokenizer.pad_id), np.zeros((6, 48), int)
    for number, row in enumerate(rows):
        ids[number, : len(row)], segments[number, : len(row)] = row.ids, row.type_ids
    states = encoder([ids, segments] if found.config.has_segments else ids)
    for ours, expected in zip(states, theirs[name]["states"], strict=True):
        np.testing.assert_allclose(ours[: len(expected)], expected, atol=1e-4)
