"""The step of one entry: gradients on each replica, their sum, and the update on each device."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices.batches import Specs
from distdispatch.engines.replicated import Recording
from distdispatch.engines.tracing import Trace, blame_entry, tracing_lock, xla_error
from distdispatch.step import dry_run, outcome, shards
from distdispatch.step.caveats import caveats
from distdispatch.step.gradients import Layout, ShardPass
from distdispatch.step.metrics import MetricStore
from distdispatch.step.setting import Setting
from distdispatch.step.shards import Shards
from distdispatch.step.stages import Stages
from distdispatch.step.tasks import Task, identities
from distdispatch.text import listing


class Step:
    """An entry's training or evaluation step, traced once for each kind of shard.

    Attributes:
        scalars: The names of the values that it reports, once it has been traced.
    """

    def __init__(self, task: Task, setting: Setting, *, training: bool) -> None:
        self.task, self.setting, self.training = task, setting, training
        self.scalars: list[str] = []
        self._metrics: MetricStore | None = None
        self._replicas = setting.sums.replicas
        self._uses_strategy = False
        self._traced: list[tuple[Specs, Stages]] = []

    def build(self, shards: Shards, *, is_sharded: bool, in_switch: bool = False) -> tf.Tensor:
        """Adds the step to the graph being traced, and returns its outcome.

        `in_switch` means that it is often skipped.
        """
        stages = self.stages(shards.specs)
        summed = stages.sum(stages.contribute(shards, is_sharded))
        norms = []
        for slot, mine in enumerate(summed):
            with self._replicas.on(slot):
                norms.append(stages.apply(slot, [mine], in_switch))
        with self._replicas.on(0):
            return outcome.pack(shards.rows, summed[0].gradients.scalars, norms[0])

    def stages(self, specs: Specs) -> Stages:
        """Returns the stages for shards of these specs, which it traces the first time."""
        for known, stages in self._traced:
            if known == specs:
                return stages
        with tracing_lock, graphs.at_top_level():
            stages = self._trace(specs)
        self._traced.append((specs, stages))
        self._uses_strategy |= stages.uses_strategy
        return stages

    def run(self, trace: Trace, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Runs a trace that `build` went into."""
        if not self._uses_strategy:
            return trace.run_flat(inputs)
        with self._replicas.one_thread_at_a_time():
            return trace.run_flat(inputs)

    def summarise(self, outcomes: Sequence[np.ndarray]) -> outcome.Summary:
        """Returns the metrics of the steps that gave `outcomes`, and starts afresh."""
        assert self._metrics is not None
        return outcome.summarise(self.scalars, outcomes, self._metrics)

    def forget_metrics(self) -> None:
        """Clears what an interrupted loop has left."""
        if self._metrics is not None:
            self._metrics.forget()

    def build_variables(self, specs: Specs) -> None:
        with tracing_lock:
            dry_run.build_variables(self._code(specs), specs)

    @contextlib.contextmanager
    def announced(self) -> Iterator[None]:
        """Says that this entry is being traced."""
        self.setting.on_trace(self.task.name)
        try:
            yield
        finally:
            self.setting.on_trace(None)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this entry on an exception."""
        try:
            yield
        except Exception as error:
            self.blame(error)
            raise

    def blame(self, error: Exception) -> None:
        name = self.task.name
        stateful = [layer.name for layer in self.task.layers if getattr(layer, "stateful", False)]
        is_about_shapes = isinstance(error, (ValueError, tf.errors.InvalidArgumentError))
        if stateful and is_about_shapes and self._replicas.count > 1:
            raise ValueError(
                f"Entry {name!r} has the stateful layer(s) {listing(stateful)}, whose state has a "
                "row for each example of the whole batch and cannot be split over devices. Train "
                "it on one device, or pass the state in with the batch as initial_state."
            ) from error
        blame_entry(error, name, self.setting.jit_compile)

    def _code(self, specs: Specs) -> ShardPass:
        may_be_empty = shards.may_be_empty(specs, self._replicas)
        setting = self.setting
        return ShardPass(
            self.task, self._replicas, setting.seeds, self.training, may_be_empty, setting.packs
        )

    def _trace(self, specs: Specs) -> Stages:
        task, code, for_xla = self.task, self._code(specs), self._uses_xla()
        known, trackers = len(task.variables), self._trackers()

        def record() -> Recording[Layout]:
            with code.being_traced():
                return Recording(self._replicas, code, [specs, dry_run.FRACTION], for_xla=for_xla)

        recording = record()
        if recording.facts.measurement.mixes_batches:
            code = dataclasses.replace(code, joins=False)
            recording = record()
        elif trackers != self._trackers():  # It made them too late to reset them.
            recording = record()
        self._check(recording, known)
        self.scalars = recording.facts.scalars
        self._metrics = self._metrics or MetricStore(task.metrics, self.setting.sums)
        findings = dry_run.examine(recording, code)
        if self.training:
            self.setting.updates.found(task, [*recording.facts.dense, *recording.facts.sparse])
            if not self._traced:
                self._warn(recording, code, findings)
        stages = Stages(self.setting, code, recording, findings, self._metrics)
        if for_xla and not stages.is_compiled:
            self._warn_uncompiled("it has both a loop and a loss on the whole batch")
        return stages

    def _trackers(self) -> object:
        is_own = self.task.runs_own_step(self.training)
        return identities(self.task.holders[0].metrics) if is_own else None

    def _uses_xla(self) -> bool:
        if not self.setting.jit_compile:
            return False
        if self.task.runs_own_step(self.training):
            self._warn_uncompiled("it runs an own train_step or test_step")
            return False
        if names := [layer.name for layer in self.task.layers if not layer.supports_jit]:
            self._warn_uncompiled(f"XLA does not support its layer {names[0]!r}")
            return False
        return True

    def _check(self, recording: Recording[Layout], variables: int) -> None:
        name, found = self.task.name, recording.facts.scalars
        if len(self.task.variables) != variables:
            raise ValueError(
                f"Entry {name!r} made new variables in its first step, too late for "
                "optimizers and checkpoints. Call the model once before making the Trainer."
            )
        if self.scalars and self.scalars != found:
            raise ValueError(
                f"Entry {name!r} reports {found} for one kind of batch and {self.scalars} for "
                "another. Report the same names for all."
            )
        meetings = recording.meetings
        is_synchronized = any(getattr(layer, "synchronized", False) for layer in self.task.layers)
        has_merged = meetings.has_merged and self._replicas.is_distributed
        if recording.for_xla and (has_merged or (is_synchronized and meetings.has_reduced)):
            reason = "replicas meet in it, as with BatchNormalization(synchronized=True)."
            raise xla_error(name, reason)

    def _warn(
        self, recording: Recording[Layout], code: ShardPass, findings: dry_run.Findings
    ) -> None:
        name, count = self.task.name, self._replicas.count
        if findings.draws_unsaved and self.setting.is_saved:
            self.setting.warn_once(
                f"Entry {name!r} draws from tf.random, whose state cannot be saved, so a resume "
                "will draw other numbers. Use keras.random, or tf.random.stateless_*."
            )
        for caveat in caveats(recording, code, findings) if count > 1 else ():
            self.setting.warn_once(
                f"Entry {name!r} may train differently on {count} devices than on one: {caveat}"
            )

    def _warn_uncompiled(self, reason: str) -> None:
        self.setting.warn_once(f"Entry {self.task.name!r} is not compiled with XLA: {reason}.")
