"""The hooks that record a run: its log, its progress and its checkpoints."""

from collections.abc import Callable

from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.windows import Window
from distdispatch.training.reporting.log import History
from distdispatch.training.reporting.progress import Progress
from distdispatch.training.reporting.report import Report
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.checkpoints import Checkpoints


class Logging(Hook):
    name = "log"

    def __init__(self, history: History, state: RunState, loop: Callable[[], Window]) -> None:
        self._history, self._state, self._loop = history, state, loop

    def __call__(self, report: Report) -> None:
        loop = self._loop()
        speed = loop["steps"] / loop["seconds"] if loop["seconds"] else 0.0
        self._history.add(report, self._state.planned_counts, speed)


class Showing(Hook):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def __call__(self, report: Report) -> None:
        self._progress.show_report(report)


class Saving(Hook):
    """Comes last, so that the checkpoint has what the other hooks did at its step.

    Args:
        refresh: Builds the optimizers that those hooks have brought, as the next step would.
    """

    ends_loop = True

    def __init__(self, checkpoints: Checkpoints, every: int, refresh: Callable[[], object]) -> None:
        self._checkpoints, self.every, self._refresh = checkpoints, every, refresh

    def before_span(self, step: int) -> None:
        self._checkpoints.writer.check()

    def __call__(self, report: Report) -> None:
        self._refresh()
        self._checkpoints.start_saving()
