"""Reads a column's cells as numbers or as lists. How they are written is settled for the column."""

import ast
import decimal
import json
import math
import re
from collections.abc import Sequence

from distdispatch.tables.table import Cell, Table, as_text

_SEPARATORS = (",", ";", "|", "\n")
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?|[^\s,]""")
_LARGEST = 1e18  # Its square is still a float32.


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{other} '\u00a0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def numbers(table: Table, lines: Sequence[int], cells: Sequence[Cell]) -> list[float]:
    """Returns the cells' numbers, with a decimal point or a decimal comma.

    Raises:
        ValueError: One is no number, or the column can be read both ways.
    """
    pairs = zip(lines, cells, strict=True)
    typed = [(line, as_text(cell).strip()) for line, cell in pairs if not _is_number(cell)]
    mark = _decimal_mark(table, typed)
    plain = str.maketrans({**dict.fromkeys(".,' \u00a0\u202f", ""), mark: ".", "\u2212": "-"})
    found = [float(cell if _is_number(cell) else cell.translate(plain)) for cell in cells]
    for line, cell, number in zip(lines, cells, found, strict=True):
        if not math.fabs(number) <= _LARGEST:
            raise ValueError(f"{table.place(line)} has {as_text(cell)!r:.40}, which is too large.")
    return found


def label_lists(table: Table, lines: Sequence[int], cells: Sequence[Cell]) -> list[list[str]]:
    """Returns each cell's labels, from a list, a list written as text, or `a;b`.

    Raises:
        ValueError: The column has several possible separators.
    """
    lists = list(map(as_list, cells))
    typed = zip(lines, cells, lists, strict=True)
    texts = [(line, as_text(cell).strip()) for line, cell, found in typed if found is None]
    separator = table.dialect.separator or _separator(table, texts)
    parts = (
        _unwrapped(cell).split(separator) if found is None else found
        for cell, found in zip(cells, lists, strict=True)
    )
    return [list(filter(None, map(str.strip, some))) for some in parts]


def words(cell: Cell) -> list[str]:
    """Returns the items of a list, or a text's parts between spaces."""
    found = as_list(cell)
    return as_text(cell).split() if found is None else found


def as_list(cell: Cell) -> list[str] | None:
    """Returns a list's items as text. It may be written out, as JSON or pandas do."""
    if isinstance(cell, str) and (text := cell.strip())[:1] + text[-1:] in ("[]", "{}"):
        try:
            cell = json.loads(text, parse_float=decimal.Decimal)
        except (ValueError, RecursionError):
            cell = _python_list(text)
    return list(map(as_text, cell)) if isinstance(cell, list) else None


def _python_list(text: str) -> list[object] | None:
    """NumPy writes no commas, and Python would join its strings into one."""
    try:
        return [ast.literal_eval(item[0]) for item in _ITEM.finditer(text[1:-1])]
    except (ValueError, SyntaxError):
        return None


def _unwrapped(cell: Cell) -> str:
    """Takes the brackets off a list without quotes, such as [a, b] or PostgreSQL's {a,b}."""
    text = as_text(cell).strip()
    return text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text


def _is_number(cell: Cell) -> bool:
    return isinstance(cell, int | float | decimal.Decimal) and not isinstance(cell, bool)


def _decimal_mark(table: Table, typed: Sequence[tuple[int, str]]) -> str:
    dialect = table.dialect
    misfits = {
        mark: next(((line, text) for line, text in typed if not pattern.fullmatch(text)), None)
        for mark, pattern in _NUMBERS.items()
        if dialect.decimal in (None, mark)
    }
    fitting = [mark for mark, misfit in misfits.items() if misfit is None]
    if not fitting:
        line, text = max(filter(None, misfits.values()))
        remedy = "Correct it, or leave the cell empty."
        if any(pattern.fullmatch(text) for pattern in _NUMBERS.values()):
            remedy = "The column must have either decimal points or decimal commas."
        elif table.names is None and line == typed[0][0]:
            remedy += f" If that is the header: {dialect.setting('header', True)}"
        raise ValueError(f"{table.place(line)} has {text!r:.40}, which is not a number. {remedy}")
    # Where cells are separated by semicolons, a point is as likely to separate thousands.
    doubtful = ",." if dialect.delimiter == ";" else ","
    for line, text in typed if len(fitting) > 1 else ():
        if any(sign in text for sign in doubtful):
            raise ValueError(
                f"{table.place(line)} has {text!r}, which may have decimals or thousands. "
                f"{dialect.setting('decimal', '.', ',')}"
            )
    return fitting[0]


def _separator(table: Table, texts: Sequence[tuple[int, str]]) -> str:
    firsts = {
        sign: next((line for line, text in texts if sign in text), None) for sign in _SEPARATORS
    }
    used = [sign for sign, line in firsts.items() if line is not None]
    if len(used) > 1:
        raise ValueError(
            f"{table.place(firsts[used[0]] or 0)} has {used[0]!r} among its labels, and "
            f"{table.unit.lower()} {firsts[used[1]]} has {used[1]!r}. "
            f"{table.dialect.setting('separator', *used)}"
        )
    return (used or _SEPARATORS)[0]
