"""JSON lists of records, and JSON Lines."""

import decimal
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from distdispatch.tables.table import Cell, Dialect, Row, Table, lines_of

_MOST_COLUMNS = 10_000
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_LIST_OF_RECORDS = re.compile(r"\s*\[\s*(\{|$)")
# Half of an emoji, as a text that was cut short may end with. Other escapes are passed over.
_HALF_CHARACTER = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.I)
# Decimal keeps 1.0 apart from 1.00, and long ids whole.
_DECODER = json.JSONDecoder(parse_float=decimal.Decimal, strict=False)


def open_table(path: Path, dialect: Dialect) -> Table:
    """Reads the file once for its columns, since a record may lack some."""
    names: dict[str, None] = {}
    width = 0
    for line, record in _records(path, dialect):
        if isinstance(record, dict) and not width:
            names |= dict.fromkeys(record)
        elif isinstance(record, list) and not names:
            width = max(width, len(record))
        else:
            raise ValueError(
                f"Line {line} of {path} has {record!r:.60} in place of a record. Write objects "
                'such as {"text": ..., "label": ...}.'
            )
        if max(width, len(names)) > _MOST_COLUMNS:
            raise ValueError(f"By line {line}, {path} has over {_MOST_COLUMNS:,} columns.")

    def rows() -> Iterator[Row]:
        for line, record in _records(path, dialect):
            cells = list(map(record.get, names)) if names else list(record)
            yield Row(line, cells + [None] * (width - len(cells)))

    format_ = dialect.format or "json"
    return Table(path, format_, dialect, list(names) or None, width or len(names), rows)


def _records(path: Path, dialect: Dialect) -> Iterator[tuple[int, Cell]]:
    lines, first = lines_of(path, dialect), next(lines_of(path, dialect), "")
    if dialect.format == "jsonl" and not _LIST_OF_RECORDS.match(first):
        for number, text in enumerate(lines, 1):
            yield from _values(path, text, 0, number)
        return
    text = "".join(lines).rstrip()
    start = len(text) - len(text.lstrip())
    if text.startswith("[", start):
        if not text.endswith("]"):
            raise ValueError(f"{path} does not end with the ] of its list. Is it cut short?")
        yield from _values(path, text[:-1], start + 1, 1)
        return
    # Many programs write JSON Lines under the ending .json.
    values = _values(path, text, 0, 1)
    for line, record in values:
        if line == 1 + text.count("\n", 0, start) and _holds_records(record):
            raise ValueError(
                f"{path} is one object, with its rows inside. Save a list of records, as pandas "
                'does with orient="records".'
            )
        yield line, record
        yield from values


def _values(path: Path, text: str, position: int, first_line: int) -> Iterator[tuple[int, Cell]]:
    """Yields each JSON value from `position` on with its line, which `json.loads` cannot give."""
    text = _HALF_CHARACTER.sub(lambda found: r"\ufffd" if found[1] else found[0], text)
    line, counted = first_line, 0
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = _DECODER.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            line = first_line + error.lineno - 1 if hasattr(error, "lineno") else line
            line = min(line, first_line + text.rstrip().count("\n"))
            cause = getattr(error, "msg", "it is nested too deep, or has too long a number")
            raise ValueError(f"Line {line} of {path} is not JSON: {cause}.") from None
        yield line, value


def _holds_records(record: Cell) -> bool:
    """Whether it is a whole table: all columns as collections, or a list of records under a key."""
    values: Iterable[Cell] = record.values() if isinstance(record, dict) else ()
    lists = [value for value in values if isinstance(value, list)]
    has_records = len(lists) == 1 and len(lists[0]) > 1 and isinstance(lists[0][0], dict)
    is_by_column = bool(values) and all(isinstance(value, dict) for value in values)
    return is_by_column or (has_records and not any(isinstance(value, str) for value in values))
