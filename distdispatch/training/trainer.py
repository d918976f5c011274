"""Picks one entry per step and trains it across all devices."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Mapping

import keras
import tensorflow as tf

from distdispatch.checks import whole_number
from distdispatch.data.sources import Data, open_streams
from distdispatch.data.stream import Cancelled, Stream
from distdispatch.devices import scopes
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.replicas import Replicas
from distdispatch.options import Combine, Options
from distdispatch.policies import Policy
from distdispatch.policies.picker import Picker
from distdispatch.registry import as_registry
from distdispatch.step.objective import Objective
from distdispatch.step.tasks import as_task
from distdispatch.training import signals
from distdispatch.training.epochs import Lengths
from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.callbacks import StatefulHook
from distdispatch.training.hooks.lineup import Lineup
from distdispatch.training.hooks.roster import AnyCallback
from distdispatch.training.hooks.validation import Validation
from distdispatch.training.reporting.report import Best, Metrics, Report
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.checkpoints import Checkpoints
from distdispatch.training.saving.directory import RunDirectory
from distdispatch.training.saving.hook_states import HookStates
from distdispatch.training.saving.init_from import initialize
from distdispatch.training.stepper import Stepper
from distdispatch.training.stopping import Stopping
from distdispatch.weights.source import Sources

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
        validation: When to validate, and which result is the best.
        init_from: Runs or weights files to load by name, unless `directory` has a checkpoint.

    Raises:
        TypeError: An entry cannot be trained, or a source yields no batches.
        ValueError: A setting is out of range, a model was built outside the strategy's scope, or
            `directory` holds another run.
        BlockingIOError: `directory` is in use.

    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> trainer = dd.Trainer({"a": model}, [(np.ones((4, 3), "f"), np.ones((4, 1), "f"))])
    >>> trainer.train(5).counts
    {'a': 5}
    """

    def __init__(
        self,
        registry: Mapping[str, keras.Model | Objective],
        data: Data,
        *,
        strategy: tf.distribute.Strategy | None = None,
        policy: Policy | None = None,
        seed: int = Options.seed,
        engine: str = Options.engine,
        jit_compile: bool = Options.jit_compile,
        steps_per_loop: int = Options.steps_per_loop,
        when_exhausted: str = Options.when_exhausted,
        directory: str | os.PathLike[str] | None = Options.directory,
        checkpoint_every: int = Options.checkpoint_every,
        keep: int = Options.keep,
        picks_per_step: int = Options.picks_per_step,
        combine: Combine = Options.combine,
        validation: Validation | None = None,
        init_from: Sources | None = None,
    ) -> None:
        options = Options.from_values(locals())
        if not isinstance(validation, Validation | None):
            raise TypeError("validation must be a dd.Validation(data, every=...).")
        registry = as_registry(registry)
        picker = Picker(registry, policy, seed, has_losses=True, picks_per_step=picks_per_step)
        self._picker, self._state, self._hook_states = picker, RunState(picker), HookStates()
        self._tasks = [as_task(name, target) for name, target in registry.items()]
        variables = [variable for task in self._tasks for variable in task.variables]
        # A model that is not built yet shows its scope only through its optimizer.
        variables = variables or [v for t in self._tasks for o in t.optimizers for v in o.variables]
        self._replicas = Replicas(scopes.choose_strategy(strategy, variables))
        self._exchange = Exchange(self._replicas)
        settings = options.shared_by_workers() | {
            "validation": validation and [validation.every, validation.mode, validation.patience],
            "init_from": init_from is not None,
        }
        self._exchange.require_same(
            picker.description() | settings, "Start them all with the same settings."
        )
        streams = open_streams(
            data,
            picker.names,
            self._replicas,
            repeats=when_exhausted == "repeat",
            required=[picker.names[index] for index in picker.active],
        )
        self._lengths = Lengths(streams, self._exchange)
        if validation is not None:
            self._held_out(validation.data)  # A wrong name or an endless source fails now.
        self._stepper = Stepper(self._tasks, streams, picker, self._state, self._exchange, options)
        self._thread = signals.StepThread()
        self._stopping = Stopping(self._stepper.set_stopping, self._exchange)
        self._span_stop = 0
        self._checkpoints: Checkpoints | None = None
        if directory is not None:
            self._checkpoints = Checkpoints(
                RunDirectory(directory, options.keep, is_chief=self._replicas.place[0] == 0),
                *(self._tasks, self._stepper.seeds, streams, picker, self._state),
                *(self._hook_states, self._exchange, options.update_rule()),
            )
        if not (self._checkpoints and self._checkpoints.restore()) and init_from is not None:
            initialize(self._tasks, init_from)
        self._hooks = Lineup(
            *(self._tasks, self._stepper, self._state, self._hook_states, self._exchange),
            lengths=self._lengths,
            steps_per_loop=options.steps_per_loop,
            checkpoints=self._checkpoints,
            checkpoint_every=options.checkpoint_every,
            validation=validation,
            validate=self._validate,
            request_stop=self.request_stop,
        )
        self._schedule = self._hooks.schedule

    @property
    def step(self) -> int:
        """The steps done so far."""
        return self._state.step

    @property
    def counts(self) -> dict[str, int]:
        """Each entry's picks over the whole run."""
        return self._state.counts

    @property
    def planned_counts(self) -> dict[str, float]:
        """The counts that the policy's probabilities add up to."""
        return self._state.planned_counts

    def train(
        self,
        until_step: int | None = None,
        *,
        epochs: float | None = None,
        callbacks: Iterable[AnyCallback] = (),
        progress: bool | str = "auto",
    ) -> Report:
        """Trains until `step` reaches `until_step`, and saves.

        Args:
            until_step: Counted from the start of the run, not from this call.
            epochs: In place of `until_step`: until the run has taken this many times as many
                batches as the sources have, whatever the policy.
            callbacks: Functions, which get the `Report` after every loop, `dd.Callback`s and
                Keras callbacks.
            progress: "auto" shows a bar on a terminal; True also prints lines in a pipe.

        Raises:
            KeyboardInterrupt: After Ctrl-C, once the step has finished and is saved.
            SystemExit: After SIGTERM, likewise.
            FloatingPointError: A loss or a weight is not finite. No checkpoint is replaced.
            RuntimeError: Another call of `train` is running.
            ValueError: A callback cannot work here, or a source has no length for `epochs`.
        """
        if (until_step is None) == (epochs is None):
            raise TypeError("train needs either until_step or epochs, and not both.")
        if epochs is not None:
            until_step = self._lengths.steps_for(epochs, self._picker.picks_per_step)
        until_step = whole_number("until_step", until_step)
        with self._thread.held(), contextlib.ExitStack() as stack:
            users = self._hooks.roster.hooks_for(callbacks, self)
            cadences = sorted({hook.every for hook in users if hook.every})
            self._exchange.require_same(
                {"until_step": until_step, "the callbacks' cadences": cadences},
                "Ask all for the same steps.",
            )
            self._stopping.clear()
            if self._checkpoints:
                stack.enter_context(self._checkpoints.in_use())
            stack.enter_context(signals.catching_signals(self._stopping.on_signal))
            stack.enter_context(self._hooks.around(users, progress, until_step))
            self._run(until_step, users)
        if self._stopping.signal:
            if self._checkpoints:
                _logger.info("Saved step %d. Run it again to go on from there.", self.step)
            raise signals.exit_for(self._stopping.signal)
        if self._schedule.broken_pipe:
            raise self._schedule.broken_pipe
        return self._hooks.report(self._schedule.loop["means"])

    def evaluate(self, data: Data) -> Metrics:
        """Returns `{name: {metric: value}}` over one pass of `data`. It may omit entries.

        Raises:
            ValueError: `data` names no entry, is empty or never ends.
        """
        self._take_up_new_weights()
        return self._stepper.evaluate(self._held_out(data))

    def restore_best(self) -> Best:
        """Gives the models the weights of the best validation, and returns `Report.best`.

        The step, the optimizers and the checkpoints stay as they are.

        Raises:
            RuntimeError: The Trainer does not validate, or has no best yet.
        """
        if self._hooks.validating is None:
            raise RuntimeError("restore_best needs a Trainer with validation=dd.Validation(...).")
        self._take_up_new_weights()
        return self._hooks.validating.restore_best()

    def request_stop(self) -> None:
        """Makes `train` save and return after the current step. Any thread may call it."""
        self._stopping.request()

    def _run(self, until_step: int, users: list[Hook]) -> None:
        """Runs one call of `train`, which may be one that a restarted program has behind it."""
        stateful = [hook for hook in users if isinstance(hook, StatefulHook)]
        until_step = self._hooks.end_of_call(until_step, stateful)
        self._take_up_changes()
        has_finished = False
        with contextlib.ExitStack() as stack:
            for hook in stateful if until_step >= self.step else ():
                hook.begin(until_step)
                stack.callback(lambda hook=hook: hook.end(has_finished))  # type: ignore[misc]
            try:
                self._close_span(0.0)  # A second Ctrl-C leaves one open.
                if until_step > self.step or (until_step == self.step and self._hook_states.owed):
                    with contextlib.suppress(Cancelled):  # The checkpoint owes that validation.
                        self._advance(until_step, has_callbacks=bool(users))
                    self._stepper.refresh()
                if self._checkpoints and self._stepper.is_sound:
                    self._checkpoints.note_step(min(until_step, self.step))
                    self._checkpoints.save()
            except BaseException as error:
                self._exchange.blame_peers(error)
                self._rescue(error)
                raise
            has_finished = not (self._stopping.signal or self._schedule.broken_pipe)

    def _advance(self, until_step: int, has_callbacks: bool) -> None:
        """Runs a span of steps, then the hooks that are due, and so on."""
        schedule, goes_on = self._schedule, True
        if self._checkpoints:
            self._take_up_changes()
            self._checkpoints.go_on(has_callbacks)
        if self._hooks.history:
            self._hooks.history.rewind(self.step)
        schedule.call_due()
        while not self._agree_to_stop() and goes_on and self.step < until_step:
            schedule.before_span()
            if self._stepper.refresh() and self._checkpoints:
                self._checkpoints.take_up_changes()
            self._span_stop, began = schedule.next_stop(until_step), time.perf_counter()
            goes_on = self._thread.run(lambda: self._stepper.train_to(self._span_stop))
            self._close_span(time.perf_counter() - began)
            schedule.call_due()
        schedule.end_loop()
        schedule.call_due()
        self._agree_to_stop()

    def _close_span(self, seconds: float) -> None:
        if self._schedule.is_behind:
            self._stepper.close_loop()
            self._schedule.add_span(seconds)
            if self._checkpoints:
                self._checkpoints.note_step(self.step)

    def _agree_to_stop(self) -> bool:
        return self._stopping.is_agreed(self._hooks.wants_to_stop)

    def _rescue(self, error: BaseException) -> None:
        """Saves the sound steps before an error. A second Ctrl-C asks not to wait for that."""
        is_impatient = isinstance(error, KeyboardInterrupt) and self._stopping.signal
        if is_impatient or not (self._checkpoints and self._stepper.is_sound and self.step):
            return
        if not self._replicas.in_cluster:
            self._close_span(0.0)
        elif self._schedule.is_behind and self.step == self._span_stop:
            return  # The workers compare their batches at a span's end, and these differed.
        self._checkpoints.rescue()

    def _take_up_changes(self) -> None:
        self._stepper.refresh()
        if self._checkpoints:
            self._checkpoints.take_up_changes()

    def _take_up_new_weights(self) -> None:
        """Leaves the optimizers alone, so that training is the same with or without this call."""
        if not self._thread.is_held_elsewhere:
            self._thread.finish()
            if self._checkpoints:
                self._checkpoints.take_up_new_weights()

    def _held_out(self, data: Data) -> Mapping[str, Stream]:
        return open_streams(data, self._picker.names, self._replicas, repeats=False, must_end=True)

    def _validate(self, validation: Validation) -> Metrics:
        """Raises `Cancelled` after Ctrl-C or SIGTERM, which must not wait for a long pass."""
        streams, stopping = self._held_out(validation.data), self._stopping
        return self._thread.run(
            lambda: self._stepper.evaluate(streams, lambda: stopping.signal != 0)
        )
