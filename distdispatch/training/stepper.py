"""Runs a Trainer's steps."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras

from distdispatch.compat import graphs
from distdispatch.data.stream import IsCancelled, Stream
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch, LocalBatches
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.engines.collectives import Collectives
from distdispatch.options import Options
from distdispatch.policies.picker import Picker
from distdispatch.step import backward, optimizers, sharding
from distdispatch.step.averages import Averages
from distdispatch.step.context import Context
from distdispatch.step.entry import Entry
from distdispatch.step.parts import Parts
from distdispatch.step.step import Step
from distdispatch.step.tasks import Mode, Task
from distdispatch.training import affinity, evaluation, predicting
from distdispatch.training.changes import Changes
from distdispatch.training.loops.graph import GraphLoop
from distdispatch.training.loops.host import HostLoop
from distdispatch.training.loops.profiling import Profiler
from distdispatch.training.loops.span import Loop, Source, Span
from distdispatch.training.loops.timing import SlowSources
from distdispatch.training.reporting.report import Metrics
from distdispatch.training.run_state import RunState

_logger = logging.getLogger("distdispatch")


class Stepper:
    """Advances a run's state by steps, and evaluates its entries.

    Attributes:
        is_sound: False once a step has failed midway, after which nothing may be saved.
        seeds: For the draws that name no generator.
        averages: Swaps the optimizers' moving averages into the models.
        profiler: Records the steps that the options name.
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
        self.averages = Averages(tasks)
        self.profiler = Profiler(options, is_chief=self._replicas.place[0] == 0)
        self._slow_sources = SlowSources({i: streams[picker.names[i]] for i in picker.active})
        collectives = Collectives(self._replicas)
        self._context = Context(
            options, collectives, Parts(), self.seeds, lambda name: self.on_trace(name)
        )
        self._entries: dict[Mode, dict[str, Entry]] = {mode: {} for mode in Mode}
        self._owners: sharding.Owners = {}
        self._stopping = self._lacks_optimizers = False
        self._spans: list[Span] = []
        self._make_entries(tasks)
        self._prepare_training()
        self._changes = Changes(tasks)

    def refresh(self) -> bool:
        """Takes up freezing, `compile` and `enable_lora`. Returns whether any entry has changed."""
        self._drop_changed()
        has_changed = self._lacks_optimizers
        if has_changed:
            self._prepare_training()
        return has_changed

    def set_stopping(self, stopping: bool) -> None:
        self._stopping = stopping
        self._loop.set_stopping(stopping)

    def train_to(self, stop: int) -> bool:
        """Trains up to step `stop`, or until told to stop. Returns whether the run can go on."""
        state, goes_on = self._state, bool(self._picker.active)
        if not self.is_sound:
            self._spans.clear()
            for entry in self._entries[Mode.TRAIN].values():
                entry.forget_metrics()
        while goes_on and state.step < stop:
            end = min(stop, self._picker.horizon(state.step) or stop)
            end = self.profiler.go_to(state.step, end)
            span = Span(
                self._picker.names, state.step, end, self.on_step, self.profiler.is_recording
            )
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
            self._state.close_loop(spans, lambda name: self._entries[Mode.TRAIN][name].summarise)
            self._slow_sources.add(timing for span in spans for timing in span.timings)

    def evaluate(
        self, streams: Mapping[str, Stream], cancelled: IsCancelled | None = None
    ) -> Metrics:
        """Returns each entry's metrics over its stream. It builds no optimizer.

        Raises:
            Cancelled: `cancelled()` turned true, outside a cluster.
        """
        self._drop_changed()
        entries, step = self._entries[Mode.TEST], self._forward_step
        with self.averages.in_use():
            return evaluation.evaluate(step, entries, streams, self._exchange, cancelled)

    def predict(self, names: Sequence[str], stream: Stream) -> Iterator[dict[str, Batch]]:
        """Yields these entries' outputs for each batch."""
        self._drop_changed()
        entries = {name: self._entries[Mode.PREDICT][name] for name in names}
        step, exchange = self._forward_step, self._exchange
        return predicting.predict_batches(step, entries, stream, exchange, self.averages)

    def affinity(
        self, streams: Mapping[str, Stream] | None, batches: int
    ) -> dict[str, dict[str, float]]:
        """Returns the cosines between the entries' gradients. None means the training sources."""
        self.refresh()
        entries, streams = self._entries[Mode.TRAIN], streams or self._streams
        cosines = affinity.affinity(Step(self._context), entries, streams, batches, self._exchange)
        if isinstance(self._loop, GraphLoop):
            self._loop.rewind()  # The host's loop would take over, and may round otherwise.
        return cosines

    def _drop_changed(self) -> None:
        if changed := self._changes.since_last():
            self.close_loop()  # The entries that are about to go hold the loop's metrics.
            self._lacks_optimizers = True
            self._make_entries(changed)

    def _make_entries(self, tasks: Sequence[Task]) -> None:
        self._forward_step = Step(self._context)
        for task in tasks:
            self._context.parts.forget(task)
            for mode, entries in self._entries.items():
                entries[task.name] = Entry(task, mode, self._context)

    def _prepare_training(self) -> None:
        tasks, replicas, options = self._tasks, self._replicas, self._options
        for task in tasks:
            scopes.require_in_scope(replicas.strategy, task.variables, f"Entry {task.name!r}")
            # An overridden train_step may build optimizers of its own, which a checkpoint needs.
            if not (task.is_built and all(optimizer.built for optimizer in task.optimizers[1:])):
                self._build(task)
        optimizers.build(tasks, replicas, options)
        self._owners = sharding.place(tasks, replicas, options.shard_optimizer, self._owners)
        self._context.parts.expect(tasks, self._owners)
        self._loop = self._choose_loop()
        self._loop.set_stopping(self._stopping)
        self._lacks_optimizers = False

    def _build(self, task: Task) -> None:
        stream = self._streams.get(task.name)
        with self._entries[Mode.TRAIN][task.name].blamed():
            if stream is not None and (specs := stream.peek_signature()) is not None:
                specs = specs[0] if isinstance(specs, LocalBatches) else specs
                backward.build_variables(task, self._context, specs)

    def _choose_loop(self) -> Loop:
        names, entries, step = self._picker.names, self._entries[Mode.TRAIN], Step(self._context)
        sources = {
            index: Source(entries[names[index]], self._streams[names[index]])
            for index in self._picker.active
        }
        host = HostLoop(sources, step, self._picker, self._exchange, self._context)
        if GraphLoop.can_run(sources, self._context):
            return GraphLoop(sources, step, self._picker, host)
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
