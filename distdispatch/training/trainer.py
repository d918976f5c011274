"""Picks one entry per step and trains it across all devices."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import keras
import tensorflow as tf

from distdispatch.checks import whole_number
from distdispatch.data.sources import Data, Openable, open_streams
from distdispatch.data.stream import IsCancelled, Stream
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.replicas import Replicas
from distdispatch.options import Combine, Options
from distdispatch.policies import Policy
from distdispatch.policies.picker import Picker
from distdispatch.registry import as_registry
from distdispatch.step import optimizers
from distdispatch.step.objective import Objective
from distdispatch.step.tasks import as_task
from distdispatch.training import predicting
from distdispatch.training.epochs import Lengths
from distdispatch.training.hooks.adapters import CallbackAdapters
from distdispatch.training.hooks.callbacks import AnyCallback
from distdispatch.training.hooks.hook_list import HookList
from distdispatch.training.hooks.keras_callbacks import Fit
from distdispatch.training.hooks.validation import Validation
from distdispatch.training.hooks.validator import Validator
from distdispatch.training.outer_loop import OuterLoop
from distdispatch.training.reporting.report import Best, Metrics, Report
from distdispatch.training.run_state import RunState
from distdispatch.training.saving.best import BestWeights
from distdispatch.training.saving.checkpoints import Checkpoints, Stateful
from distdispatch.training.saving.directory import RunDirectory
from distdispatch.training.saving.init_from import initialize
from distdispatch.training.saving.phases import Phases
from distdispatch.training.saving.positions import Positions
from distdispatch.training.signals import StepThread
from distdispatch.training.stepper import Stepper
from distdispatch.training.stopping import Stopping
from distdispatch.weights.source import Sources

T = TypeVar("T")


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
        micro_batch: The most rows that a device works on at once, or `{name: rows}`. It changes
            the memory and never the result.
        shard_optimizer: Whether each variable's optimizer state is on one device only.
        profile: The first and the last step to record for TensorBoard's profiler, in `directory`.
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
        micro_batch: int | Mapping[str, int] | None = Options.micro_batch,
        shard_optimizer: bool = Options.shard_optimizer,
        profile: tuple[int, int] | None = Options.profile,
        validation: Validation | None = None,
        init_from: Sources | None = None,
    ) -> None:
        self._options = options = Options.from_values(locals())
        if not isinstance(validation, Validation | None):
            raise TypeError("validation must be a dd.Validation(data, every=...).")
        registry = as_registry(registry)
        options.require_entries(list(registry))
        self._picker = picker = Picker(
            registry, policy, options.seed, has_losses=True, picks_per_step=options.picks_per_step
        )
        self._tasks = tasks = [as_task(name, target) for name, target in registry.items()]
        self._exchange = exchange = Exchange(self._replicas_for(strategy))
        self._require_same_on_workers(validation, has_init_from=init_from is not None)

        streams = open_streams(
            data,
            picker.names,
            exchange.replicas,
            repeats=options.when_exhausted == "repeat",
            required=[picker.names[index] for index in picker.active],
        )
        self._lengths = Lengths(streams, exchange)
        if validation is not None:
            self._held_out(validation.data)  # A wrong name or an endless source fails now.

        self._state = RunState(picker)
        self._stepper = Stepper(tasks, streams, picker, self._state, exchange, options)
        self._thread = StepThread()
        self._stopping = Stopping(self._stepper.set_stopping, exchange)

        self._directory = self._open_directory()
        self._validator = self._make_validator(validation) if validation else None
        self._callbacks = self._make_callback_adapters(validation)
        self._hooks = HookList(
            tasks,
            self._stepper,
            self._state,
            exchange,
            lengths=self._lengths,
            steps_per_loop=options.steps_per_loop,
            validator=self._validator,
            directory=self._directory.path if self._directory else None,
        )
        self._checkpoints = self._make_checkpoints(registry, streams)
        self._loop = OuterLoop(
            self._stepper,
            self._state,
            self._hooks,
            checkpoints=self._checkpoints,
            checkpoint_every=options.checkpoint_every,
            thread=self._thread,
            stopping=self._stopping,
            exchange=exchange,
        )

        is_resumed = self._checkpoints is not None and self._checkpoints.restore()
        if init_from is not None and not is_resumed:
            optimizers.require_keeping_weights(tasks)
            initialize(tasks, init_from)
        self._stepper.averages.put_in()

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
            MemoryError: A step does not fit on a device.
            RuntimeError: Another call of `train` is running.
            ValueError: A callback cannot work here, or a source has no length for `epochs`.
        """
        if (until_step is None) == (epochs is None):
            raise TypeError("train needs either until_step or epochs, and not both.")
        if epochs is not None:
            until_step = self._lengths.steps_for(epochs, self._picker.picks_per_step)
        until_step = whole_number("until_step", until_step)
        with self._thread.held():
            return self._loop.run(until_step, self._callbacks.hooks_for(callbacks), progress)

    def evaluate(self, data: Data) -> Metrics:
        """Returns `{name: {metric: value}}` over one pass of `data`.

        Args:
            data: `{name: source}`, which may omit entries, or one source for all.

        Raises:
            ValueError: `data` names no entry, is empty or never ends.
        """
        self._restore_new_weights()
        return self._stepper.evaluate(self._held_out(data))

    def predict(self, data: Data) -> dict[str, Batch]:
        """Returns `{name: outputs}` as NumPy arrays, in the order of the rows. It changes nothing.

        Outputs whose width varies between batches become an array of objects, one for each row.
        A terminal shows the progress.

        Args:
            data: As for `evaluate`. Batches may also hold the inputs alone.

        Raises:
            ValueError: An entry is an `Objective` without a `predict_fn`.
        """
        self._restore_new_weights()
        is_chief = self._exchange.replicas.place[0] == 0
        return predicting.predict_all(self._stepper.predict, self._held_out(data), is_chief)

    def predict_batches(self, entry: str, source: Openable) -> Iterator[Batch]:
        """Yields an entry's outputs batch by batch, and keeps none of them.

        Args:
            entry: Its name.
            source: Its batches, as for `predict`. It may be endless.
        """
        self._restore_new_weights()
        names, replicas = self._picker.names, self._exchange.replicas
        stream = open_streams({entry: source}, names, replicas, repeats=False)[entry]
        return (outputs[entry] for outputs in self._stepper.predict([entry], stream))

    def affinity(
        self, data: Data | None = None, *, batches: int = 8
    ) -> dict[str, dict[str, float]]:
        """Returns `{name: {other: cosine}}` of each pair's gradients, on the variables they share.

        Above 0 two entries help each other, and below it they pull apart. It changes nothing.

        Args:
            data: As for `evaluate`. None means the next batches of the training sources.
            batches: Over how many each entry's gradient is summed.

        Raises:
            ValueError: An entry has its own `train_step`.
        """
        batches = whole_number("batches", batches, least=1)
        self._restore_new_weights()
        return self._stepper.affinity(None if data is None else self._held_out(data), batches)

    def restore_best(self) -> Best:
        """Gives the models the weights of the best validation, and returns `Report.best`.

        The step, the optimizers and the checkpoints stay as they are.

        Raises:
            RuntimeError: The Trainer does not validate, or has no best yet.
        """
        if self._validator is None:
            raise RuntimeError("restore_best needs a Trainer with validation=dd.Validation(...).")
        self._restore_new_weights()
        if self._checkpoints:
            self._checkpoints.keep_assigned_weights()
        return self._validator.restore_best()

    def request_stop(self) -> None:
        """Makes `train` save and return after the current step. Any thread may call it."""
        self._stopping.request()

    def _replicas_for(self, strategy: tf.distribute.Strategy | None) -> Replicas:
        variables = [variable for task in self._tasks for variable in task.variables]
        # A model that is not built yet shows its scope only through its optimizer.
        variables = variables or [v for t in self._tasks for o in t.optimizers for v in o.variables]
        return Replicas(scopes.choose_strategy(strategy, variables))

    def _require_same_on_workers(self, validation: Validation | None, has_init_from: bool) -> None:
        settings = {
            **self._picker.description(),
            **self._options.shared_by_workers(),
            "validation": validation
            and [validation.every, validation.at_end, validation.mode, validation.patience],
            "init_from": has_init_from,
        }
        self._exchange.require_same(settings, "Start them all with the same settings.")

    def _open_directory(self) -> RunDirectory | None:
        options, is_chief = self._options, self._exchange.replicas.place[0] == 0
        if options.directory is None:
            return None
        return RunDirectory(options.directory, options.keep, options.update_rule(), is_chief)

    def _make_validator(self, validation: Validation) -> Validator:
        def run_pass(work: Callable[[Mapping[str, Stream], IsCancelled], T]) -> T:
            """Raises `Cancelled` after Ctrl-C or SIGTERM, which must not wait for a long pass."""
            streams = self._held_out(validation.data)
            return self._thread.run(lambda: work(streams, lambda: self._stopping.signal != 0))

        weights = BestWeights(self._tasks, self._directory, self._exchange)
        return Validator(validation, run_pass, self._stepper, weights, self._exchange)

    def _make_callback_adapters(self, validation: Validation | None) -> CallbackAdapters:
        fit = Fit(
            tasks=self._tasks,
            run_state=self._state,
            steps_per_epoch=validation.every if validation else self._options.steps_per_loop,
            request_stop=self.request_stop,
            directory=self._directory.path if self._directory else None,
            has_validation=validation is not None,
            is_chief=self._exchange.replicas.place[0] == 0,
        )
        return CallbackAdapters(self, self._options.steps_per_loop, fit)

    def _make_checkpoints(
        self, registry: Mapping[str, object], streams: Mapping[str, Stream]
    ) -> Checkpoints | None:
        if self._directory is None:
            return None
        schedule = self._hooks.schedule
        others: dict[str, Stateful] = {"schedule": schedule, "callbacks": self._callbacks}
        if self._validator is not None:
            others["validation"] = self._validator
        return Checkpoints(
            self._directory,
            run_state=self._state,
            picker=self._picker,
            phases=Phases(dict(registry), self._tasks, self._stepper.seeds),
            positions=Positions(streams, self._exchange),
            others=others,
            pending=lambda: schedule.pending,
            exchange=self._exchange,
        )

    def _restore_new_weights(self) -> None:
        """Leaves the optimizers alone, so that training is the same with or without this call."""
        if not self._thread.is_held_elsewhere:
            self._thread.finish()
            if self._checkpoints:
                self._checkpoints.restore_new_weights()

    def _held_out(self, data: Data) -> Mapping[str, Stream]:
        names, replicas = self._picker.names, self._exchange.replicas
        return open_streams(data, names, replicas, repeats=False, must_end=True)
