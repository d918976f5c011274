"""Reads CLINC150 and CoNLL-U treebanks. Nothing here needs TensorFlow."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from distdispatch.encoders.config import read_settings
from distdispatch.tables import conll
from distdispatch.tables.table import Dialect
from distdispatch.text import decoded, suggestion

SPLITS = ("train", "val", "test")
# Universal Dependencies' parts of speech.
TAGS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"),
)

_CLINC = "Get it from the data folder of github.com/clinc/oos-eval."
_TREEBANK = "Get one from github.com/UniversalDependencies, such as UD_English-PUD."


class Query(NamedTuple):
    text: str
    intent: int
    domain: int


class Queries(NamedTuple):
    """CLINC150 by split, without its out-of-scope queries. Labels index the two lists."""

    splits: dict[str, list[Query]]
    intents: list[str]
    domains: list[str]


class Sentence(NamedTuple):
    """Words, and the index in `TAGS` of each."""

    words: list[str]
    tags: list[int]


def read_queries(folder: Path) -> Queries:
    """Reads data_small.json and domains.json.

    Raises:
        FileNotFoundError: One of them is missing.
        ValueError: One of them is malformed.
    """
    domain_of = _read_domains(folder / "domains.json")
    intents, domains = sorted(domain_of), sorted(set(domain_of.values()))
    labels = {name: (i, domains.index(domain_of[name])) for i, name in enumerate(intents)}
    path = folder / "data_small.json"
    content, splits = read_settings(path, _CLINC), dict[str, list[Query]]()
    for split in SPLITS:
        rows = content.get(split)
        if not rows or not isinstance(rows, list):
            raise ValueError(f'{path} has no list of queries under "{split}". {_CLINC}')
        for number, row in enumerate(rows, 1):
            subject = f'Query {number} of "{split}" in {path}'
            if not _is_list_of_text(row) or len(row) != 2:
                raise ValueError(f"{subject} is {row!r:.80}. Write [text, intent].")
            if row[1] not in labels:
                raise ValueError(
                    f"{subject} has the intent {row[1]!r}, which domains.json lacks. "
                    f"{suggestion(row[1], intents)}"
                )
        splits[split] = [Query(text, *labels[intent]) for text, intent in rows]
    return Queries(splits, intents, domains)


def read_treebank(folder: Path) -> dict[str, list[Sentence]]:
    """Reads the .conllu files, by split.

    Beside a file with "train" in its name, those with "dev" and "test" are the other splits. A
    split without a file gets every tenth of the training sentences.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: A line is malformed, or there are too few sentences to split.
    """
    paths = sorted(p for p in folder.iterdir() if p.suffix.lower() == ".conllu")
    paths = [path for path in paths if not path.name.startswith(".")]
    if not paths:
        raise FileNotFoundError(f"{folder} holds no .conllu file. {_TREEBANK}")
    val, test = _named(paths, "dev"), _named(paths, "test")
    if not _named(paths, "train"):
        val = test = []
    pool = _sentences(path for path in paths if path not in val + test)
    splits = {"train": [], "val": _sentences(val), "test": _sentences(test)}
    carved = {place: name for place, name in ((8, "val"), (9, "test")) if not splits[name]}
    for index, sentence in enumerate(pool):
        splits[carved.get(index % 10, "train")].append(sentence)
    if not all(splits.values()):
        raise ValueError(
            f"The treebank in {folder} has {len(pool)} sentence(s) to train on, and needs 10. "
            f"{_TREEBANK}"
        )
    return splits


def _read_domains(path: Path) -> dict[str, str]:
    domain_of: dict[str, str] = {}
    for domain, intents in read_settings(path, _CLINC).items():
        if not isinstance(intents, list) or not _is_list_of_text(intents):
            raise ValueError(f"The domain {domain!r} in {path} is not a list of intents. {_CLINC}")
        for intent in intents:
            if (first := domain_of.setdefault(intent, domain)) != domain:
                raise ValueError(f"{path} has {intent!r} in {first!r} and {domain!r}. Keep one.")
    return domain_of


def _named(paths: list[Path], word: str) -> list[Path]:
    return [path for path in paths if word in re.findall("[a-z]+", path.stem.lower())]


def _sentences(paths: Iterable[Path]) -> list[Sentence]:
    return [sentence for path in paths for sentence in _read_conllu(path)]


def _read_conllu(path: Path) -> list[Sentence]:
    table = conll.open_conllu(path, Dialect(), lambda: _text_of(path).split("\n"))
    sentences, columns = [], (table.index_of("form"), table.index_of("upos"))
    for row in table.rows():
        words, tags = (row.cells[column] for column in columns)
        for index, tag in ((index, tag) for index, tag in enumerate(tags) if tag not in TAGS):
            raise ValueError(
                f"{table.place(conll.line_of_word(table, row, index))} has {tag!r:.20} in column "
                f"4, which is not a universal part of speech. {suggestion(tag.upper(), TAGS)}"
            )
        sentences.append(Sentence(words, list(map(TAGS.index, tags))))
    return sentences


def _text_of(path: Path) -> str:
    try:
        return decoded(path.read_bytes())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(part, str) for part in value)
