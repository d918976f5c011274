"""A progress bar for work other than training, which leaves nothing on the screen."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from rich.file_proxy import FileProxy

from distdispatch.text import printable


@contextlib.contextmanager
def progress_bar(total: float | None, *, is_shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives a function to call once for each part of the work, with the text to show.

    Args:
        total: The number of parts, if it is known.
        is_shown: Whether a terminal gets the bar. A pipe never does.
    """
    has_bar = isinstance(sys.stderr, FileProxy)  # That of `train`, when a callback predicts.
    if not is_shown or has_bar or sys.stderr is None or not sys.stderr.isatty():
        yield lambda description: None
        return
    with progress.Progress(
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),
        transient=True,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda description: bar.update(task, advance=1, description=printable(description))
