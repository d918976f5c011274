"""Tags that mark spans of words: BIO, IOBES and BILOU."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_SPAN_TAG = re.compile(r"O|([BIESLU])(?:[-_](.+))?")
_MOST_SLIPS = 0.1  # Of the spans. In the IOB1 scheme nearly all start with I.


def are_span_tags(tags: Sequence[str]) -> bool:
    """Whether they are BIO, IOBES or BILOU tags."""
    return all(map(_SPAN_TAG.fullmatch, tags))


def spans_in(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yields each span's start, end and type. An I that continues nothing starts one."""
    start, before = None, "O"
    for place, tag in enumerate([*tags, "O"]):
        if start is not None and not _continues(before, tag):
            yield start, place, before[2:]
            start = None
        if start is None and tag != "O":
            start = place
        before = tag


def are_strict(tags: Sequence[str], sentences: Iterable[Sequence[int]]) -> bool:
    """Whether the spans start with an opening tag. The sentences hold numbers of `tags`."""
    if not are_span_tags(tags):
        return False
    rows = ([tags[number] for number in sentence] for sentence in sentences)
    slips = [_is_inner(row[start]) for row in rows for start, *_ in spans_in(row)]
    return sum(slips) < _MOST_SLIPS * len(slips)


def allowed_pairs(tags: Sequence[str]) -> np.ndarray:
    """Says whether a column's tag may follow a row's. The last row is a sentence's start."""
    pairs = itertools.product([*tags, "O"], tags)
    allowed = [not _is_inner(tag) or _continues(before, tag) for before, tag in pairs]
    return np.reshape(allowed, (-1, len(tags)))


def likeliest(logits: np.ndarray, allowed: np.ndarray) -> list[int]:
    """Returns the tags with the highest sum of logits that only has allowed pairs (Viterbi)."""
    best = logits.argmax(1)
    if allowed[np.append(-1, best[:-1]), best].all():
        return list(best.tolist())
    penalties = np.where(allowed, 0, -np.inf)
    totals, origins = logits[0] + penalties[-1], []
    for row in logits[1:]:
        candidates = totals[:, None] + penalties[:-1]
        origins.append(candidates.argmax(0))
        totals = candidates.max(0) + row
    path = [int(totals.argmax())]
    for origin in reversed(origins):
        path.append(int(origin[path[-1]]))
    return path[::-1]


def _is_inner(tag: str) -> bool:
    return tag[0] in "IEL"


def _continues(before: str, tag: str) -> bool:
    return _is_inner(tag) and before[0] in "BI" and tag[2:] == before[2:]
