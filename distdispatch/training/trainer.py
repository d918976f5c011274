"""Picks one entry per step and trains it across all devices."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from distdispatch.checks import one_of, whole_number
from distdispatch.devices import scopes
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.replicas import Replicas
from distdispatch.engines import ENGINES
from distdispatch.policies import Policy
from distdispatch.policies.picker import Picker
from distdispatch.registry import as_registry
from distdispatch.training import WHEN_EXHAUSTED, signals
from distdispatch.training.data.sources import open_streams
from distdispatch.training.reporting.log import History
from distdispatch.training.reporting.progress import show_progress
from distdispatch.training.reporting.report import Report
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.checkpoints import Checkpoints
from distdispatch.training.saving.directory import RunDirectory
from distdispatch.training.saving.variables import Inventory
from distdispatch.training.step.surgery import Combine, checked_combine
from distdispatch.training.step.tasks import as_task
from distdispatch.training.stepper import StepOptions, Stepper

_logger = logging.getLogger("distdispatch")


class Trainer:
    """Trains the picked entry at each step, with the result that one device would give.

    Args:
        registry: Compiled Keras models and `Objective`s.
        data: `{name: source}`, or one source that all entries share. A source yields global
            batches, or is a function of `tf.distribute.InputContext` that returns a shard.
        strategy: `None` means the current scope, else the models' scope, else one device.
        policy: From `dd.policies`; `None` picks by weight.
        seed: With the step, decides the pick.
        engine: "py_function" traces an entry when it is first picked; "graph" traces all first.
        jit_compile: Whether to compile the steps with XLA.
        steps_per_loop: The steps between two reports.
        when_exhausted: "repeat" the source, "drop" its entry, or "stop" the run.
        directory: Where to save the run. The newest checkpoint in it is restored at once.
        checkpoint_every: The steps between two checkpoints.
        keep: How many checkpoints to keep.
        picks_per_step: How many picks, each with a batch of its own, make one update.
        combine: How their gradients are joined: "sum", "mean", "pcgrad", "upgrad", or a NumPy
            function from their Gram matrix to one weight per pick.
    """

    def __init__(
        self,
        registry: Mapping[str, Any],
        data: Any,
        *,
        strategy: tf.distribute.Strategy | None = None,
        policy: Policy | None = None,
        seed: int = 0,
        engine: str = "py_function",
        jit_compile: bool = False,
        steps_per_loop: int = 100,
        when_exhausted: str = "repeat",
        directory: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        keep: int = 3,
        picks_per_step: int = 1,
        combine: Combine = "sum",
    ) -> None:
        one_of("engine", engine, ENGINES)
        keep = whole_number("keep", keep, least=1)
        one_of("when_exhausted", when_exhausted, WHEN_EXHAUSTED)
        self._periods = [whole_number("steps_per_loop", steps_per_loop, least=1)]
        self._checkpoint_every = whole_number("checkpoint_every", checkpoint_every, least=1)
        registry = as_registry(registry)
        combine = checked_combine(combine)
        self._picker = Picker(
            registry, policy, seed, has_losses=True, picks_per_step=picks_per_step
        )
        self._state = RunState(self._picker)
        self._tasks = [as_task(name, target) for name, target in registry.items()]
        variables = (variable for task in self._tasks for variable in task.variables)
        self._replicas = Replicas(scopes.choose_strategy(strategy, variables))
        self._exchange = Exchange(self._replicas)
        settings = {"steps_per_loop": steps_per_loop, "when_exhausted": when_exhausted}
        settings["combine"] = combine if isinstance(combine, str) else "a function"
        settings["checkpoint_every"] = None if directory is None else checkpoint_every
        self._exchange.require_same(
            {**self._picker.description(), **settings}, "Start them all with the same settings."
        )
        self._streams = open_streams(
            data,
            self._picker.names,
            self._replicas,
            repeats=when_exhausted == "repeat",
            required=[self._picker.names[index] for index in self._picker.active],
            is_saved=directory is not None,
        )
        options = StepOptions(
            engine,
            jit_compile,
            when_exhausted,
            is_saved=directory is not None,
            picks_per_step=self._picker.picks_per_step,
            combine=combine,
        )
        self._stepper = Stepper(
            self._tasks, self._streams, self._picker, self._state, self._exchange, options
        )
        self._stop_requested = False
        self._signal = 0
        self._directory: RunDirectory | None = None
        self._checkpoints: Checkpoints | None = None
        self._history: History | None = None
        if directory is not None:
            self._open_directory(directory, keep)

    @property
    def step(self) -> int:
        """The steps done so far."""
        return self._state.step

    @property
    def counts(self) -> dict[str, int]:
        """Each entry's steps over the whole run."""
        return self._state.counts

    @property
    def planned_counts(self) -> dict[str, float]:
        """The counts that the policy's probabilities add up to."""
        return self._state.planned_counts

    def train(
        self,
        until_step: int,
        *,
        callbacks: Iterable[Callable[[Report], Any]] = (),
        progress: bool | str = "auto",
    ) -> Report:
        """Trains until `step` reaches `until_step`, and saves.

        Ctrl-C and SIGTERM finish the step and save, and then raise KeyboardInterrupt and
        SystemExit.

        Args:
            until_step: Counted from the start of the run, not from this call.
            callbacks: Each is called with the `Report` after every loop.
            progress: "auto" shows a bar on a terminal; True also prints lines in a pipe.
        """
        until_step = whole_number("until_step", until_step)
        callbacks = list(callbacks)
        if not all(map(callable, callbacks)):
            raise TypeError("A callback is a function of the Report; Keras callbacks are not.")
        self._exchange.require_same({"until_step": until_step}, "Ask all for the same steps.")
        self._signal = 0
        self._set_stopping(False)
        with contextlib.ExitStack() as stack:
            if self._directory:
                stack.enter_context(self._directory.locked())
                self._directory.require_unchanged()
            if self._history:
                self._history.rewind(self.step)
            stack.enter_context(signals.catching_signals(self._on_signal))
            off_main_thread = stack.enter_context(signals.step_thread())
            shown = progress if self._replicas.place[0] == 0 else False
            show = stack.enter_context(show_progress(shown, self.step, until_step))
            callbacks.insert(0, lambda report: show(report.step, report.metrics))
            try:
                while self.step < until_step and self._loop_once(
                    until_step, callbacks, off_main_thread
                ):
                    pass
            except Exception as error:
                self._exchange.blame_peers(error)
                if self._stepper.is_sound and not self._replicas.in_cluster and self.step:
                    with contextlib.suppress(OSError, FloatingPointError):
                        self._save()
                raise
            self._save()
        if self._signal:
            if self._checkpoints:
                _logger.info("Saved step %d. Run it again to go on from there.", self.step)
            raise signals.exit_for(self._signal)
        return self._state.report()

    def evaluate(self, data: Any) -> dict[str, dict[str, Any]]:
        """Returns `{name: {metric: value}}` over one pass of `data`. It may omit entries."""
        names = self._picker.names
        streams = open_streams(data, names, self._replicas, repeats=False, must_end=True)
        return self._stepper.evaluate(streams)

    def request_stop(self) -> None:
        """Makes `train` save and return after the current step. Any thread may call it."""
        self._set_stopping(True)

    def _open_directory(self, path: str | os.PathLike[str], keep: int) -> None:
        is_chief = self._replicas.place[0] == 0
        self._periods.append(self._checkpoint_every)
        self._directory = RunDirectory(path, keep, is_chief)
        inventory = Inventory(self._tasks, self._stepper.seeds)
        self._checkpoints = Checkpoints(
            self._directory, inventory, self._picker, self._state, self._streams, self._exchange
        )
        with self._directory.locked():
            self._checkpoints.restore()
        self._history = History(self._directory.path) if is_chief else None

    def _loop_once(
        self, until_step: int, callbacks: list[Any], off_main_thread: Callable[..., Any]
    ) -> bool:
        """Trains up to the next report, reports, and returns whether to go on."""
        start, began = self.step, time.perf_counter()
        stop = min(until_step, *((start // period + 1) * period for period in self._periods))
        goes_on = off_main_thread(lambda: self._stepper.train_to(stop))
        self._stepper.close_loop()
        if self.step > start:
            if self._history:
                speed = (self.step - start) / (time.perf_counter() - began)
                self._history.add(self._state.report(), self.planned_counts, speed)
            for callback in callbacks:
                callback(self._state.report())
        stops, signals = zip(
            *self._exchange.share([self._stop_requested, self._signal]), strict=True
        )
        self._signal = max(*signals, self._signal)
        if self.step % self._checkpoint_every == 0:
            self._save()
        return bool(goes_on) and not any(stops)

    def _save(self) -> None:
        if self._checkpoints:
            self._checkpoints.save()

    def _on_signal(self, number: int) -> None:
        self._signal = number
        self._set_stopping(True)

    def _set_stopping(self, stopping: bool) -> None:
        self._stop_requested = stopping
        self._stepper.set_stopping(stopping)
