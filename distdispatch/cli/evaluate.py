"""`distdispatch evaluate`: a run's figures on its held-out data, from its best or last weights."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from absl import flags

from distdispatch.cli import file_flags, redirects, startup, stored_run
from distdispatch.cli.errors import UsageError
from distdispatch.cli.tables import print_table
from distdispatch.job import Job
from distdispatch.text import for_json, listing, printable
from distdispatch.training.reporting.report import Metrics

if TYPE_CHECKING:
    from distdispatch.job_files.building import Splits
    from distdispatch.training.trainer import Trainer

USAGE = "distdispatch evaluate RUN [FILE] [flags] [the recipe's flags]"
_OPTIONS = ("seed", "jit_compile", "micro_batch", "shard_optimizer")
_logger = logging.getLogger("distdispatch")


def define_flags(values: flags.FlagValues) -> None:
    stored_run.define_flags(values, _OPTIONS)
    meaning = "Also show the cosine between each pair of entries' gradients."
    flags.DEFINE_bool("affinity", False, meaning, flag_values=values)
    file_flags.define(values, is_labelled=True)
    startup.define_devices(values)
    meaning = "Print one JSON object, and nothing else, on standard output."
    flags.DEFINE_bool("json", False, meaning, flag_values=values)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    run, file = stored_run.parse(values, arguments, _OPTIONS, takes_file=True)
    if isinstance(run, stored_run.JobRun):
        run = dataclasses.replace(run, rows=_rows(run, file, values))
    startup.parse_devices(values.devices)  # A wrong value fails before TensorFlow loads.
    startup.load_tensorflow(values.verbose)
    from distdispatch.devices.cluster.strategy import replica_names

    strategy = startup.local_strategy(values)
    with (
        startup.on_first_device(strategy),
        redirects.stdout_to_stderr() if values.json else contextlib.nullcontext(),
    ):
        job = run.build(values, strategy)
        reader, loaded = run.load(job, strategy)
        evaluation = _evaluation(reader, job, values.task)
        cosines = reader.affinity() if values.affinity else None
    if not evaluation and cosines is None:
        raise ValueError(
            f"The recipe has no held-out data for {listing(values.task or job.registry)}. Give its "
            "Job eval_data or validation."
        )
    cosines = cosines and {
        name: cosines[name] for name in values.task or cosines if name in cosines
    }
    if values.json:
        facts = {"step": loaded.step, "weights": "best" if loaded.best else "last"}
        figures = {"best": loaded.best, "eval": evaluation, "affinity": cosines}
        print(json.dumps({**facts, "devices": replica_names(strategy), **for_json(figures)}))
        return
    print(f"Evaluated {stored_run.in_words(loaded)}, on {', '.join(replica_names(strategy))}")
    if evaluation:
        _print_evaluation(evaluation)
    if cosines is not None:
        _print_cosines(cosines, list(job.registry))


def _rows(run: stored_run.JobRun, file: str | None, values: flags.FlagValues) -> "Splits":
    """Reads `file`, or else the files that the run was trained with."""
    from distdispatch.job_files import matching, reading, splits

    tasks, labels = run.record.spec.tasks, run.record.labels
    if file is None:
        names = list(tasks if values.affinity else values.task or tasks)
        run.require_files(names)
        return {name: splits.read_task(tasks[name], labels[name]).splits for name in names}
    if values.affinity:
        raise UsageError("--affinity reads the run's own training files. Leave out FILE.")
    table, fitting = matching.match(tasks, file_flags.request(values, file), is_labelled=True)
    found = {}
    for name, task in fitting.items():
        rows = reading.read(task, table, labels[name])[0]
        _logger.info("%s: %s", printable(name), splits.in_words(task, rows))
        found[name] = {"test": rows}
    return found


def _evaluation(trainer: "Trainer", job: Job, tasks: Sequence[str] | None) -> Metrics:
    """Returns the figures that `run` ends with, for these tasks or all."""
    data, evaluation = job.eval_data, {}
    if data is None and job.validation is not None:
        data = job.validation.data
    if data is not None:
        if tasks:
            sources = data if isinstance(data, Mapping) else dict.fromkeys(tasks, data)
            data = {name: sources[name] for name in tasks if name in sources}
        evaluation = trainer.evaluate(data)
    for name, extra in ((job.on_finish and job.on_finish(None)) or {}).items():
        if not tasks or name in tasks:
            evaluation.setdefault(name, {}).update(extra)
    return evaluation


def _print_evaluation(evaluation: Metrics) -> None:
    cells = {
        name: {key: f"{value:.4g}" for key, value in own.items() if isinstance(value, int | float)}
        for name, own in evaluation.items()
    }
    _print_matrix(cells, list(dict.fromkeys(key for row in cells.values() for key in row)))


def _print_cosines(cosines: Mapping[str, Mapping[str, float]], entries: Sequence[str]) -> None:
    if not any(cosines.values()):
        print("\nNo two entries train the same variable, so there is no affinity to show.")
        return
    print("\nCosines between gradients. Above 0 two entries help each other; below it they clash.")
    cells = {
        name: {k: f"{value:+.2f}" for k, value in row.items()} for name, row in cosines.items()
    }
    _print_matrix(cells, entries)


def _print_matrix(cells: Mapping[str, Mapping[str, str]], columns: Sequence[str]) -> None:
    rows = ([name, *(row.get(column, "") for column in columns)] for name, row in cells.items())
    print_table(["entry", *columns], rows, range(1, len(columns) + 1))
