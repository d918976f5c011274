"""The text recipe's files, and what it says about wrong ones. No TensorFlow."""

import importlib
import json
import sys

import huggingface_hub
import pytest

from distdispatch.recipes import text_pretrained
from distdispatch.recipes.text_corpora import TAGS, read_queries, read_treebank
from tests.processes import ROOT
from tests.tiny_text import CONFIG, conllu, write_corpora, write_encoder

PUBLIC = ROOT.parent / "shared/data/text"


@pytest.fixture
def data(tmp_path):
    return write_corpora(tmp_path / "data")


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="CLINC150 and the treebank are not here.")
def test_the_public_files_have_their_published_sizes():
    queries, treebank = read_queries(PUBLIC), read_treebank(PUBLIC)
    assert (len(queries.intents), len(queries.domains)) == (150, 10)
    assert list(map(len, queries.splits.values())) == [7500, 3000, 4500]
    assert list(map(len, treebank.values())) == [800, 100, 100]


@pytest.mark.parametrize("newline", ["\r\n", "\r", " \n", "\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_however_they_were_saved(data, encoding, newline):
    expected = read_queries(data), read_treebank(data)
    for path in data.iterdir():
        path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))
    assert (read_queries(data), read_treebank(data)) == expected


def test_a_treebanks_own_splits_are_kept_and_only_its_words_are_read(tmp_path):
    (tmp_path / "x-ud-train.conllu").write_text(conllu([["cat"]] * 10))
    extras = "1-2\tthecat\t_\t_\t_\t_\t_\t_\t_\t_\n"
    (tmp_path / "x-ud-test.conllu").write_text(extras + conllu([["the", "cat"]]))
    (tmp_path / "._x-ud-test.conllu").write_bytes(b"\0\5\x16\7")
    splits = read_treebank(tmp_path)
    assert splits["test"] == [(["the", "cat"], [TAGS.index("DET"), TAGS.index("NOUN")])]
    assert (len(splits["train"]), len(splits["val"])) == (9, 1)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("tiny.conllu", b"\t", b" ", r"Line 2 of .*tiny.conllu is not CoNLL-U"),
        ("tiny.conllu", b"\tNOUN", b"\tnoun", r"Line \d+ .*'noun'.*Did you mean 'NOUN'"),
        ("tiny.conllu", b"\n2\t", b"\n7\t", "Line 3 .* word number 7, where 2 is due"),
        ("tiny.conllu", b"\n2\t", b"\n2\t\xe9", "Line 3 .* not UTF-8"),
        ("data_small.json", b'"train": [', b'"train" [', "Line 2 of .*data_small.json is not JSON"),
        ("data_small.json", b'"val"', b'"dev"', 'no list of queries under "val"'),
        ("data_small.json", b'"save"\n', b'"sav"\n', "Query 2 of \"train\".*Did you mean 'save'"),
        ("data_small.json", b'"save"\n', b"3\n", r"Query 2 .*Write \[text, intent\]"),
        ("domains.json", b'"fly"', b'"pay"', "'pay' in 'bank' and 'trip'"),
    ],
)
def test_a_malformed_line_is_named(data, file, old, new, cause):
    replace(data / file, old, new)
    with pytest.raises(ValueError, match=cause):
        read_queries(data), read_treebank(data)


@pytest.mark.parametrize(
    ("file", "source"),
    [("tiny.conllu", "UniversalDependencies"), ("domains.json", "clinc/oos-eval")],
)
def test_a_missing_file_comes_with_its_source(data, file, source):
    (data / file).unlink()
    with pytest.raises(FileNotFoundError, match=source):
        read_queries(data), read_treebank(data)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", None, "no model.safetensors"),
        ("vocab.txt", None, "no tokenizer.json"),
        ("config.json", None, "no file .*config.json"),
        ("tokenizer.json", {}, "tokenizer .* cannot be read"),
        ("config.json", CONFIG | {"model_type": "roberta"}, "model_type 'roberta'"),
        ("config.json", CONFIG | {"hidden_size": None}, "no usable hidden_size"),
        ("config.json", CONFIG | {"vocab_size": 3}, "14 word pieces"),
    ],
)
def test_a_wrong_encoder_is_explained(tmp_path, file, content, cause):
    path = write_encoder(tmp_path / "bert") / file
    path.unlink() if content is None else path.write_text(json.dumps(content))
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        text_pretrained.find(str(path.parent))


def test_a_missing_encoder_is_explained(tmp_path, monkeypatch):
    def offline(name, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    write_encoder(tmp_path / "bert")
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*bert"):
        text_pretrained.find(str(tmp_path / "bret"))
    with pytest.raises(FileNotFoundError, match="give its folder to --encoder"):
        text_pretrained.find("someone/bert")


@pytest.mark.parametrize("is_cached", [False, True])
def test_only_a_download_shows_a_progress_bar(tmp_path, monkeypatch, capsys, is_cached):
    folder = write_encoder(tmp_path / "bert")

    def download(name, allow_patterns, tqdm_class):
        list((tqdm_class or huggingface_hub.utils.tqdm)([1], desc="Fetching", disable=False))
        return folder

    found = str(folder / "model.safetensors") if is_cached else None
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: found)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    text_pretrained.find("someone/bert")
    assert ("Fetching" in capsys.readouterr().err) != is_cached


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    monkeypatch.delitem(sys.modules, text_pretrained.__name__)
    with pytest.raises(ImportError, match=r"needs tokenizers.*distdispatch\[text\]"):
        importlib.import_module(text_pretrained.__name__)
