"""Tables for a terminal, and plain columns for a pipe."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distdispatch.text import printable

_MOST_STYLED_ROWS = 200  # rich takes a millisecond a row.


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int]
) -> None:
    """Prints every cell as plain text. The `numeric` columns are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if sys.stdout.isatty() and len(cells) <= _MOST_STYLED_ROWS:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for index, title in enumerate(header):
            table.add_column(
                Text(title), justify="right" if index in numeric else "left", overflow="fold"
            )
        for row in cells:
            table.add_row(*map(Text, row))
        Console().print(table)
        return
    widths = [max(map(cell_len, column)) for column in zip(header, *cells, strict=True)]
    for line in (header, *cells):
        gaps = [" " * (width - cell_len(cell)) for width, cell in zip(widths, line, strict=True)]
        pairs = enumerate(zip(gaps, line, strict=True))
        print("  ".join(g + c if i in numeric else c + g for i, (g, c) in pairs).rstrip())
