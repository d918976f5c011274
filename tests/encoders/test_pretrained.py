"""An encoder's files, and what is said about wrong ones. No TensorFlow."""

import importlib
import json
import socket
import sys

import huggingface_hub
import pytest

from distdispatch.encoders import pretrained, tokenizer
from tests.processes import python
from tests.tiny_text import CONFIG, PIECES, write_encoder


@pytest.mark.parametrize("has_definition", [False, True])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "cat cat cat [UNK] cat"),
        ({"do_lower_case": False}, "[UNK] [UNK] cat [UNK] cat"),
        ({"strip_accents": False}, "cat [UNK] cat [UNK] cat"),
        ({"do_lower_case": False, "strip_accents": True}, "[UNK] cat cat [UNK] cat"),
        ({"tokenize_chinese_chars": False}, "cat cat [UNK]"),
        ({"model_max_length": 4, "truncation_side": "left"}, "[UNK] cat"),
    ],
)
def test_the_tokenizer_follows_its_config(tmp_path, has_definition, settings, expected):
    folder = write_encoder(tmp_path / "bert")
    if has_definition:
        (folder / "tokenizer.json").write_text(pretrained.find(str(folder)).tokenizer.to_json())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    [found] = pretrained.find(str(folder)).tokenizer.encode(["Cat cát cat猫cat"])
    assert " ".join(PIECES[number] for number in found.ids) == f"[CLS] {expected} [SEP]"


def test_a_pair_gets_its_segment_ids(tmp_path):
    found = pretrained.find(str(write_encoder(tmp_path / "bert"))).tokenizer
    [pair] = found.encode([("the cat", "runs")])
    assert (pair.ids, pair.type_ids) == ([2, 5, 6, 3, 7, 8, 3], [0, 0, 0, 0, 1, 1, 1])


def test_a_proxy_that_fails_gives_a_plain_message(tmp_path):
    code = "from distdispatch.encoders import pretrained; pretrained.find('someone/bert')"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "HF_ENDPOINT"), address)
        done = python(
            "-c", code, status=1, HF_HOME=str(tmp_path), no_proxy="", NO_PROXY="", **proxies
        )
    assert "Check the name, the connection and any proxy" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", None, "no model.safetensors"),
        ("vocab.txt", None, "no tokenizer.json"),
        ("config.json", None, "no file .*config.json"),
        ("tokenizer.json", {}, "tokenizer .* cannot be read"),
        ("config.json", CONFIG | {"model_type": "mpnet"}, "model_type 'mpnet'"),
        ("config.json", CONFIG | {"is_decoder": True}, "is_decoder True"),
        ("config.json", CONFIG | {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new'"),
        ("config.json", CONFIG | {"position_embedding_type": "alibi"}, "'alibi'"),
        ("config.json", CONFIG | {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
        ("tokenizer_config.json", {"do_basic_tokenize": False}, "do_basic_tokenize"),
        ("config.json", CONFIG | {"hidden_size": None}, "missing required field `hidden_size`"),
        ("config.json", CONFIG | {"vocab_size": 3}, "14 word pieces"),
    ],
)
def test_a_wrong_encoder_is_explained(tmp_path, file, content, cause):
    path = write_encoder(tmp_path / "bert") / file
    path.unlink() if content is None else path.write_text(json.dumps(content))
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        pretrained.find(str(path.parent))


def test_a_missing_encoder_is_explained(tmp_path, monkeypatch):
    def offline(name, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    write_encoder(tmp_path / "bert")
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*bert"):
        pretrained.find(str(tmp_path / "bret"))
    with pytest.raises(FileNotFoundError, match="give its folder as the encoder"):
        pretrained.find("someone/bert")


@pytest.mark.parametrize("is_cached", [False, True])
def test_only_a_download_shows_a_progress_bar(tmp_path, monkeypatch, capsys, is_cached):
    folder = write_encoder(tmp_path / "bert")

    def download(name, allow_patterns, tqdm_class):
        list((tqdm_class or huggingface_hub.utils.tqdm)([1], desc="Fetching", disable=False))
        return folder

    found = str(folder / "model.safetensors") if is_cached else None
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: found)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    pretrained.find("someone/bert")
    assert ("Fetching" in capsys.readouterr().err) != is_cached


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.delitem(sys.modules, tokenizer.__name__)
    with pytest.raises(ImportError, match=r"needs tokenizers.*distdispatch\[text\]"):
        importlib.import_module(tokenizer.__name__)
