"""Runs a Job through the Trainer or the Dispatcher. Importing this loads TensorFlow."""

import itertools
from pathlib import Path

import tensorflow as tf

from distdispatch import atomic
from distdispatch.calling.dispatcher import Dispatcher
from distdispatch.cli.summary import Outcome, Results
from distdispatch.data.sources import open_streams
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.cluster.strategy import replica_names
from distdispatch.devices.replicas import Replicas
from distdispatch.job import Job
from distdispatch.job_files.job import FileJob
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
    return Lengths(streams, Exchange(replicas)).steps_for(job.epochs, job.options.picks_per_step)


def run(job: Job, strategy: tf.distribute.Strategy, flagfile: str) -> Outcome:
    """Runs a job to which the flags have been applied, and records `flagfile` in its directory."""
    directory = Path(job.directory).expanduser() if job.directory and is_chief(strategy) else None
    record = job.record if isinstance(job, FileJob) else None
    if record and job.directory:
        record.require_same_run(Path(job.directory).expanduser())
    if job.on_start:
        job.on_start(job.steps)
    runner = _Training(job, strategy) if job.train else _Calling(job, strategy)
    if directory:  # Only now is it known not to hold another run.
        directory.mkdir(parents=True, exist_ok=True)
        atomic.write_bytes(directory / "run.flags", flagfile.encode(errors="surrogateescape"))
        if record:
            record.write(directory)
    results = runner.run()
    for name, extra in ((job.on_finish and job.on_finish(directory)) or {}).items():
        results.evaluation.setdefault(name, {}).update(extra)
    return Outcome(results, replica_names(strategy), job.engine, directory)


class _Training:
    def __init__(self, job: Job, strategy: tf.distribute.Strategy) -> None:
        self._job = job
        self._trainer = Trainer(
            job.registry,
            job.data,
            strategy=strategy,
            policy=job.policy,
            validation=job.validation,
            init_from=job.init_from,
            **vars(job.options),
        )

    def run(self) -> Results:
        """Trains, then evaluates the best weights. The checkpoints keep the last ones."""
        job, trainer = self._job, self._trainer
        report = trainer.train(job.steps, callbacks=job.callbacks, progress=True)
        best = trainer.restore_best() if report.best else None
        held_out, validation = job.eval_data, job.validation
        if held_out is None and validation is not None:
            held_out = validation.data
        every = validation.every if validation and not validation.at_end else 1
        return Results(
            step=trainer.step,
            counts=trainer.counts,
            planned_counts=trainer.planned_counts,
            metrics=report.metrics,
            evaluation={} if held_out is None else trainer.evaluate(held_out),
            best=best,
            unvalidated_steps=trainer.step % every,
            seconds=report.seconds,
        )


class _Calling:
    def __init__(self, job: Job, strategy: tf.distribute.Strategy) -> None:
        self._job = job
        self._replicas = Replicas(strategy)
        self._dispatch = Dispatcher(
            job.registry,
            strategy=strategy,
            policy=job.policy,
            seed=job.seed,
            engine=job.engine,
            jit_compile=job.jit_compile,
            combine=job.combine,
        )

    def run(self) -> Results:
        """Calls the picked entry on its next batch, until the last step or the end of the data."""
        job, dispatch, replicas = self._job, self._dispatch, self._replicas
        picker = Picker(job.registry, job.policy, job.seed)  # Says whose batch the next call needs.
        repeats = job.steps is not None and job.when_exhausted == "repeat"
        needed = [picker.names[index] for index in picker.active]
        streams = open_streams(job.data, picker.names, replicas, repeats=repeats, required=needed)
        shown = "auto" if replicas.place[0] == 0 else False
        with show_progress(shown, 0, job.steps or 0) as progress:
            for step in itertools.islice(itertools.count(), job.steps):
                batch = streams[picker.names[picker.pick(step)]].next()
                if batch is None:
                    break
                result = dispatch(*batch) if isinstance(batch, tuple) else dispatch(batch)
                if job.on_result:
                    job.on_result(result)
                progress.show_step(step + 1)
        planned = dict(zip(picker.names, picker.expected_counts(0, dispatch.step), strict=True))
        return Results(dispatch.step, dispatch.counts, planned)
