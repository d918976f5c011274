"""Excel workbooks and Parquet files."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from distdispatch import extras
from distdispatch.tables import grid
from distdispatch.tables.table import Cell, Column, Dialect, Row, Table, as_text
from distdispatch.text import suggestion

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_ROWS_AT_ONCE = 4096


def open_workbook(path: Path, dialect: Dialect, columns: Sequence[Column]) -> Table:
    """Opens the sheet that is named, or else the one that has the columns."""
    tables = {
        name: _sheet_as_table(path, dialect, columns, sheet)
        for name, sheet in _sheets(path, dialect).items()
    }
    found = {
        name: sum(table.find(column) is not None for column in columns)
        for name, table in tables.items()
    }
    best = [name for name, count in found.items() if count == max(found.values())]
    if not best:
        raise ValueError(f"{path} has no rows.")
    if len(best) > 1 and found[best[0]]:
        raise ValueError(
            f"Several sheets of {path} have these columns. {dialect.setting('sheet', *best[:4])}"
        )
    return tables[best[0]]


def open_parquet(path: Path, dialect: Dialect) -> Table:
    with extras.importing_from("text"):
        import pyarrow
        from pyarrow import parquet

    def rows() -> Iterator[Row]:
        numbers = itertools.count(1)
        try:
            with parquet.ParquetFile(path) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE):
                    for cells in zip(*(one.to_pylist() for one in batch.columns), strict=True):
                        yield Row(next(numbers), cells)
        except pyarrow.ArrowException as error:
            raise _unreadable(path, "Parquet", error) from None

    try:
        schema = parquet.read_schema(path)
    except pyarrow.ArrowException as error:
        raise _unreadable(path, "Parquet", error) from None
    types = dict(zip(schema.names, schema.types, strict=True))
    return Table(path, "parquet", dialect, schema.names, len(schema.names), rows, "Row", types)


def _sheets(path: Path, dialect: Dialect) -> dict[str, "CalamineSheet"]:
    with extras.importing_from("text"):
        import python_calamine as calamine

    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        visible = calamine.SheetVisibleEnum.Visible
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
        if dialect.sheet is not None:
            if dialect.sheet not in book.sheet_names:
                hint = suggestion(dialect.sheet, book.sheet_names)
                raise ValueError(f"{path} has no sheet {dialect.sheet!r}. {hint}")
            names = [dialect.sheet]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except calamine.CalamineError as error:
        raise _unreadable(path, "a workbook", error) from None
    return {name: sheet for name, sheet in sheets.items() if sheet.height}


def _sheet_as_table(
    path: Path, dialect: Dialect, columns: Sequence[Column], sheet: "CalamineSheet"
) -> Table:
    def cells() -> Iterator[Row]:
        for number, row in enumerate(sheet.iter_rows(), 1):
            yield Row(number, list(map(_as_typed, row)))

    sample = list(itertools.islice(grid.without_blanks(cells()), grid.SAMPLED_ROWS))
    header = grid.header_of(sample, columns, dialect)
    names = header and [as_text(cell).strip() for cell in header.cells]
    return Table(
        path, "xlsx", dialect, names, sheet.width, lambda: grid.below(header, cells()), "Row"
    )


def _as_typed(cell: Cell) -> Cell:
    """A workbook stores 7 as 7.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _unreadable(path: Path, kind: str, error: Exception) -> ValueError:
    return ValueError(f"{path} cannot be read as {kind}: {str(error).rstrip('.')}.")
