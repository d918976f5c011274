"""A Trainer's own hooks, their order around the user's, and the Reports that they all get."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

from distdispatch.devices.cluster.messages import Exchange
from distdispatch.step.tasks import Task
from distdispatch.training import rates
from distdispatch.training.epochs import Lengths
from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.callbacks import StatefulHook
from distdispatch.training.hooks.keras_callbacks import Fit
from distdispatch.training.hooks.records import Logging, Saving, Showing
from distdispatch.training.hooks.roster import Roster
from distdispatch.training.hooks.schedule import Schedule
from distdispatch.training.hooks.validation import Validating, Validation
from distdispatch.training.hooks.windows import Means
from distdispatch.training.reporting.log import History
from distdispatch.training.reporting.progress import Progress, show_progress
from distdispatch.training.reporting.report import Metrics, Report
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.best import BestWeights
from distdispatch.training.saving.checkpoints import Checkpoints
from distdispatch.training.saving.hook_states import HookStates
from distdispatch.training.stepper import Stepper

_logger = logging.getLogger("distdispatch")


class Lineup:
    """The order is validation, the log, progress, the user's callbacks, and saving.

    Attributes:
        schedule: Calls the hooks when they are due.
        roster: Turns callbacks into hooks.
        validating: The hook that validates, if the run does.
        history: The log, if this worker writes one.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        stepper: Stepper,
        state: RunState,
        states: HookStates,
        exchange: Exchange,
        *,
        lengths: Lengths,
        steps_per_loop: int,
        checkpoints: Checkpoints | None,
        checkpoint_every: int,
        validation: Validation | None,
        validate: Callable[[Validation], Metrics],
        request_stop: Callable[[], None],
    ) -> None:
        self._tasks, self._stepper, self._state = tasks, stepper, state
        self._exchange, self._lengths = exchange, lengths
        self._is_chief = exchange.replicas.place[0] == 0
        self.schedule = Schedule(steps_per_loop, state, states, self.report)
        self.validating: Validating | None = None
        self.history: History | None = None
        self._first: list[Hook] = []
        self._last: list[Hook] = []
        if validation is not None:
            best = BestWeights(tasks, checkpoints, exchange)
            evaluate = functools.partial(validate, validation)
            self.validating = Validating(validation, evaluate, best, states, exchange)
            self._first.append(self.validating)
        if checkpoints and self._is_chief:
            self.history = History(checkpoints.directory.path)
            self._first.append(Logging(self.history, state, lambda: self.schedule.loop))
        if checkpoints:
            self._last.append(Saving(checkpoints, checkpoint_every, stepper.refresh))
        make_fit = functools.partial(
            Fit,
            tasks,
            validation.every if validation else steps_per_loop,
            request_stop,
            has_validation=validation is not None,
            is_chief=self._is_chief,
        )
        self.roster = Roster(states, steps_per_loop, make_fit)
        if self._is_chief:
            stepper.on_trace = lambda entry: Progress(state.step).show_tracing(entry)

    @property
    def wants_to_stop(self) -> bool:
        has_run_out = self.validating is not None and self.validating.has_run_out
        return has_run_out or self.schedule.broken_pipe is not None

    @contextlib.contextmanager
    def around(self, users: Sequence[Hook], mode: bool | str, until_step: int) -> Iterator[None]:
        """Schedules the hooks of one call of `train`, and shows its progress in that `mode`."""
        stepper, mode = self._stepper, mode if self._is_chief else False
        before = stepper.on_step, stepper.on_trace
        with show_progress(mode, self._state.step, until_step) as progress:
            if self._is_chief:
                stepper.on_step, stepper.on_trace = progress.show_step, progress.show_tracing
            self.schedule.begin([*self._first, Showing(progress), *users, *self._last])
            try:
                yield
            finally:
                stepper.on_step, stepper.on_trace = before

    def end_of_call(self, until_step: int, stateful: Sequence[StatefulHook]) -> int:
        """Returns `until_step`, or the step at which this call has run out of patience before."""
        stops = [step for hook in stateful if (step := hook.stopped_at) is not None]
        if self.validating and self.validating.has_run_out:
            stops.append(self._state.step)
        end: int = min(self._exchange.share(min([until_step, *stops])))
        if end == self._state.step < until_step:
            _logger.warning("The run stopped early at step %d. Raise the patience to go on.", end)
        return end

    def report(self, means: Means) -> Report:
        state, validating = self._state, self.validating
        return Report(
            state.step,
            state.counts,
            evaluation=copy.deepcopy(validating.evaluation_at(state.step) if validating else None),
            epochs=self._lengths.passes(state.counts),
            learning_rates=rates.learning_rates(self._tasks),
            best=validating.best if validating else None,
            **copy.deepcopy(means),
        )
