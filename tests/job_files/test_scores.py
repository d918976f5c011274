"""The metrics equal scikit-learn's, SciPy's and seqeval's."""

import itertools
import re

import numpy as np
import pytest
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from distdispatch.job_files import scores, spans

pytestmark = pytest.mark.parametrize("rng", [np.random.default_rng(seed) for seed in range(6)])


def test_macro_f1(rng):
    actual, predicted = rng.integers(0, 12, (2, 15))
    expected = sklearn.f1_score(actual, predicted, average="macro")
    assert scores.macro_f1(actual, predicted) == pytest.approx(expected)


def test_f1_leaves_out_a_label_that_neither_side_has(rng):
    actual, predicted = rng.random((2, 8, 9)) < 0.1
    expected = sklearn.f1_score(actual, predicted, average="macro", zero_division=np.nan)
    found = scores.f1((actual & predicted).sum(0), predicted.sum(0), actual.sum(0))
    assert found == pytest.approx(expected)


def test_correlations_with_ties(rng):
    first, second = rng.integers(0, 5, (2, 30)) + 1e6
    assert scores.pearson(first, second) == pytest.approx(stats.pearsonr(first, second)[0])
    assert scores.spearman(first, second) == pytest.approx(stats.spearmanr(first, second)[0])
    assert np.isnan(scores.pearson(first, np.full(30, 0.1)))


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_span_f1_of_any_sequence_of_tags(rng, prefixes):
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("A", "B-C"))]
    actual = [rng.choice(tags, rng.integers(1, 9)).tolist() for _ in range(40)]
    predicted = [
        [tag if rng.random() < 0.7 else str(rng.choice(tags)) for tag in row] for row in actual
    ]
    assert spans.are_span_tags(tags) and not spans.are_span_tags(["NOUN", "O"])
    assert scores.span_f1(actual, predicted) == pytest.approx(seqeval.f1_score(actual, predicted))


def test_mrr_is_scikit_learns_ranking_precision(rng, monkeypatch):
    monkeypatch.setattr(scores, "_SCORES_AT_ONCE", 70)
    queries, matches = rng.normal(size=(2, 20, 4))
    expected = sklearn.label_ranking_average_precision_score(np.eye(20), queries @ matches.T)
    ranks = scores.ranks_of_matches(queries, matches, np.arange(20), 20 + rng.permutation(20))
    assert np.mean(1 / ranks) == pytest.approx(expected)


def test_a_repeated_text_does_not_lower_a_rank(rng):
    vectors, pairs = rng.normal(size=(8, 4)), rng.integers(0, 8, (20, 2))
    expected = []
    for query, match in pairs:
        rivals = set(pairs[:, 1]) - {query, *pairs[pairs[:, 0] == query, 1]}
        expected.append(1 + sum(vectors[query] @ (vectors[r] - vectors[match]) > 0 for r in rivals))
    assert scores.ranks_of_matches(*vectors[pairs.T], *pairs.T).tolist() == expected


def test_the_likeliest_tags_are_the_best_of_all_whose_spans_open(rng):
    tags, logits = ["B-A", "B-B", "I-A", "I-B", "O"], rng.normal([0, 0, 1, 1, 0], 1, (4, 5))
    paths = {
        " ".join(tags[n] for n in path): path for path in itertools.product(range(5), repeat=4)
    }
    valid = [
        path for text, path in paths.items() if re.fullmatch(r"(O |B-(.) (I-\2 )*)*", text + " ")
    ]
    expected = max(valid, key=lambda path: logits[range(4), path].sum())
    assert spans.likeliest(logits, spans.allowed_pairs(tags)) == list(expected)
    assert spans.are_strict(tags, valid) and not spans.are_strict(tags, [[2, 2, 4, 3, 1]])
