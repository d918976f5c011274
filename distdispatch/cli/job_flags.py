"""The flags that override a Job's settings."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from absl import flags

from distdispatch.cli.errors import UsageError
from distdispatch.job import RUN_OPTIONS, Job
from distdispatch.options import COMBINES, ENGINES, WHEN_EXHAUSTED, Options
from distdispatch.training.hooks.validation import Validation

_Define = Callable[..., object]


def _whole_number(least: int, most: int | None = None) -> _Define:
    return functools.partial(flags.DEFINE_integer, lower_bound=least, upper_bound=most)


def _choice(choices: Iterable[str]) -> _Define:
    return functools.partial(flags.DEFINE_enum, enum_values=list(choices))


class _MicroBatches(flags.ArgumentParser[Any], flags.ArgumentSerializer[Any]):
    def parse(self, argument: str) -> int | dict[str, int]:
        parts = [part.rpartition("=") for part in argument.split(",")]
        if not all(rows.strip().isdecimal() and int(rows) for _, _, rows in parts):
            raise ValueError("give a number of rows, such as 16, or a list such as a=16,b=8")
        sizes = {name.strip(): int(rows) for name, _, rows in parts}
        return sizes[""] if list(sizes) == [""] else sizes

    def serialize(self, value: int | dict[str, int]) -> str:
        pairs = value.items() if isinstance(value, dict) else ()
        return ",".join(f"{name}={rows}" for name, rows in pairs) or str(value)


class _StepRange(flags.ArgumentParser[Any], flags.ArgumentSerializer[Any]):
    def parse(self, argument: str) -> tuple[int, int]:
        first, _, last = map(str.strip, argument.partition(":"))
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last)):
            raise ValueError("give a first and a last step, such as 10:20")
        return int(first), int(last)

    def serialize(self, value: tuple[int, int]) -> str:
        return f"{value[0]}:{value[1]}"


def _parsed_by(parser: _MicroBatches | _StepRange) -> _Define:
    return functools.partial(flags.DEFINE, parser, serializer=parser)


# How each field of Options is typed, and its line of help. The default is the field's.
OPTIONS: dict[str, tuple[_Define, str]] = {
    "seed": (_whole_number(0, 2**64 - 1), "Decides the picks."),
    "engine": (_choice(ENGINES), "How the picked entry is run."),
    "jit_compile": (flags.DEFINE_bool, "Compile the entries with XLA."),
    "steps_per_loop": (_whole_number(1), "The steps between reports."),
    "when_exhausted": (_choice(WHEN_EXHAUSTED), "What to do when a source ends."),
    "directory": (flags.DEFINE_string, "Save here, and resume from here."),
    "checkpoint_every": (_whole_number(1), "The steps between checkpoints."),
    "keep": (_whole_number(1), "How many checkpoints to keep."),
    "picks_per_step": (_whole_number(1, 10**6), "How many picks make one update."),
    "combine": (_choice(COMBINES), "How the gradients of a step's picks are joined."),
    "micro_batch": (
        _parsed_by(_MicroBatches()),
        "The most rows on a device at once: N, or ENTRY=N,...",
    ),
    "shard_optimizer": (flags.DEFINE_bool, "Keep each variable's optimizer state on one device."),
    "profile": (_parsed_by(_StepRange()), "Record steps FIRST:LAST for TensorBoard's profiler."),
}
STEP_OPTIONS = [name for name in OPTIONS if name not in RUN_OPTIONS]
_FLAG_NAMES = {"directory": "run_dir"}
_JOB_FIELDS = {"combine": "combine_gradients"}
_VALIDATION_FIELDS = {"eval_every": "every", "monitor": "monitor", "patience": "patience"}


def define_options(values: flags.FlagValues, names: Iterable[str] = OPTIONS) -> None:
    """Defines a flag for each of these fields of Options."""
    for name in names:
        define_flag, meaning = OPTIONS[name]
        flag = _FLAG_NAMES.get(name, name)
        define_flag(flag, getattr(Options, name), help=meaning, flag_values=values)


def define(values: flags.FlagValues) -> None:
    """Defines the flags for a run's length, its validation, its first weights and every option."""
    meaning = "Run until this step. Default: the recipe's."
    flags.DEFINE_integer("steps", None, meaning, 0, flag_values=values)
    meaning = "In place of --steps: run for this many passes over all the data."
    flags.DEFINE_float("epochs", None, meaning, 0, flag_values=values)
    meaning = "The steps between validations, on the recipe's validation data or its eval_data."
    flags.DEFINE_integer("eval_every", None, meaning, 1, flag_values=values)
    meaning = "The ENTRY/METRIC that decides which weights are best."
    flags.DEFINE_string("monitor", None, meaning, flag_values=values)
    meaning = "Stop after this many validations in a row without a new best."
    flags.DEFINE_integer("patience", None, meaning, 0, flag_values=values)
    meaning = "A run or weights file to start a new run from. It may be given several times."
    flags.DEFINE_multi_string("init_from", None, meaning, flag_values=values)
    define_options(values)


def left_to_the_job(values: flags.FlagValues) -> list[str]:
    """Returns the options' flags that were not given, whose defaults must not override a Job."""
    names = (_FLAG_NAMES.get(name, name) for name in OPTIONS)
    return [name for name in names if not values[name].present]


def with_options(job: Job, values: flags.FlagValues, names: Iterable[str] = OPTIONS) -> Job:
    """Returns `job` with those of these options that were given as flags."""
    given = {}
    for name in names:
        if (flag := values[_FLAG_NAMES.get(name, name)]).present:
            given[_JOB_FIELDS.get(name, name)] = None if flag.value == "" else flag.value
    return _replaced(job, given)


def applied(job: Job, values: flags.FlagValues) -> Job:
    """Returns `job` with all that the flags of `define` give."""
    given: dict[str, Any] = {}
    if values.epochs is not None and values.steps is not None:
        raise UsageError("Give either --steps or --epochs. A flagfile may hold one of them.")
    if values.epochs is not None or values.steps is not None:
        given |= {"steps": values.steps, "epochs": values.epochs}
    if values.init_from is not None:
        given["init_from"] = values.init_from
    if validating := [flag for flag in _VALIDATION_FIELDS if values[flag].value is not None]:
        settings = {_VALIDATION_FIELDS[flag]: values[flag].value for flag in validating}
        given["validation"] = _validation(job, validating[0], settings)
    return with_options(_replaced(job, given), values)


def check_profile(job: Job) -> None:
    """Refuses a profile that could not be written, once the job's steps are known."""
    if job.profile is None:
        return
    if job.directory is None:
        raise UsageError("--profile writes into the run's directory. Give --run_dir.")
    if job.steps is not None and job.profile[0] >= job.steps:
        raise UsageError(
            f"--profile starts at step {job.profile[0]}, and the run has only {job.steps} steps, "
            "which count from 0."
        )


def _replaced(job: Job, fields: dict[str, Any]) -> Job:
    try:
        return dataclasses.replace(job, **fields)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _validation(job: Job, flag: str, settings: dict[str, Any]) -> Validation:
    if not job.train:
        raise UsageError(f"--{flag} needs a job that trains.")
    if job.validation is not None:
        if settings.get("monitor", job.validation.monitor) != job.validation.monitor:
            settings["mode"] = "auto"
        return dataclasses.replace(job.validation, **settings)
    if job.eval_data is None:
        raise UsageError(f"--{flag} needs a recipe whose Job has validation or eval_data.")
    if "every" not in settings:
        raise UsageError(f"--{flag} needs --eval_every, since the recipe does not validate.")
    return Validation(job.eval_data, **settings)
