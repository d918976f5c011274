"""Progress on standard error: a bar on a terminal, plain lines in a pipe."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from distdispatch.text import printable
from distdispatch.training.reporting.report import Metrics, Report

_logger = logging.getLogger("distdispatch")
_SECONDS_BETWEEN_LINES = 5.0
_MOST_ENTRIES_SHOWN = 4


class Progress:
    """Shows nothing, and leaves it to the log to name an entry that is being traced."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._results = ""

    def show_step(self, step: int) -> None:
        """May be called from any thread."""
        self._step = step

    def show_tracing(self, entry: str | None) -> None:
        if entry is not None:
            _logger.info("step %d  tracing %r", self._step, entry)

    def show_report(self, report: Report) -> None:
        self._step, self._results = report.step, _losses(report.metrics)
        if best := report.best:
            value = f"{printable(best['monitor'])} {best['value']:.4g}"
            self._results += f"  best: {value} at step {best['step']}"


class _Lines(Progress):
    def __init__(self, step: int, stop: int) -> None:
        super().__init__(step)
        self._stop = stop
        self._last_line = -math.inf

    def show_step(self, step: int) -> None:
        super().show_step(step)
        # Slow steps get lines of their own, later than a report would.
        if self._last_line > 0 and self._waited() >= 2 * _SECONDS_BETWEEN_LINES:
            with contextlib.suppress(OSError):  # The next report's line raises it, between steps.
                self._print(self._results)

    def show_tracing(self, entry: str | None) -> None:
        if entry is not None:
            with contextlib.suppress(OSError):
                self._print(f"tracing {entry!r}")

    def show_report(self, report: Report) -> None:
        is_first = not self._results
        super().show_report(report)
        if is_first or report.step >= self._stop or self._waited() >= _SECONDS_BETWEEN_LINES:
            self._print(self._results)

    def _waited(self) -> float:
        return time.monotonic() - self._last_line

    def _print(self, text: str) -> None:
        print(f"step {self._step}/{self._stop}  {text}".rstrip(), file=sys.stderr, flush=True)
        self._last_line = time.monotonic()


class _Bar(Progress):
    def __init__(self, step: int, stop: int, bar: bars.Progress) -> None:
        super().__init__(step)
        self._bar = bar
        self._task = bar.add_task("", total=stop, completed=step)

    def show_step(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def show_tracing(self, entry: str | None) -> None:
        text = self._results if entry is None else f"tracing {entry!r}"
        self._bar.update(self._task, description=text, refresh=True)

    def show_report(self, report: Report) -> None:
        super().show_report(report)
        self._bar.update(self._task, completed=report.step, description=self._results)


@contextlib.contextmanager
def show_progress(mode: bool | str, start: int, stop: int) -> Iterator[Progress]:
    """With `mode="auto"`, a pipe gets nothing."""
    if mode not in (True, False, "auto"):
        raise ValueError(f'progress must be "auto", True or False; got {mode!r}.')
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not mode or start >= stop or (mode == "auto" and not on_terminal):
        yield Progress(start)
    elif on_terminal:
        results = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        with bars.Progress(
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.description}", markup=False, table_column=results),
            console=Console(stderr=True),
            redirect_stdout=sys.stdout.isatty(),
            expand=True,
        ) as bar:
            yield _Bar(start, stop, bar)
    else:
        yield _Lines(start, stop)


def _losses(metrics: Metrics) -> str:
    shown = [f"{printable(name)} {values['loss']:.4g}" for name, values in metrics.items()]
    more = ", ..." if len(shown) > _MOST_ENTRIES_SHOWN else ""
    return f"loss: {', '.join(shown[:_MOST_ENTRIES_SHOWN])}{more}" if shown else ""
