"""Finds the header and the rows among the cells of a CSV file or a sheet."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from distdispatch.tables.table import Column, Dialect, Row, as_text, folded

SAMPLED_ROWS = 200  # The header is looked for among so many.
_MOST_FULL_TITLES = 3  # Rows above a header that fill as many cells as it does.


def named_header(sample: Sequence[Row], columns: Sequence[Column]) -> tuple[int, Row | None]:
    """Returns the most of the columns' names that a row has, and the first such row."""
    names = {folded(column) for column in columns if isinstance(column, str)}
    found = [names & {folded(as_text(cell)) for cell in row.cells} for row in sample]
    most = max(map(len, found), default=0)
    if not most:
        return 0, None
    place = [len(some) for some in found].index(most)
    header, width = sample[place], _filled(sample[place])
    # Below other rows, a cell that says "text" may be a value, and those rows must not be lost.
    full_rows = sum(_filled(row) >= width for row in sample[:place])
    pairs = zip(found, sample, strict=True)
    recurs = any(some == found[place] and row.cells != header.cells for some, row in pairs)
    is_value = full_rows > _MOST_FULL_TITLES or (full_rows and recurs)
    return (0, None) if is_value else (most, header)


def header_of(sample: Sequence[Row], columns: Sequence[Column], dialect: Dialect) -> Row | None:
    """Returns the header, below any title."""
    if dialect.header is False:
        return None
    header = named_header(sample, columns)[1]
    if header is None and dialect.header:
        filled = list(map(_filled, sample))
        least = min(max(filled, default=0), 2)  # A title has one cell.
        return next(
            (row for row, count in zip(sample, filled, strict=True) if count >= least), None
        )
    return header


def commonest_width(sample: Sequence[Row]) -> tuple[int, float]:
    """Returns the commonest number of cells, and the share of rows that have it."""
    counts = collections.Counter(len(row.cells) for row in sample)
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return width, counts[width] / max(len(sample), 1)


def without_blanks(rows: Iterable[Row]) -> Iterator[Row]:
    """One empty cell is how a file of one column holds a row without a value, so it stays."""
    for row in rows:
        if row.cells == [""] or any(as_text(cell).strip() for cell in row.cells):
            yield row


def below(header: Row | None, rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in without_blanks(rows) if header is None or row.line > header.line)


def _filled(row: Row) -> int:
    return sum(bool(as_text(cell).strip()) for cell in row.cells)
