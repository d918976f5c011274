"""Runs a Job through the Trainer or the Dispatcher. Importing this loads TensorFlow."""

import itertools
from pathlib import Path
from typing import Any

import tensorflow as tf
from absl import flags

from distdispatch import atomic
from distdispatch.calling.dispatcher import Dispatcher
from distdispatch.cli.errors import UsageError
from distdispatch.cli.summary import Outcome
from distdispatch.data.sources import open_streams
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.cluster.strategy import replica_names
from distdispatch.devices.replicas import Replicas
from distdispatch.job import Job
from distdispatch.policies import Policy
from distdispatch.policies.picker import Picker
from distdispatch.training.epochs import Lengths
from distdispatch.training.reporting.progress import show_progress
from distdispatch.training.trainer import Trainer

_TRAINING_STEPS = 1000


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return Replicas(strategy).place[0] == 0


def steps_of(job: Job, strategy: tf.distribute.Strategy) -> int | None:
    """Returns the step to run until, which a policy may need before there is a Trainer."""
    if job.epochs is None:
        return _TRAINING_STEPS if job.steps is None and job.train else job.steps
    replicas = Replicas(strategy)
    streams = open_streams(job.data, list(job.registry), replicas, repeats=False)
    return Lengths(streams, Exchange(replicas)).steps_for(job.epochs, job.picks_per_step)


def run(
    job: Job,
    steps: int | None,
    strategy: tf.distribute.Strategy,
    policy: Policy,
    values: flags.FlagValues,
    flagfile: str,
) -> Outcome:
    settings: dict[str, Any] = {
        name: values[name].value for name in ("seed", "engine", "jit_compile")
    }
    settings |= {"strategy": strategy, "policy": policy}
    directory = Path(values.run_dir).expanduser() if values.run_dir and is_chief(strategy) else None

    def record_flags() -> None:
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
            atomic.write_bytes(directory / "run.flags", flagfile.encode(errors="surrogateescape"))

    runner: Trainer | Dispatcher
    if job.train:
        runner = _trainer(job, settings, values)
        record_flags()  # Only now is the directory known to be this run's.
        report = runner.train(steps, callbacks=job.callbacks, progress=True)
        planned, metrics, best = runner.planned_counts, report.metrics, report.best
        if job.eval_data is not None:
            evaluation = runner.evaluate(job.eval_data)
        elif job.validation is not None:
            evaluation = report.evaluation or runner.evaluate(job.validation.data)
        else:
            evaluation = {}
    else:
        if values.when_exhausted == "drop":
            raise UsageError("--when_exhausted=drop needs a job that trains. Use repeat or stop.")
        runner = Dispatcher(job.registry, combine=job.combine, **settings)
        record_flags()
        picker = Picker(job.registry, policy, values.seed)
        _dispatch(job, runner, picker, Replicas(strategy), values)
        planned = dict(zip(picker.names, picker.expected_counts(0, runner.step), strict=True))
        metrics, evaluation, best = {}, {}, None
    for name, extra in ((job.on_finish and job.on_finish(directory)) or {}).items():
        evaluation.setdefault(name, {}).update(extra)
    where = replica_names(strategy), values.engine
    return Outcome(
        runner.step, *where, runner.counts, planned, metrics, evaluation, best, directory
    )


def _trainer(job: Job, settings: dict[str, Any], values: flags.FlagValues) -> Trainer:
    return Trainer(
        job.registry,
        job.data,
        steps_per_loop=values.steps_per_loop,
        when_exhausted=values.when_exhausted,
        directory=values.run_dir or None,
        checkpoint_every=values.checkpoint_every,
        keep=values.keep,
        picks_per_step=job.picks_per_step,
        combine=job.combine_gradients,
        validation=job.validation,
        init_from=job.init_from,
        **settings,
    )


def _dispatch(
    job: Job, dispatch: Dispatcher, picker: Picker, replicas: Replicas, values: flags.FlagValues
) -> None:
    repeats = values.steps is not None and values.when_exhausted == "repeat"
    needed = [picker.names[index] for index in picker.active]
    streams = open_streams(job.data, picker.names, replicas, repeats=repeats, required=needed)
    shown = "auto" if replicas.place[0] == 0 else False
    with show_progress(shown, 0, values.steps or 0) as progress:
        for step in itertools.islice(itertools.count(), values.steps):
            batch = streams[picker.names[picker.pick(step)]].next()
            if batch is None:
                return
            result = dispatch(*batch) if isinstance(batch, tuple) else dispatch(batch)
            if job.on_result:
                job.on_result(result)
            progress.show_step(step + 1)
