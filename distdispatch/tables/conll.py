"""CoNLL and CoNLL-U: a word on each line, and a blank line after each sentence."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from distdispatch import extras
from distdispatch.tables.table import Dialect, Row, Table

with extras.importing_from("text"):
    from conllu.exceptions import ParseException
    from conllu.parser import parse_line

CONLLU_NAMES = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MOST_WORDS = 1_000_000  # In a sentence.
_SAMPLED_LINES = 500
_SPACES = re.compile(" +")  # Not the no-break space, which may be a word.

Lines = Callable[[], Iterable[str]]


def looks_like_conll(lines: Iterable[str]) -> bool:
    """Whether blank lines part the others, and most of those have equally many one-word fields."""
    rows = list(map(_fields, itertools.islice(lines, _SAMPLED_LINES)))
    filled = [row for row in rows if row != [""]]
    counts = collections.Counter(len(row) for row in filled if " " not in "".join(row))
    is_parted = any(a == [""] != b for a, b in itertools.pairwise(rows[1:]))
    return is_parted and max(counts.values(), default=0) > 0.6 * len(filled)


def open_conll(path: Path, dialect: Dialect, lines: Lines) -> Table:
    sample = itertools.islice(lines(), _SAMPLED_LINES)
    counts = collections.Counter(len(_fields(line)) for line in sample if is_word(line, None))
    width = max(counts, key=counts.__getitem__, default=0)

    def word_in(number: int, line: str) -> Sequence[str] | None:
        if not is_word(line, width):
            return None
        if len(fields := _fields(line)) != width:
            raise ValueError(
                f"Line {number} of {path} has {len(fields)} column(s), and the other words have "
                f"{width}: {line[:60]!r}."
            )
        return fields

    return Table(path, "conll", dialect, None, width, lambda: _sentences(path, lines(), word_in))


def open_conllu(path: Path, dialect: Dialect, lines: Lines) -> Table:
    return Table(
        path, "conllu", dialect, CONLLU_NAMES, len(CONLLU_NAMES), lambda: _treebank(path, lines())
    )


def is_word(line: str, width: int | None) -> bool:
    """Whether a CoNLL line is neither blank, a comment nor a document's start."""
    if line.startswith("#"):  # It may be the word "#", or a hashtag.
        return len(fields := _fields(line)) == width and "=" not in fields
    return bool(line.strip()) and not line.startswith("-DOCSTART-")


def is_conllu_word(line: str) -> bool:
    """False also for the range of a contraction, and for an empty node."""
    return line.partition("\t")[0].strip().isdecimal()


def line_of_word(table: Table, row: Row, word: int) -> int:
    """Returns the line of a sentence's word, which counts from 0."""
    lines = enumerate(row.source, row.line - _lines_before_words(table, row))
    return [number for number, line in lines if holds_word(table, line)][word]


def holds_word(table: Table, line: str) -> bool:
    return is_conllu_word(line) if table.format == "conllu" else is_word(line, table.width)


def _lines_before_words(table: Table, row: Row) -> int:
    return next(index for index, line in enumerate(row.source) if holds_word(table, line))


def _fields(line: str) -> list[str]:
    line = line.strip(" \t\n")
    return [one.strip(" ") for one in line.split("\t")] if "\t" in line else _SPACES.split(line)


def _sentences(
    path: Path, lines: Iterable[str], word_in: Callable[[int, str], Sequence[str] | None]
) -> Iterator[Row]:
    """A sentence's source starts with the blank lines and comments before it."""
    words: list[Sequence[str]] = []
    source: list[str] = []
    first = 0
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        line = line.rstrip("\n")
        if words and not line.strip():
            yield Row(first, list(map(list, zip(*words, strict=True))), source)
            words, source = [], []
        source.append(line)
        if (word := word_in(number, line)) is not None:
            first = first if words else number
            words.append(word)
            if len(words) > MOST_WORDS:
                raise ValueError(
                    f"The sentence at line {first} of {path} has over {MOST_WORDS:,} words. Put a "
                    "blank line after each sentence."
                )


def _treebank(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    """Goes by the words' numbers, line by line: `conllu.parse` does not say where errors are."""
    words: list[list[str]] = []
    source: list[str] = []
    waiting: list[str] = []  # The lines since the last word, which may begin the next sentence.
    first = 0
    for number, line in enumerate(map(str.strip, lines), 1):
        waiting.append(line)
        if not line or line.startswith("#") or (place := _number(path, number, line)) is None:
            continue
        if place == 1 and words:
            yield _with_words(path, Row(first, list(map(list, zip(*words, strict=True))), source))
            words, source = [], []
        if place != len(words) + 1:
            raise ValueError(
                f"Line {number} of {path} has word number {place}, where {len(words) + 1} is due."
            )
        first = first if words else number
        words.append([*line.split("\t"), *"_" * len(CONLLU_NAMES)][: len(CONLLU_NAMES)])
        source += waiting
        waiting.clear()
    if words:
        yield _with_words(path, Row(first, list(map(list, zip(*words, strict=True))), source))


def _number(path: Path, number: int, line: str) -> int | None:
    """Returns a word's number, and None for a contraction's range or an empty node."""
    try:
        place = parse_line(line, ("id",))["id"] if "\t" in line else None
    except ParseException:
        place = None
    if place is None:
        raise ValueError(
            f"Line {number} of {path} is not CoNLL-U: {line[:60]!r}. A line starts with the word's "
            "number, and has tabs between its columns."
        )
    return place if isinstance(place, int) else None


def _with_words(path: Path, sentence: Row) -> Row:
    forms = sentence.cells[CONLLU_NAMES.index("form")]
    if len(forms) > 2 and set(forms) == {"_"}:
        raise ValueError(
            f"The sentence at line {sentence.line} of {path} has no words, only '_'. Some "
            "treebanks come without their text: fill it in as their README says."
        )
    return sentence
