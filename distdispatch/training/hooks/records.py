"""The hooks that record a run: its log, its progress and its checkpoints."""

from pathlib import Path

from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.schedule import Schedule
from distdispatch.training.reporting.log import History
from distdispatch.training.reporting.progress import Progress
from distdispatch.training.reporting.report import Report
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.checkpoints import Checkpoints
from distdispatch.training.stepper import Stepper


class LogHook(Hook):
    name = "log"

    def __init__(self, directory: Path, run_state: RunState, schedule: Schedule) -> None:
        self._history, self._state, self._schedule = History(directory), run_state, schedule

    def rewind(self) -> None:
        """Removes the steps that will be logged again. A failed write may have left part of one."""
        step = self._state.step
        self._history.rewind(step - 1 if self.name in self._schedule.pending else step)

    def __call__(self, report: Report) -> None:
        loop = self._schedule.loop
        speed = loop["steps"] / loop["seconds"] if loop["seconds"] else 0.0
        self._history.add(report, self._state.planned_counts, speed)


class ProgressHook(Hook):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def __call__(self, report: Report) -> None:
        self._progress.show_report(report)


class CheckpointHook(Hook):
    """Comes last, so that the checkpoint has what the other hooks did at its step."""

    ends_loop = True

    def __init__(self, checkpoints: Checkpoints, every: int, stepper: Stepper) -> None:
        self._checkpoints, self.every, self._stepper = checkpoints, every, stepper

    def before_span(self, step: int) -> None:
        self._checkpoints.raise_if_failed()

    def __call__(self, report: Report) -> None:
        self._stepper.refresh()  # Builds the optimizers that those hooks have brought.
        self._checkpoints.start_saving()
