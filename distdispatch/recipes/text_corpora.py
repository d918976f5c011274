"""Reads CLINC150 and CoNLL-U treebanks. Nothing here needs TensorFlow."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from distdispatch.text import decoded, nearest_path, suggestion

try:
    from conllu.exceptions import ParseException
    from conllu.parser import parse_line
except ModuleNotFoundError:
    raise ImportError(
        "The text recipe needs conllu. Install the extra: distdispatch[text]."
    ) from None

SPLITS = ("train", "val", "test")
# Universal Dependencies' parts of speech.
TAGS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"),
)

_CLINC = "Get it from the data folder of github.com/clinc/oos-eval."
_TREEBANK = "Get one from github.com/UniversalDependencies, such as UD_English-PUD."
_FIELDS = ("id", "form", "lemma", "upos")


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
    content, splits = read_json(path, _CLINC), dict[str, list[Query]]()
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


def read_json(path: Path, remedy: str) -> dict[str, object]:
    """Returns the object in a JSON file. `remedy` says where to get a sound one."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. {remedy} {nearest_path(path)}".strip())
    try:
        content = json.loads(_text_of(path))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Line {error.lineno} of {path} is not JSON: {error.msg}. {remedy}"
        ) from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object. {remedy}")
    return content


def _read_domains(path: Path) -> dict[str, str]:
    domain_of: dict[str, str] = {}
    for domain, intents in read_json(path, _CLINC).items():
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
    sentences: list[Sentence] = []
    # Line by line, because conllu.parse does not say where in a file an error is.
    for number, line in enumerate(map(str.strip, _text_of(path).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        subject = f"Line {number} of {path}"
        try:
            token = parse_line(line, _FIELDS)
        except ParseException:
            raise ValueError(
                f"{subject} is not CoNLL-U: {line[:60]!r}. A line starts with the word's number, "
                "and has tabs between its columns."
            ) from None
        place, word, tag = token["id"], token["form"], token.get("upos", "")
        if isinstance(place, tuple):  # A contraction's range, or an empty node.
            continue
        if place == 1:
            sentences.append(Sentence([], []))
        due = len(sentences[-1].words) + 1 if sentences else 1
        if place != due:
            raise ValueError(f"{subject} has word number {place}, where {due} is due.")
        if tag not in TAGS:
            raise ValueError(
                f"{subject} has {tag!r:.20} in column 4, which is not a universal part of speech. "
                f"{suggestion(tag.upper(), TAGS)}"
            )
        sentences[-1].words.append(word)
        sentences[-1].tags.append(TAGS.index(tag))
    return sentences


def _text_of(path: Path) -> str:
    try:
        return decoded(path.read_bytes())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(part, str) for part in value)
