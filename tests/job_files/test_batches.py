"""Rows of tokens, and their batches."""

import numpy as np
import pytest

from distdispatch.encoders import pretrained
from distdispatch.job_files import batches
from tests.tiny_text import PIECES, write_encoder


@pytest.fixture
def tokenizer(tmp_path):
    return pretrained.find(str(write_encoder(tmp_path / "bert"))).tokenizer


def test_each_word_is_tagged_on_its_first_piece(tokenizer):
    ids, tags, _ = batches.windows(
        tokenizer, [["Cats", "\u200b", "runs"], ["the"]], [[7, 2, 15], [5]]
    )
    assert " ".join(PIECES[i] for i in next(ids.rows())) == "[CLS] cat ##s [UNK] run ##s [SEP]"
    assert [row.tolist() for row in tags.rows()] == [[-1, 7, -1, 2, 15, -1, -1], [-1, 5, -1]]


def test_a_long_sentence_goes_on_in_further_rows(tokenizer):
    tags = [index % 17 for index in range(40)]
    ids, labels, sentences = batches.windows(tokenizer, [["cats"] * 40, ["the"]], [tags, [3]])
    assert ids.lengths.tolist() == [20, 20, 20, 20, 10, 3] and sentences.tolist() == [0] * 5 + [1]
    assert labels.values[labels.values >= 0].tolist() == [*tags, 3]


def test_only_texts_that_lose_tokens_count_as_cut(tokenizer):
    examples = batches.tokenized(tokenizer, ["cat " * count for count in (17, 18, 19, 300)], False)
    assert examples.cut == 2 and examples.lengths.tolist() == [19, 20, 20, 20]


def labelled(tokenizer, texts, labels):
    examples = batches.tokenized(tokenizer, texts, False)
    return batches.Examples((examples.columns["ids"], np.array(labels)), examples.lengths)


def test_batches_hold_each_row_once_and_whole_in_few_widths(tokenizer):
    examples = labelled(tokenizer, ["cat " * (index % 18) for index in range(72)], range(72))
    for dataset in (batches.shuffled(examples, 4, 0), batches.in_order(examples, 5)):
        found = list(dataset.as_numpy_iterator())
        rows = {
            y: np.trim_zeros(x).tolist() for batch in found for x, y in zip(*batch, strict=True)
        }
        assert rows == {index: [2, *[6] * (index % 18), 3] for index in range(72)}
        assert {ids.shape[1] for ids, _ in found} == {8, 12, 16, 19} and len(dataset) == len(found)


def test_a_file_that_is_sorted_by_label_gives_mixed_batches(tokenizer):
    examples = labelled(tokenizer, ["cat"] * 4000, np.arange(4000) // 400)
    first = batches.shuffled(examples, 32, 0).take(10).as_numpy_iterator()
    assert min(len(set(labels)) for _, labels in first) >= 7
