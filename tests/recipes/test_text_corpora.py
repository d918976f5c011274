"""The text recipe's files, and what it says about wrong ones. No TensorFlow."""

import pytest

from distdispatch.recipes.text_corpora import TAGS, read_queries, read_treebank
from tests.processes import ROOT
from tests.tiny_text import conllu, write_corpora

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
