"""Progress on standard error: a bar on a terminal, plain lines in a pipe."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from distdispatch.text import printable

_SECONDS_BETWEEN_LINES = 5.0
_MOST_ENTRIES_SHOWN = 4

Update = Callable[[int, Mapping[str, Mapping[str, Any]]], None]


@contextlib.contextmanager
def show_progress(mode: bool | str, start: int, stop: int) -> Iterator[Update]:
    """Yields `update(step, metrics)`. With `mode="auto"`, a pipe gets nothing."""
    if mode not in (True, False, "auto"):
        raise ValueError(f'progress must be "auto", True or False; got {mode!r}.')
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not mode or start >= stop or (mode == "auto" and not on_terminal):
        yield lambda step, metrics: None
    elif on_terminal:
        losses = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        with bars.Progress(
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.description}", markup=False, table_column=losses),
            console=Console(stderr=True),
            redirect_stdout=sys.stdout.isatty(),
            expand=True,
        ) as bar:
            task = bar.add_task("", total=stop, completed=start)
            yield lambda step, metrics: bar.update(
                task, completed=step, description=_losses(metrics)
            )
    else:
        last = [-_SECONDS_BETWEEN_LINES]

        def print_line(step: int, metrics: Mapping[str, Mapping[str, Any]]) -> None:
            if step >= stop or time.monotonic() - last[0] >= _SECONDS_BETWEEN_LINES:
                last[0] = time.monotonic()
                print(
                    f"step {step}/{stop}  {_losses(metrics)}".rstrip(), file=sys.stderr, flush=True
                )

        yield print_line


def _losses(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    shown = [f"{printable(name)} {values['loss']:.4g}" for name, values in metrics.items()]
    more = ", ..." if len(shown) > _MOST_ENTRIES_SHOWN else ""
    return f"loss: {', '.join(shown[:_MOST_ENTRIES_SHOWN])}{more}" if shown else ""
