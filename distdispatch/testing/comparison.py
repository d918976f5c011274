"""Trains a job on one device and on several, step by step, and finds the entries that differ."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from distdispatch.checks import whole_number
from distdispatch.data.sources import open_streams
from distdispatch.data.stream import Source
from distdispatch.devices import batches, scopes
from distdispatch.devices.batches import Batch, LocalBatches
from distdispatch.devices.local import mirrored_strategy
from distdispatch.devices.replicas import Replicas
from distdispatch.job import Job
from distdispatch.policies import cycle
from distdispatch.policies.picker import Picker
from distdispatch.policies.planning import plan
from distdispatch.step.entry import UNCUT
from distdispatch.step.tasks import as_task
from distdispatch.testing.differences import (
    Watched,
    differences,
    metric_differences,
    tolerance,
    watched,
)
from distdispatch.text import listing
from distdispatch.training.reporting.report import Metrics
from distdispatch.training.trainer import Trainer

_logger = logging.getLogger("distdispatch")
_SEED = 0
_UNKNOWN_CAUSE = (
    "it is built differently for several devices, or it takes values from outside its graph that "
    "change from call to call."
)


@dataclasses.dataclass
class Verdict:
    """How one entry's training on several devices compares with that on one.

    Attributes:
        difference: The largest one, as a fraction of what a step changed.
        variables: The names of the variables and metrics that differ by more than the tolerance.
        hints: What the Trainer has said about the entry's speed.
        declared: The names of its parts that are declared `per_row`.
    """

    difference: float = 0.0
    variables: list[str] = dataclasses.field(default_factory=list)
    hints: list[str] = dataclasses.field(default_factory=list)
    declared: list[str] = dataclasses.field(default_factory=list)

    @property
    def causes(self) -> list[str]:
        if not self.variables:
            return []
        if not self.declared:
            return [_UNKNOWN_CAUSE]
        return [f"{listing(self.declared)} is declared per_row, and needs other rows. Remove that."]

    def explained(self, name: str) -> str:
        causes = "".join(f"\n  Likely cause: {cause}" for cause in self.causes)
        return f"Entry {name!r} differs in {listing(self.variables)}.{causes}"


def compare(
    build: Callable[[], Job], strategy: tf.distribute.MirroredStrategy, steps: int, rtol: float
) -> dict[str, Verdict]:
    """Returns a verdict for each entry that the job can pick.

    Every step starts from one device's values. So rounding does not add up, and an entry that
    differs does not take down those that share its layers.
    """
    steps = whole_number("steps", steps, least=1)
    if not 0 <= rtol < 1:
        raise ValueError(f"rtol is a fraction of a step's change, from 0 to below 1; got {rtol!r}.")
    if strategy.num_replicas_in_sync < 2:
        raise ValueError("There is only one device to compare with itself. Ask for 2 or more.")
    strategies = mirrored_strategy(strategy.extended.worker_devices[:1]), strategy
    with tf.device(strategy.extended.worker_devices[0]), _in_full_precision():
        jobs = [_built(build, one) for one in strategies]
        names = _pickable(jobs[0])
        picks = jobs[0].picks_per_step
        rounds = math.ceil(steps * len(names) / picks)
        batches_each = math.ceil(rounds * picks / len(names))
        sources = _sources(jobs[0], names, Replicas(strategy), batches_each)
        # The yardstick is the plain step, so that the ways to save memory are checked too.
        jobs[0] = dataclasses.replace(jobs[0], micro_batch=None, shard_optimizer=False)
        verdicts = {name: Verdict() for name in names}
        with _hints_into(verdicts):
            alone, spread = map(_Side, jobs, strategies, sources)
            order = plan(dict.fromkeys(names, 1), rounds, policy=cycle(), picks_per_step=picks)
            for first in range(0, len(order), picks):
                picked = {name: verdicts[name] for name in order[first : first + picks]}
                _compare_step(alone, spread, picked, rtol)
    for name, verdict in verdicts.items():
        verdict.declared = spread.tasks[name].declared()
    return verdicts


class _Side:
    """One build of the job, whose entries take turns."""

    def __init__(
        self, job: Job, strategy: tf.distribute.Strategy, sources: Mapping[str, Source]
    ) -> None:
        entries = {name: job.registry[name] for name in sources}
        self.tasks = {name: as_task(name, target) for name, target in entries.items()}
        self._trainer = Trainer(
            entries,
            sources,
            strategy=strategy,
            policy=cycle(),
            init_from=job.init_from,
            **job.step_options(),
        )

    def train_step(self) -> Metrics:
        return self._trainer.train(self._trainer.step + 1, progress=False).metrics


def _compare_step(alone: _Side, spread: _Side, picked: Mapping[str, Verdict], rtol: float) -> None:
    sides = {name: (watched(alone.tasks[name]), watched(spread.tasks[name])) for name in picked}
    before = {name: _values(mine) for name, (mine, _) in sides.items()}
    for name, (mine, twins) in sides.items():
        if [one.variable.shape for one in mine] != [twin.variable.shape for twin in twins]:
            raise ValueError(
                f"Entry {name!r} has other variables on several devices than on one. Build the "
                "same models whatever the number of devices."
            )
        for twin, value in zip(twins, before[name], strict=True):
            scopes.write(twin.variable, value)
    expected, metrics = alone.train_step(), spread.train_step()
    for name, verdict in picked.items():
        mine, twins = sides[name]
        found = differences(mine, before[name], _values(mine), twins)
        found |= metric_differences(expected[name], metrics[name])
        limit = tolerance(alone.tasks[name], rtol)
        verdict.difference = max([verdict.difference, *found.values()])
        verdict.variables += [n for n in found if found[n] > limit and n not in verdict.variables]


def _values(some: Sequence[Watched]) -> list[np.ndarray]:
    return [scopes.read(one.variable) for one in some]


def _built(build: Callable[[], Job], strategy: tf.distribute.Strategy) -> Job:
    keras.utils.set_random_seed(_SEED)
    with strategy.scope():
        job = build()
    if not isinstance(job, Job):
        raise TypeError(f"The function that builds the job returned {job!r}. Return a dd.Job.")
    if not job.train:
        raise ValueError("This Job does not train, so there is nothing to compare. Set train=True.")
    return job


def _pickable(job: Job) -> list[str]:
    picker = Picker(
        job.registry, job.policy, _SEED, has_losses=True, picks_per_step=job.picks_per_step
    )
    return [picker.names[index] for index in picker.active]


def _sources(
    job: Job, names: Sequence[str], replicas: Replicas, steps: int
) -> tuple[dict[str, Source], dict[str, Source]]:
    """Reads the batches once, and returns them as sources for one device and for several."""
    streams = open_streams(job.data, list(job.registry), replicas, repeats=True, required=names)
    alone: dict[str, Source] = {}
    spread: dict[str, Source] = {}
    for name in names:
        source = job.data[name] if isinstance(job.data, Mapping) else job.data
        taken = [streams[name].next() for _ in range(steps)]
        if isinstance(taken[0], LocalBatches):
            parts = [part for batch in taken for part in batch]
            alone[name] = [_joined(batch, name) for batch in taken]
            spread[name] = lambda context, parts=parts: parts
        elif isinstance(source, tf.data.Dataset):
            # A dataset's stated shapes are part of what the entry is traced with.
            with batches.on_host():
                alone[name] = spread[name] = tf.data.Dataset.from_generator(
                    functools.partial(iter, taken), output_signature=source.element_spec
                )
        else:
            alone[name] = spread[name] = taken
    return alone, spread


def _joined(shards: LocalBatches, name: str) -> Batch:
    try:
        with batches.on_host():
            return batches.joined(shards)
    except tf.errors.InvalidArgumentError:
        raise ValueError(
            f"The shards of entry {name!r} are not padded alike, so there is no batch for one "
            "device to compare them with. Pad them to one length."
        ) from None


@contextlib.contextmanager
def _hints_into(verdicts: Mapping[str, Verdict]) -> Iterator[None]:
    """Takes the Trainer's lines about uncut entries out of the log, whatever its level."""

    def keep(record: logging.LogRecord) -> bool:
        name, *news = record.args if isinstance(record.args, tuple) and record.args else [None]
        if news[:1] != [UNCUT]:
            return True
        verdicts[str(name)].hints.append(f"it {UNCUT}: {news[1]}")
        return False

    level = _logger.level
    _logger.setLevel(min(_logger.getEffectiveLevel(), logging.WARNING))
    _logger.addFilter(keep)
    try:
        yield
    finally:
        _logger.removeFilter(keep)
        _logger.setLevel(level)


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """By default, recent GPUs multiply float32 with fewer digits than `rtol` asks for."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)
