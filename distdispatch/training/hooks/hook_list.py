"""A Trainer's own hooks, their order around the user's, and the Reports that they all get."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from distdispatch.devices.cluster.messages import Exchange
from distdispatch.step.tasks import Task
from distdispatch.training import rates
from distdispatch.training.epochs import Lengths
from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.callbacks import StatefulHook
from distdispatch.training.hooks.records import LogHook, ProgressHook
from distdispatch.training.hooks.schedule import Schedule
from distdispatch.training.hooks.validator import Validator
from distdispatch.training.hooks.windows import Means
from distdispatch.training.reporting.progress import Progress, show_progress
from distdispatch.training.reporting.report import Report
from distdispatch.training.run_state import RunState
from distdispatch.training.stepper import Stepper

_logger = logging.getLogger("distdispatch")


class HookList:
    """The order is validation, the log, progress, and then the hooks of a call of `train`.

    Attributes:
        schedule: Calls the hooks when they are due.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        stepper: Stepper,
        run_state: RunState,
        exchange: Exchange,
        *,
        lengths: Lengths,
        steps_per_loop: int,
        validator: Validator | None,
        directory: Path | None,
    ) -> None:
        self._tasks, self._stepper, self._run_state = tasks, stepper, run_state
        self._exchange, self._lengths, self._validator = exchange, lengths, validator
        self._is_chief = exchange.replicas.place[0] == 0
        self.schedule = Schedule(steps_per_loop, run_state, self.report)
        self._log: LogHook | None = None
        if self._is_chief:
            self._log = LogHook(directory, run_state, self.schedule) if directory else None
            stepper.on_trace = lambda entry: Progress(run_state.step).show_tracing(entry)

    @property
    def wants_to_stop(self) -> bool:
        is_out_of_patience = self._validator is not None and self._validator.is_out_of_patience
        return is_out_of_patience or self.schedule.broken_pipe is not None

    @contextlib.contextmanager
    def scheduled(
        self, hooks: Sequence[Hook], progress: bool | str, until_step: int
    ) -> Iterator[None]:
        """Schedules the hooks of one call of `train`, and shows its progress."""
        stepper, step = self._stepper, self._run_state.step
        before = stepper.on_step, stepper.on_trace
        with show_progress(self._is_chief and progress, step, until_step) as shown:
            if self._is_chief:
                stepper.on_step, stepper.on_trace = shown.show_step, shown.show_tracing
            own = [hook for hook in (self._validator, self._log) if hook is not None]
            self.schedule.begin([*own, ProgressHook(shown), *hooks], until_step)
            try:
                yield
            finally:
                stepper.on_step, stepper.on_trace = before

    def last_step(self, until_step: int, callbacks: Sequence[StatefulHook]) -> int:
        """Returns `until_step`, or the step at which this call stopped early before a restart."""
        step = self._run_state.step
        stops = [hook.stopped_at for hook in callbacks if hook.stopped_at is not None]
        if self._validator is not None:
            self._validator.check_best()
            if self._validator.is_out_of_patience:
                stops.append(step)
        end: int = min(self._exchange.share(min([until_step, *stops])))
        if end == step < until_step:
            _logger.warning("The run stopped early at step %d. Raise the patience to go on.", end)
        return end

    def rewind_log(self) -> None:
        if self._log is not None:
            self._log.rewind()

    def report(self, means: Means) -> Report:
        state, validator = self._run_state, self._validator
        return Report(
            state.step,
            state.counts,
            evaluation=copy.deepcopy(validator.evaluation_at(state.step) if validator else None),
            epochs=self._lengths.passes(state.counts),
            learning_rates=rates.learning_rates(self._tasks),
            best=validator.best if validator else None,
            **copy.deepcopy(means),
        )
