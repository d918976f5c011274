"""CSV and TSV."""

import contextlib
import csv
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from distdispatch.tables import grid
from distdispatch.tables.table import MOST_CHARACTERS, Column, Dialect, Row, Table, lines_of

_DELIMITERS = ("\t", ",", ";", "|")
_ONE_COLUMN = "\0"  # No line has it.
_EVEN_SHARE = 0.8


def open_table(path: Path, dialect: Dialect, columns: Sequence[Column]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    lines = list(itertools.islice(lines_of(path, dialect), grid.SAMPLED_ROWS))
    delimiter = dialect.delimiter or _delimiter(path, dialect, lines, columns)
    sample = _sample(lines, delimiter)
    is_plain_text = dialect.format == "txt" and delimiter == _ONE_COLUMN  # It has no title.
    header = grid.header_of(sample[:1] if is_plain_text else sample, columns, dialect)
    width = len(header.cells) if header else grid.commonest_width(sample)[0]
    if header is None and dialect.format == "tsv":  # Editors trim the tabs before empty cells.
        width = max((len(row.cells) for row in sample), default=0)
    is_spaced = header is not None and all(cell.startswith(" ") for cell in header.cells[1:])
    reader = _Reader(path, dataclasses.replace(dialect, delimiter=delimiter), header, width)
    reader = dataclasses.replace(reader, is_spaced=is_spaced and width > 1)
    quotes = reader.has_quotes() if dialect.quotes is None else dialect.quotes
    names = header and [cell.strip() for cell in header.cells]
    return Table(
        path, dialect.format or "csv", reader.dialect, names, width, lambda: reader.rows(quotes)
    )


@dataclasses.dataclass(frozen=True)
class _Reader:
    """`is_spaced` says that a space follows each delimiter."""

    path: Path
    dialect: Dialect
    header: Row | None
    width: int
    is_spaced: bool = False

    def rows(self, quotes: bool) -> Iterator[Row]:
        for line, cells, _ in grid.below(self.header, self._parsed(quotes)):
            if any(cell.strip() for cell in cells[self.width :]):
                raise ValueError(
                    f"Line {line} of {self.path} has {len(cells)} cells, and the file "
                    f"{self.width} column(s). Put quotes around a text that holds "
                    f"{self.dialect.delimiter!r}."
                )
            yield Row(line, [*cells[: self.width], *[""] * (self.width - len(cells))])

    def has_quotes(self) -> bool:
        """Whether quotes enclose cells. Spreadsheets write TSV with them, and scripts without."""
        if self.dialect.delimiter != "\t":
            return self.dialect.format != "txt" or self.dialect.delimiter != _ONE_COLUMN
        try:
            joining = [r.line for r in self.rows(True) if any("\n" in cell for cell in r.cells)]
        except ValueError:
            return False
        unquoted = grid.below(self.header, self._parsed(False))
        if joining and all(len(row.cells) == self.width for row in unquoted):
            raise ValueError(
                f"Line {joining[0]} of {self.path} has a quote, which may be a part of the text or "
                f"enclose several lines. {self.dialect.setting('quotes', False, True)}"
            )
        return True

    def _parsed(self, quotes: bool) -> Iterator[Row]:
        reader = csv.reader(
            lines_of(self.path, self.dialect),
            delimiter=self.dialect.delimiter or ",",
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            cause = "a quote that is not closed at the end of its cell"
            if "limit" in str(error):
                cause = f"a cell of over {MOST_CHARACTERS:,} characters, or {cause}"
            raise ValueError(
                f"Line {line} of {self.path} has {cause}. Double the quotes inside a quoted text. "
                f"If no cell is quoted: {self.dialect.setting('quotes', False)}"
            ) from None


def _sample(lines: Iterable[str], delimiter: str) -> list[Row]:
    reader, rows, line = csv.reader(lines, delimiter=delimiter), [], 1
    with contextlib.suppress(csv.Error):  # The full reading names the line.
        for cells in reader:
            rows.append(Row(line, cells))
            line = reader.line_num + 1
    return list(grid.without_blanks(rows))


def _delimiter(path: Path, dialect: Dialect, lines: list[str], columns: Sequence[Column]) -> str:
    """Returns the one that reveals the header, or else the one that gives rows of one width."""
    samples = {delimiter: _sample(lines, delimiter) for delimiter in _DELIMITERS}
    headers = []
    for delimiter, sample in samples.items() if dialect.header is not False else ():
        count, header = grid.named_header(sample, columns)
        if header is not None:
            headers.append((count, -header.line, len(header.cells), delimiter))
    if headers:
        *_, width, delimiter = max(headers)
        return delimiter if width > 1 else _ONE_COLUMN
    widths = {delimiter: grid.commonest_width(sample) for delimiter, sample in samples.items()}
    if widths["\t"][0] > 1 or dialect.format == "txt":
        return "\t" if widths["\t"][0] > 1 else _ONE_COLUMN
    even = [one for one, (width, share) in widths.items() if width > 1 and share >= _EVEN_SHARE]
    needed = max((column for column in columns if isinstance(column, int)), default=0)
    even = [one for one in even if widths[one][0] >= needed] or even
    if len(even) > 1 and needed:
        raise ValueError(
            f"The lines of {path} split evenly at {even[0]!r} and at {even[1]!r}. "
            f"{dialect.setting('delimiter', *even)}"
        )
    usual = "\t" if dialect.format == "tsv" else ","
    return max(even, key=widths.__getitem__, default=usual)
