"""The table that every command prints."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from distdispatch.text import printable

_PIPE_WIDTH = 1 << 20  # In a pipe no cell wraps, so that each row is one line.


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[int]
) -> None:
    """Prints every cell as plain text. The `numeric` columns are aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        side: JustifyMethod = "right" if index in numeric else "left"
        table.add_column(Text(printable(title)), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def milliseconds(seconds: Mapping[str, float]) -> dict[str, str]:
    """Returns the cells for an entry's `Report.seconds`, by their titles."""
    return {
        f"{part} ms": f"{1000 * seconds[part]:,.2f}" if part in seconds else ""
        for part in ("step", "input")
    }
