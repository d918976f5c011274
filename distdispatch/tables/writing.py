"""Writes a table's rows with columns added, a few at a time, into a file that appears whole."""

import contextlib
import csv
import decimal
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from distdispatch import atomic, extras
from distdispatch.tables import conll
from distdispatch.tables.opening import FORMATS, format_of
from distdispatch.tables.table import Cell, Row, Table, as_text, to_json
from distdispatch.text import inert_in_spreadsheets

# Each row of the table, with its added cells.
Answers: TypeAlias = Iterable[tuple[Row, Sequence[Cell]]]
# The added columns, each with its type: str, float, list[str] or list[float].
Added: TypeAlias = Mapping[str, object]

_ROWS_AT_ONCE = 8192
_EXCEL_DIGITS = 15
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


def check_output(path: Path, table: Table) -> str:
    """Returns the format that `path` names, and raises unless `table` can be written there."""
    format_ = format_of(path)
    if format_ == "txt" or (format_ == "tsv" and table.format == "conll"):
        format_ = "conll" if table.has_sentences else "tsv"
    if format_ is None or (format_ == "xlsx" and path.suffix.lower() != ".xlsx"):
        endings = ", ".join(f".{ending}" for ending in FORMATS)
        raise ValueError(f"The ending of {str(path)!r} names no format. Choose from {endings}.")
    if format_ in ("conll", "conllu") and table.format not in (format_, "conllu"):
        raise ValueError(f"Only a file of that layout can be written as {path.suffix}. Try .jsonl.")
    if path.exists() and path.samefile(table.path):
        raise ValueError(f"{path} is the file that is read. Choose another name.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    return format_


def write(path: Path, table: Table, added: Added, answers: Answers) -> None:
    """Replaces `path` once all `answers` are written."""
    format_ = check_output(path, table)
    writers: dict[str, Callable[[Path, Table, Added, Answers], None]] = {
        "csv": functools.partial(_delimited, delimiter=","),
        "tsv": functools.partial(_delimited, delimiter="\t"),
        "json": functools.partial(_json, is_list=True),
        "jsonl": functools.partial(_json, is_list=False),
        "xlsx": _workbook,
        "parquet": _parquet,
        "conll": _conll,
        "conllu": _conll,
    }
    with atomic.naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as temporary:
        writers[format_](temporary, table, added, answers)


def names_of(table: Table) -> list[str]:
    """Returns the header. Columns without one are named by their numbers."""
    return list(table.names or map(str, range(1, table.width + 1)))


def _keys(table: Table, added: Added) -> list[str]:
    """Returns distinct names, for the formats that would lose a column otherwise."""
    keys: list[str] = []
    for number, name in enumerate(names_of(table), 1):
        keys.append(f"{name}_{number}" if name in keys else name)
    return [*keys, *added]


def _cells(answers: Answers) -> Iterator[list[Cell]]:
    return ([*row.cells, *more] for row, more in answers)


def _delimited(path: Path, table: Table, added: Added, answers: Answers, delimiter: str) -> None:
    def written(cell: Cell) -> str:
        text = as_text(cell)
        return text if _NUMBER.fullmatch(text) else inert_in_spreadsheets(text)

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        for cells in itertools.chain([[*names_of(table), *added]], _cells(answers)):
            writer.writerow(map(written, cells))


def _json(path: Path, table: Table, added: Added, answers: Answers, is_list: bool) -> None:
    keys = _keys(table, added)
    with path.open("wb") as file:
        file.write(b"[\n" * is_list)
        for number, cells in enumerate(_cells(answers)):
            file.write(b"," * (is_list and number > 0))
            file.write(to_json(dict(zip(keys, cells, strict=True))) + b"\n")
        file.write(b"]\n" * is_list)


def _workbook(path: Path, table: Table, added: Added, answers: Answers) -> None:
    with extras.importing_from("text"):
        import xlsxwriter

    options = {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate(itertools.chain([[*names_of(table), *added]], _cells(answers))):
            for column, cell in enumerate(cells):
                if _is_excel_number(cell):
                    failed = sheet.write_number(row, column, cell)
                else:
                    failed = (text := as_text(cell)) and sheet.write_string(row, column, text)
                if failed:
                    raise ValueError(
                        f"Row {row + 1:,} does not fit in Excel, which holds 1,048,576 rows and "
                        "32,767 characters in a cell. Write a .csv or .parquet file."
                    )


def _is_excel_number(cell: Cell) -> bool:
    """A long id stays text, since Excel would round it."""
    if isinstance(cell, bool) or not isinstance(cell, int | float | decimal.Decimal):
        return False
    return math.isfinite(cell) and abs(cell) < 10**_EXCEL_DIGITS


def _parquet(path: Path, table: Table, added: Added, answers: Answers) -> None:
    with extras.importing_from("text"):
        import pyarrow
        from pyarrow import parquet

    text, number = pyarrow.string(), pyarrow.float32()
    known: dict[object, pyarrow.DataType] = {
        str: text,
        float: number,
        list[str]: pyarrow.list_(text),
    }
    known[list[float]] = pyarrow.list_(number)
    own = pyarrow.list_(text) if table.has_sentences else text
    types = [
        *(table.types.get(name, own) for name in names_of(table)),
        *map(known.get, added.values()),
    ]
    schema, rows = pyarrow.schema(zip(_keys(table, added), types, strict=True)), _cells(answers)

    def array(cells: Sequence[Cell], kind: pyarrow.DataType) -> pyarrow.Array:
        if kind == text:
            cells = [None if cell is None else as_text(cell) for cell in cells]
        return pyarrow.array(cells, kind)

    with contextlib.closing(parquet.ParquetWriter(path, schema)) as writer:
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            columns = list(map(array, zip(*chunk, strict=True), types))
            writer.write_batch(pyarrow.record_batch(columns, schema=schema))


def _conll(path: Path, table: Table, added: Added, answers: Answers) -> None:
    """Keeps each line. A tag is a further column, or in CoNLL-U an item of the last one."""
    with path.open("w", encoding="utf-8") as file:
        for row, more in answers:
            tags = zip(*more, strict=True)
            for line in row.source:
                if conll.holds_word(table, line):
                    line = _with_tags(
                        table, line.rstrip(), dict(zip(added, next(tags), strict=True))
                    )
                file.write(f"{line}\n")
        file.write("\n")


def _with_tags(table: Table, line: str, tags: Mapping[str, str]) -> str:
    if table.format == "conll":
        return (" " if " " in line and "\t" not in line else "\t").join([line, *tags.values()])
    *fields, misc = [*line.split("\t"), *"_" * table.width][: table.width]
    items = [misc] * (misc != "_") + [f"{name}={tag}" for name, tag in tags.items()]
    return "\t".join([*fields, "|".join(items)])
