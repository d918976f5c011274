"""Runs a Trainer's steps."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from distdispatch.devices import scopes
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.engines.py_function import PyFunctionEngine
from distdispatch.policies.picker import Picker
from distdispatch.text import listing
from distdispatch.training import evaluation
from distdispatch.training.data.stream import Stream
from distdispatch.training.loops.graph import GraphLoop
from distdispatch.training.loops.host import HostLoop
from distdispatch.training.loops.span import Entry, Span
from distdispatch.training.run_state import RunState
from distdispatch.training.step.optimizers import build_optimizers
from distdispatch.training.step.step import Step
from distdispatch.training.step.tasks import Task, unique

_logger = logging.getLogger("distdispatch")


@dataclasses.dataclass(frozen=True)
class StepOptions:
    engine: str
    jit_compile: bool
    when_exhausted: str
    is_saved: bool
    picks_per_step: int = 1
    combine: str | Callable[[np.ndarray], np.ndarray] = "sum"


class Stepper:
    """Advances a run's state by steps, and evaluates its entries.

    Attributes:
        is_sound: False once a step has failed midway, after which nothing may be saved.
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
        options: StepOptions,
    ) -> None:
        self._tasks, self._streams, self._picker, self._state = tasks, streams, picker, state
        self._exchange, self._replicas, self._options = exchange, exchange.replicas, options
        self.is_sound = True
        self._outputs: dict[int, list[Any]] = {}
        self.on_step: Callable[[int], None] = lambda step: None
        self.on_trace: Callable[[str | None], None] = lambda name: None
        self._set_up_steps(options.jit_compile, options.is_saved)
        self._loop = self._choose_loop(options.engine, options.jit_compile)
        self._shapes = [self._shape(task) for task in tasks]

    def refresh(self) -> bool:
        """Takes up freezing, `compile` and `enable_lora`. Returns whether any entry has changed."""
        for task in self._tasks:
            if hasattr(task, "model"):
                task.optimizer = task.model.optimizer
        shapes = [self._shape(task) for task in self._tasks]
        if shapes == self._shapes:
            return False
        self._shapes = shapes
        self._set_up_steps(self._options.jit_compile, self._options.is_saved)
        self._loop = self._choose_loop(self._options.engine, self._options.jit_compile)
        return True

    def _shape(self, task: Task) -> Any:
        return id(task.optimizer), list(map(id, task.trainable))

    def set_stopping(self, stopping: bool) -> None:
        self._loop.set_stopping(stopping)

    def evaluate(self, streams: Mapping[str, Stream]) -> dict[str, dict[str, Any]]:
        tasks = [task for task in self._tasks if task.name in streams]
        variables = unique([*(v for task in tasks for v in task.variables), self.seeds.state])
        with evaluation.unchanged(variables):
            return evaluation.evaluate(self._tests, streams, self._exchange)

    def _set_up_steps(self, jit_compile: bool, is_saved: bool) -> None:
        strategy, replicas = self._replicas.strategy, self._replicas
        if not hasattr(self, "seeds"):
            with strategy.scope():
                self.seeds = keras.random.SeedGenerator(self._picker.seed % (2**31 - 1))
        self._steps, self._tests = (
            {
                task.name: Step(
                    task,
                    replicas,
                    self.seeds,
                    training=mode,
                    jit_compile=jit_compile,
                    is_saved=is_saved and mode,
                )
                for task in self._tasks
            }
            for mode in (True, False)
        )
        for task in self._tasks:
            scopes.require_in_scope(strategy, task.variables, f"Entry {task.name!r}")
            # An overridden train_step may build optimizers of its own, which a checkpoint needs.
            is_ready = task.is_built and all(optimizer.built for optimizer in task.optimizers[1:])
            if not is_ready and task.name in self._streams:
                with self._steps[task.name].blamed():
                    self._steps[task.name].prepare(
                        self._streams[task.name].peek_signature(), may_build=True
                    )
        build_optimizers(self._tasks, strategy)
        if jit_compile and (own := [task.name for task in self._tasks if task.runs_own_step()]):
            _logger.warning("%s run(s) an own train_step, which is not compiled.", listing(own))

    def _choose_loop(self, engine: str, jit_compile: bool) -> HostLoop | GraphLoop:
        names = self._picker.names
        entries = {
            index: Entry(self._steps[names[index]], self._streams[names[index]])
            for index in self._picker.active
        }
        if engine == "graph" and GraphLoop.can_run(entries, self._replicas, jit_compile):
            return GraphLoop(entries, self._picker, self._replicas)
        carrier = PyFunctionEngine(len(self._replicas.ids)) if engine == "py_function" else None
        return HostLoop(entries, self._picker, self._exchange, carrier)

    def train_to(self, stop: int) -> bool:
        outputs = self._outputs
        goes_on = bool(self._picker.active)
        if not self.is_sound:
            outputs.clear()
            for step in self._steps.values():
                step.forget_metrics()
        while goes_on and self._state.step < stop:
            span = Span(self._state.step, min(stop, self._picker.horizon(self._state.step) or stop))
            try:
                self._loop.run(span)
            finally:
                self._state.add(span)
                self.is_sound = not span.in_flight
                for pick, output in zip(span.picks, span.outputs, strict=True):
                    outputs.setdefault(pick, []).append(output)
            goes_on = not span.was_stopped and self._goes_on_without(span.exhausted)
        return goes_on

    def close_loop(self) -> None:
        """Puts the metrics of the steps since the last call into the run's state."""
        outputs, self._outputs = self._outputs, {}
        if outputs and self.is_sound:
            steps = {self._picker.names[pick]: outputs[pick] for pick in sorted(outputs)}
            with self._replicas.one_thread_at_a_time():
                self._state.metrics = {n: self._steps[n].take_metrics(o) for n, o in steps.items()}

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
