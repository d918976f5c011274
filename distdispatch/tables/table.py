"""What every file format is read as."""

import dataclasses
import decimal
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

from distdispatch.text import suggestion

MOST_CHARACTERS = 1_000_000  # In a cell.
_LONGEST_LINE = 16 * MOST_CHARACTERS
_USUAL = ("cp1252", "utf-16")  # What Excel saves as "CSV" and as "Unicode text".
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Cell: TypeAlias = Any  # Text, None, or any value of JSON, Excel or Parquet.
Column: TypeAlias = str | int  # A name, or a number from 1.
to_json = msgspec.json.Encoder(decimal_format="number").encode


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dialect:
    """What a user has said about a file. None leaves a setting to be found out.

    Attributes:
        from_flags: Whether the settings are flags, and not keys of a task.
    """

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    header: bool | None = None
    sheet: str | None = None
    decimal: str | None = None
    separator: str | None = None
    from_flags: bool = False

    def setting(self, key: str, *values: object) -> str:
        """Returns a sentence that says how to give one of these values."""
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        if self.from_flags:
            return f"Give {' or '.join(f'--{key}={text}' for text in texts)}."
        return f"Set {' or '.join(f'{key} = {text}' for text in texts)} in the task."


class Row(NamedTuple):
    """A row and the line where it starts. A CoNLL file's sentence also has its `source` lines."""

    line: int
    cells: Sequence[Cell]
    source: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Table:
    """A file whose rows can be read again and again.

    Attributes:
        names: The header, if there is one.
        rows: Yields those that are not blank, each with `width` cells.
        unit: What `Row.line` counts.
        types: A Parquet file's type of each column.
    """

    path: Path
    format: str
    dialect: Dialect
    names: Sequence[str] | None
    width: int
    rows: Callable[[], Iterator[Row]]
    unit: str = "Line"
    types: Mapping[str, object] = dataclasses.field(default_factory=dict)

    @property
    def has_sentences(self) -> bool:
        """Whether each cell is a list with a value for each word."""
        return self.format in ("conll", "conllu")

    def place(self, line: int) -> str:
        return f"{self.unit} {line} of {self.path}"

    def find(self, column: Column) -> int | None:
        """Returns a column's index. A name may differ from the header's in case and spaces."""
        if isinstance(column, int):
            return column - 1 if column <= self.width else None
        names = list(enumerate(self.names or ()))
        found = [index for index, name in names if name == column]
        found = found or [index for index, name in names if folded(name) == folded(column)]
        if len(found) > 1:
            raise ValueError(
                f"Columns {found[0] + 1} and {found[1] + 1} of {self.path} are both named "
                f"{column!r}. Rename one."
            )
        return found[0] if found else None

    def index_of(self, column: Column) -> int:
        """Like `find`, but raises if there is no such column."""
        if (index := self.find(column)) is not None:
            return index
        if (first := next(self.rows(), None)) is None and not self.names:
            raise ValueError(f"{self.path} has no rows.")
        if isinstance(column, int):
            raise ValueError(
                f"{self.place(first.line if first else 1)} has {self.width} column(s), so there is "
                f"no column {column}."
            )
        if self.names or first is None:
            hint = suggestion(column, self.names or ())
        elif self.has_sentences:
            hint = "A CoNLL file has no header, so give the column's number, from 1."
        else:
            cells = [as_text(cell)[:40] for cell in first.cells]
            hint = (
                f"{suggestion(column, cells)} That is {self.unit.lower()} {first.line}. If the "
                "file has no header, give the column's number, from 1."
            )
        raise ValueError(f"{self.path} has no column {column!r}. {hint}")


def folded(text: str) -> str:
    """Returns what texts have in common that differ only in case or spaces."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_text(cell: Cell) -> str:
    """Returns a cell as it was typed, as far as its format keeps that."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float | decimal.Decimal) and cell != cell):
        return ""
    return to_json(cell).decode() if isinstance(cell, list | dict | bool) else str(cell)


def lines_of(path: Path, dialect: Dialect | None) -> Iterator[str]:
    """Yields a text file's lines. Without a dialect, it can only be UTF-8."""
    encoding, number, line = (dialect and dialect.encoding) or "utf-8", 1, ""
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(_LONGEST_LINE):
                if _NOT_TEXT.search(line):
                    raise UnicodeError
                if len(line) == _LONGEST_LINE and not (dialect and dialect.format == "json"):
                    raise ValueError(
                        f"Line {number} of {path} is longer than {_LONGEST_LINE:,} characters."
                    )
                # Files that were joined have a byte order mark at each seam.
                yield line.lstrip("\ufeff")
                number += 1
        except UnicodeError:
            nul = ", or holds a NUL" if "\0" in line else ""
            other = (
                f" Or name its encoding. {dialect.setting('encoding', *_USUAL)}" if dialect else ""
            )
            raise ValueError(
                f"Line {number} of {path} is not {encoding.upper()} text{nul}. Save the file as "
                f"UTF-8.{other}"
            ) from None
