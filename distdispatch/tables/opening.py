"""Chooses a file's reader."""

import codecs
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from distdispatch.tables import binary, conll, delimited, json_files
from distdispatch.tables.table import Column, Dialect, Table, lines_of
from distdispatch.text import nearest_path, suggestion

FORMATS = ("csv", "tsv", "txt", "json", "jsonl", "xlsx", "parquet", "conll", "conllu")
_OTHER_ENDINGS = {
    **dict.fromkeys(("xlsm", "xlsb", "xls", "ods"), "xlsx"),
    **dict.fromkeys(("bio", "iob", "iob2"), "conll"),
    **{"tab": "tsv", "ndjson": "jsonl", "pq": "parquet"},
}


def format_of(path: Path) -> str | None:
    """Returns the format that a file's ending names."""
    ending = path.suffix.lower().removeprefix(".")
    return ending if ending in FORMATS else _OTHER_ENDINGS.get(ending)


def open_table(path: Path, dialect: Dialect, columns: Sequence[Column], of_words: bool) -> Table:
    """Opens a file of any format.

    Args:
        path: The file.
        dialect: What the user has said about it.
        columns: Those that the caller is after. They tell a header from a title above it.
        of_words: Whether a .txt or .tsv file may be in CoNLL's layout.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It cannot be read, or can be read in several ways.
    """
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {str(path)!r}. {nearest_path(path)}".strip())
    check(dialect)
    format_ = dialect.format or format_of(path) or "txt"
    lines = functools.partial(lines_of, path, dialect)
    may_be_conll = of_words and dialect.format is None and format_ in ("txt", "tsv")
    if may_be_conll and conll.looks_like_conll(lines()):
        format_ = "conll"
    dialect = dataclasses.replace(dialect, format=format_)
    if format_ == "conll":
        return conll.open_conll(path, dialect, lines)
    if format_ == "conllu":
        return conll.open_conllu(path, dialect, lines)
    if format_ == "xlsx":
        return binary.open_workbook(path, dialect, columns)
    if format_ == "parquet":
        return binary.open_parquet(path, dialect)
    if format_ in ("json", "jsonl"):
        return json_files.open_table(path, dialect)
    return delimited.open_table(path, dialect, columns)


def check(dialect: Dialect) -> None:
    """Raises a ValueError that starts with the name of a setting that is wrong."""
    if dialect.format not in (None, *FORMATS):
        hint = suggestion(str(dialect.format), FORMATS)
        raise ValueError(f"format cannot be {dialect.format!r}. {hint}")
    if dialect.delimiter is not None and (
        len(dialect.delimiter) != 1 or dialect.delimiter in '"\n'
    ):
        raise ValueError(f"delimiter must be one character; got {dialect.delimiter!r}.")
    if dialect.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ","; got {dialect.decimal!r}.')
    if dialect.separator == "":
        raise ValueError("separator is empty.")
    try:
        "".encode(codecs.lookup(dialect.encoding or "utf-8").name)
    except LookupError:
        raise ValueError(
            f"encoding cannot be {dialect.encoding!r}. Give Python's name for it, such as "
            "'cp1252', 'utf-16' or 'shift_jis'."
        ) from None
