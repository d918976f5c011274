"""Runs a Trainer's steps."""

import logging
from collections.abc import Callable, Mapping, Sequence

import keras

from distdispatch.compat import graphs
from distdispatch.data.stream import IsCancelled, Stream
from distdispatch.devices import batches, scopes
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.engines.py_function import PyFunctionEngine
from distdispatch.engines.sums import Sums
from distdispatch.options import Options
from distdispatch.policies.picker import Picker
from distdispatch.step import several, shards
from distdispatch.step.launcher import Launcher
from distdispatch.step.optimizers import build_optimizers
from distdispatch.step.setting import Setting
from distdispatch.step.step import Step
from distdispatch.step.tasks import Task, unique
from distdispatch.step.update import Updates
from distdispatch.training import evaluation
from distdispatch.training.changes import Changes
from distdispatch.training.loops.graph import GraphLoop
from distdispatch.training.loops.host import HostLoop
from distdispatch.training.loops.span import Entry, Loop, Span
from distdispatch.training.reporting.report import Metrics
from distdispatch.training.run_state import RunState

_logger = logging.getLogger("distdispatch")


class Stepper:
    """Advances a run's state by steps, and evaluates its entries.

    Attributes:
        is_sound: False once a step has failed midway, after which nothing may be saved.
        seeds: For the draws that name no generator.
        on_step: Called on the steps' thread with the number of steps done.
        on_trace: Called with an entry's name before it is traced, and with None afterwards.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        streams: Mapping[str, Stream],
        picker: Picker,
        state: RunState,
        exchange: Exchange,
        options: Options,
    ) -> None:
        self._tasks, self._streams, self._picker, self._state = tasks, streams, picker, state
        self._exchange, self._replicas, self._options = exchange, exchange.replicas, options
        self.is_sound = True
        self.on_step: Callable[[int], None] = lambda step: None
        self.on_trace: Callable[[str | None], None] = lambda name: None
        with graphs.at_top_level(self._replicas.strategy), self._replicas.on(0):
            self.seeds = keras.random.SeedGenerator(picker.seed % (2**31 - 1))
        self._setting = Setting(
            Sums(self._replicas),
            Updates(self._replicas, options.jit_compile),
            self.seeds,
            options.jit_compile,
            options.is_saved,
            packs=options.picks_per_step == 1,
            on_trace=lambda name: self.on_trace(name),
        )
        self._several: several.SeveralPicks | None = None
        if options.picks_per_step > 1:
            self._several = several.SeveralPicks(self._setting, options.combine, picker.seed)
        self._trainers: dict[str, Launcher] = {}
        self._testers: dict[str, Launcher] = {}
        self._stopping = self._lacks_optimizers = False
        self._spans: list[Span] = []
        self._make_steps(tasks)
        self._prepare_training(is_first=True)
        self._changes = Changes(tasks)

    def refresh(self) -> bool:
        """Takes up freezing, `compile` and `enable_lora`. Returns whether any entry has changed."""
        self._drop_changed()
        has_changed = self._lacks_optimizers
        if has_changed:
            self._prepare_training(is_first=False)
        return has_changed

    def set_stopping(self, stopping: bool) -> None:
        self._stopping = stopping
        self._loop.set_stopping(stopping)

    def train_to(self, stop: int) -> bool:
        """Trains up to step `stop`, or until told to stop. Returns whether the run can go on."""
        state, goes_on = self._state, bool(self._picker.active)
        if not self.is_sound:
            self._spans.clear()
            for launcher in self._trainers.values():
                launcher.step.forget_metrics()
        while goes_on and state.step < stop:
            end = min(stop, self._picker.horizon(state.step) or stop)
            span = Span(self._picker.names, state.step, end, self.on_step)
            try:
                self._loop.run(span)
            finally:
                state.add(span)
                self._spans.append(span)
                self.is_sound = span.is_sound
            goes_on = not span.was_stopped and self._goes_on_without(span.exhausted)
        return goes_on

    def close_loop(self) -> None:
        """Puts the metrics of the steps since the last call into the run's state."""
        spans, self._spans = self._spans, []
        if self.is_sound:
            self._state.close_loop(spans, lambda name: self._trainers[name].step.summarise)

    def evaluate(
        self, streams: Mapping[str, Stream], cancelled: IsCancelled | None = None
    ) -> Metrics:
        """Returns each entry's metrics over its stream. It builds no optimizer.

        Raises:
            Cancelled: `cancelled()` turned true, outside a cluster.
        """
        self._drop_changed()
        tasks = [task for task in self._tasks if task.name in streams]
        variables = unique([*(v for task in tasks for v in task.variables), self.seeds.state])
        with evaluation.unchanged(variables):
            return evaluation.evaluate(self._testers, streams, self._exchange, cancelled)

    def _drop_changed(self) -> None:
        if changed := self._changes.since_last():
            self.close_loop()  # The steps that are about to go hold the loop's metrics.
            self._lacks_optimizers = True
            self._make_steps(changed)

    def _make_steps(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            step = Step(task, self._setting, training=True)
            self._trainers[task.name] = (
                self._several.launcher(step) if self._several else Launcher(step)
            )
            self._testers[task.name] = Launcher(Step(task, self._setting, training=False))
            self._setting.updates.forget(task)

    def _prepare_training(self, is_first: bool) -> None:
        strategy = self._replicas.strategy
        for task in self._tasks:
            scopes.require_in_scope(strategy, task.variables, f"Entry {task.name!r}")
            # An overridden train_step may build optimizers of its own, which a checkpoint needs.
            if not (task.is_built and all(optimizer.built for optimizer in task.optimizers[1:])):
                self._build(task)
        build_optimizers(self._tasks, strategy, may_extend=not is_first)
        if self._several:
            several.check_entries(self._tasks)
            self._several.forget_traces()
        self._setting.updates.expect(self._tasks)
        self._loop = self._choose_loop()
        self._loop.set_stopping(self._stopping)
        self._lacks_optimizers = False

    def _build(self, task: Task) -> None:
        step, stream = self._trainers[task.name].step, self._streams.get(task.name)
        with step.blamed():
            if stream is not None and (signature := stream.peek_signature()) is not None:
                signature = batches.with_any_rows(signature)
                step.build_variables(shards.specs_for(signature, self._setting.sums))

    def _choose_loop(self) -> Loop:
        names, options, sums = self._picker.names, self._options, self._setting.sums
        entries = {
            index: Entry(self._trainers[names[index]], self._streams[names[index]])
            for index in self._picker.active
        }
        is_graph = options.engine == "graph"
        carrier = None if is_graph else PyFunctionEngine(len(self._replicas.ids))
        host = HostLoop(entries, self._picker, self._exchange, sums, carrier, self._several)
        if is_graph and not self._several and GraphLoop.can_run(entries, sums, options.jit_compile):
            return GraphLoop(entries, self._picker, sums, host)
        return host

    def _goes_on_without(self, exhausted: int | None) -> bool:
        if exhausted is None:
            return True
        _logger.info(
            "The source of %r ended at step %d.", self._picker.names[exhausted], self._state.step
        )
        if self._options.when_exhausted == "stop":
            return False
        self._picker.drop(exhausted)
        return bool(self._picker.active)
