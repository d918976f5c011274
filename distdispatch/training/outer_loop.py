"""One call of `train`: a span of steps, then the hooks that are due, and so on."""

import contextlib
import logging
import time
from collections.abc import Sequence

from distdispatch.data.stream import Cancelled
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.training import signals
from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.callbacks import StatefulHook
from distdispatch.training.hooks.hook_list import HookList
from distdispatch.training.hooks.records import CheckpointHook
from distdispatch.training.reporting.report import Report
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.checkpoints import Checkpoints
from distdispatch.training.stepper import Stepper
from distdispatch.training.stopping import Stopping

_logger = logging.getLogger("distdispatch")


class OuterLoop:
    """Runs on the caller's thread, and hands each span of steps to `thread`."""

    def __init__(
        self,
        stepper: Stepper,
        run_state: RunState,
        hooks: HookList,
        *,
        checkpoints: Checkpoints | None,
        checkpoint_every: int,
        thread: signals.StepThread,
        stopping: Stopping,
        exchange: Exchange,
    ) -> None:
        self._stepper, self._run_state, self._exchange = stepper, run_state, exchange
        self._hooks, self._schedule = hooks, hooks.schedule
        self._checkpoints, self._checkpoint_every = checkpoints, checkpoint_every
        self._thread, self._stopping = thread, stopping
        self._span_stop = 0

    def run(self, until_step: int, callbacks: Sequence[Hook], progress: bool | str) -> Report:
        """Trains to `until_step` and saves. Takes no step if the checkpoint is past it."""
        cadences = sorted({hook.every for hook in callbacks if hook.every})
        self._exchange.require_same(
            {"until_step": until_step, "the callbacks' cadences": cadences},
            "Ask all for the same steps.",
        )
        self._stopping.clear()
        hooks = list(callbacks)
        with contextlib.ExitStack() as stack:
            if self._checkpoints:
                stack.enter_context(self._checkpoints.in_use())
                hooks.append(
                    CheckpointHook(self._checkpoints, self._checkpoint_every, self._stepper)
                )
            stack.enter_context(signals.catching_signals(self._stopping.on_signal))
            stack.enter_context(self._stepper.profiler.training_from(self._run_state.step))
            stack.enter_context(self._hooks.scheduled(hooks, progress, until_step))
            with contextlib.suppress(Cancelled):  # A signal came before the first step.
                self._train_between_callbacks(until_step, callbacks)
        if self._stopping.signal:
            if self._checkpoints:
                step = self._run_state.step
                _logger.info("Saved step %d. Run it again to go on from there.", step)
            raise signals.exit_for(self._stopping.signal)
        if self._schedule.broken_pipe:
            raise self._schedule.broken_pipe
        return self._hooks.report(self._schedule.loop["means"])

    def _train_between_callbacks(self, until_step: int, callbacks: Sequence[Hook]) -> None:
        stateful = [hook for hook in callbacks if isinstance(hook, StatefulHook)]
        until_step = self._hooks.last_step(until_step, stateful)
        self._stepper.averages.take_out()
        self._refresh()
        has_finished = False
        with contextlib.ExitStack() as stack:
            for hook in stateful if until_step >= self._run_state.step else ():
                hook.begin(until_step)
                stack.callback(lambda hook=hook: hook.end(has_finished))  # type: ignore[misc]
            try:
                self._train_and_save(until_step, has_callbacks=bool(callbacks))
            except BaseException as error:
                self._exchange.blame_peers(error)
                self._rescue(error)
                raise
            self._stepper.averages.put_in()
            has_finished = not (self._stopping.signal or self._schedule.broken_pipe)

    def _train_and_save(self, until_step: int, has_callbacks: bool) -> None:
        self._close_span(0.0)  # A second Ctrl-C leaves one open.
        step = self._run_state.step
        if until_step > step or (until_step == step and self._schedule.pending):
            if self._checkpoints:
                self._refresh()  # A callback's `set_state` may have changed the models.
                self._checkpoints.finish_restoring(has_callbacks)
            self._hooks.rewind_log()
            with contextlib.suppress(Cancelled):  # That validation stays pending in the checkpoint.
                self._run_spans(until_step)
            self._stepper.refresh()
        if self._checkpoints and self._stepper.is_sound:
            self._checkpoints.note_step(min(until_step, self._run_state.step))
            self._checkpoints.save()

    def _run_spans(self, until_step: int) -> None:
        schedule, goes_on = self._schedule, True
        schedule.call_due()
        while not self._should_stop() and goes_on and self._run_state.step < until_step:
            schedule.before_span()
            if self._stepper.refresh() and self._checkpoints:
                self._checkpoints.restore_new_variables()
            self._span_stop, began = schedule.next_stop(until_step), time.perf_counter()
            goes_on = self._thread.run(lambda: self._stepper.train_to(self._span_stop))
            self._close_span(time.perf_counter() - began)
            schedule.call_due()
        schedule.end_loop()
        schedule.call_due()
        self._should_stop()  # So that every worker learns of a signal during the last hooks.

    def _close_span(self, seconds: float) -> None:
        if self._schedule.is_behind:
            self._stepper.close_loop()
            self._schedule.add_span(seconds)
            if self._checkpoints:
                self._checkpoints.note_step(self._run_state.step)

    def _should_stop(self) -> bool:
        return self._stopping.should_stop(self._hooks.wants_to_stop)

    def _refresh(self) -> None:
        """Applies freezing, `compile` and `enable_lora`, and restores the variables they bring."""
        self._stepper.refresh()
        if self._checkpoints:
            self._checkpoints.restore_new_variables()

    def _rescue(self, error: BaseException) -> None:
        """Saves the sound steps before an error. A second Ctrl-C asks not to wait for that."""
        step = self._run_state.step
        is_impatient = isinstance(error, KeyboardInterrupt) and self._stopping.signal
        if is_impatient or not (self._checkpoints and self._stepper.is_sound and step):
            return
        if not self._exchange.replicas.in_cluster:
            self._close_span(0.0)
        elif self._schedule.is_behind and step == self._span_stop:
            return  # The workers compare their batches at a span's end, and these differed.
        self._checkpoints.rescue()
