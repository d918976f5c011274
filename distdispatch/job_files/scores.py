"""Metrics over a whole set, in NumPy."""

from collections.abc import Sequence

import numpy as np

from distdispatch.job_files.spans import spans_in

_SCORES_AT_ONCE = 1 << 24


def f1(hits: np.ndarray | int, predicted: np.ndarray | int, actual: np.ndarray | int) -> float:
    """Takes counts for each label, and averages over those that occur or are predicted."""
    totals = np.atleast_1d(predicted) + actual
    occurs = totals > 0
    return float(np.mean(2 * np.atleast_1d(hits)[occurs] / totals[occurs])) if occurs.any() else 0.0


def macro_f1(actual: np.ndarray, predicted: np.ndarray) -> float:
    size = max(actual.max(), predicted.max()) + 1
    found = (actual[actual == predicted], predicted, actual)
    return f1(*(np.bincount(labels, minlength=size) for labels in found))


def pearson(first: np.ndarray, second: np.ndarray) -> float:
    """Returns NaN if either is constant."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return float("nan")
    return float(np.corrcoef(first, second)[0, 1])


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    def ranks(values: np.ndarray) -> np.ndarray:
        _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (np.cumsum(counts) - (counts - 1) / 2)[places]  # Equal values share their mean.

    return pearson(ranks(first), ranks(second))


def span_f1(actual: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> float:
    """A span counts if its type and both its ends are right, as in CoNLL's evaluation."""
    ours, theirs = (
        {(number, *span) for number, tags in enumerate(sentences) for span in spans_in(tags)}
        for sentences in (predicted, actual)
    )
    return f1(len(ours & theirs), len(ours), len(theirs))


def ranks_of_matches(
    queries: np.ndarray, matches: np.ndarray, query_ids: np.ndarray, match_ids: np.ndarray
) -> np.ndarray:
    """Returns the rank of each query's own match among all distinct matches, from 1.

    Neither the query itself nor its other matches count against it. A tie does.

    Args:
        queries: A unit vector for each pair's first text.
        matches: Those of the second texts.
        query_ids: A number for each first text, which equal texts share.
        match_ids: Those of the second texts.
    """
    distinct, firsts, own = np.unique(match_ids, return_index=True, return_inverse=True)
    candidates, ranks = matches[firsts], np.empty(len(queries), np.int64)
    excused: dict[int, list[int]] = {int(text): [place] for place, text in enumerate(distinct)}
    for query, place in zip(query_ids.tolist(), own.tolist(), strict=True):
        excused.setdefault(query, []).append(place)
    step = max(_SCORES_AT_ONCE // len(candidates), 1)
    for start in range(0, len(queries), step):
        for row, scores in enumerate(queries[start : start + step] @ candidates.T, start):
            beats = scores >= scores[own[row]]
            beats[excused[int(query_ids[row])]] = False
            ranks[row] = 1 + np.count_nonzero(beats)
    return ranks
