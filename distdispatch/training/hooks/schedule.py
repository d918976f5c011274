"""Decides where a span of steps ends, and calls the hooks that are then due."""

from collections.abc import Callable, Sequence
from typing import TypedDict

from distdispatch.training.hooks import windows
from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.windows import Means, Window
from distdispatch.training.reporting.report import Report
from distdispatch.training.run_state import RunState


class ScheduleState(TypedDict):
    windows: dict[str, Window]
    pending: list[str]


class Schedule:
    """Keeps a window of means for the loop and for each cadence.

    Attributes:
        hooks: Those of the present call of `train`, in the order in which they are called.
        pending: The names of the hooks that are due at this step and have not returned yet.
        broken_pipe: The error of a hook whose reader has gone. The other hooks are still called.
    """

    def __init__(
        self,
        steps_per_loop: int,
        state: RunState,
        make_report: Callable[[Means], Report],
    ) -> None:
        self.hooks: Sequence[Hook] = ()
        self.broken_pipe: BrokenPipeError | None = None
        self._steps_per_loop, self._state = steps_per_loop, state
        self._make_report = make_report
        self.pending: list[str] = []
        self._windows = {"loop": windows.empty()}
        self._step, self._counts = state.step, state.counts
        self._until_step = state.step
        self._is_in_loop = False
        self._due: list[Hook] = []

    @property
    def loop(self) -> Window:
        """The present loop so far, or the last one."""
        return self._windows["loop"]

    @property
    def is_behind(self) -> bool:
        """Whether there are steps that `add_span` has not taken in."""
        return self._state.step > self._step

    def get_state(self) -> ScheduleState:
        return ScheduleState(windows=self._windows, pending=self.pending)

    def set_state(self, state: ScheduleState) -> None:
        """Called after the run's state has been restored."""
        self._windows, self.pending = self._windows | state["windows"], state["pending"]
        self._step, self._counts = self._state.step, self._state.counts

    def begin(self, hooks: Sequence[Hook], until_step: int) -> None:
        self.hooks, self._until_step, self.broken_pipe = hooks, until_step, None
        self._due = [hook for hook in hooks if hook.name in self.pending]

    def next_stop(self, until_step: int) -> int:
        periods = [self._steps_per_loop, *(hook.every for hook in self.hooks if hook.every)]
        return min(until_step, *((self._state.step // n + 1) * n for n in periods))

    def add_span(self, seconds: float) -> None:
        """Takes in the steps since the last call, whose means are in the run's state."""
        state, start, counts = self._state, self._step, self._counts
        self._step, self._counts = state.step, state.counts
        means = Means(
            metrics=state.metrics,
            gradient_norms=state.gradient_norms,
            cosines=state.cosines,
            seconds=state.seconds,
        )
        picks = {entry: float(self._counts[entry] - counts[entry]) for entry in state.metrics}
        steps = state.step - start
        span = Window(
            means=means,
            rows={entry: summary.rows for entry, summary in state.summaries.items()},
            picks=picks,
            timed_picks=state.timed_picks,
            metric_states={e: summary.metric_state for e, summary in state.summaries.items()},
            steps=steps,
            seconds=seconds,
        )
        are_open = {str(n): start % n > 0 for n in map(self._period_of, self.hooks) if n}
        are_open["loop"] = self._is_in_loop
        before = dict(self._windows)
        self._windows.clear()
        for key, is_open in are_open.items():
            earlier = before[key] if is_open and key in before else windows.empty()
            self._windows[key] = windows.joined(earlier, span, state.summaries)
        state.metrics = self.loop["means"]["metrics"]
        periods = [self._steps_per_loop, *(h.every for h in self.hooks if h.every and h.ends_loop)]
        self._is_in_loop = all(state.step % period for period in periods)
        self._set_due([hook for hook in self.hooks if self._is_due(hook)])

    def end_loop(self) -> None:
        """Ends the loop where the call of `train` ends."""
        if self._is_in_loop:
            self._is_in_loop = False
            self._set_due([h for h in self.hooks if h.every is None or h in self._due])

    def before_span(self) -> None:
        for hook in self.hooks:
            hook.before_span(self._state.step)

    def call_due(self) -> None:
        while self._due:
            hook = self._due[0]
            key = str(self._period_of(hook) or "loop")
            try:
                hook(self._make_report(self._windows.get(key, self.loop)["means"]))
            except BrokenPipeError as error:
                self.broken_pipe = error
            self._set_due(self._due[1:])

    def _period_of(self, hook: Hook) -> int | None:
        """The cadence of a hook that has a window of its own."""
        return None if hook.ends_loop else hook.every

    def _is_due(self, hook: Hook) -> bool:
        if hook.at_end and self._state.step == self._until_step:
            return True
        return self._state.step % hook.every == 0 if hook.every else not self._is_in_loop

    def _set_due(self, hooks: list[Hook]) -> None:
        self._due = hooks
        self.pending = [hook.name for hook in hooks if hook.name]
