"""The run that `evaluate`, `predict` and `export` read, and what builds its models again.

People pass runs around, so run.flags is not trusted. It may choose a built-in recipe and give
settings. It never chooses code to import, a host to connect to, or a place to write.
"""

import abc
import dataclasses
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from absl import flags

from distdispatch import run_format
from distdispatch.cli import flagfiles, job_flags, parsing, recipe_flags, recipe_lookup
from distdispatch.cli.errors import UsageError, missing_path
from distdispatch.job import Job
from distdispatch.job_files.job import FileJob
from distdispatch.recipes import BUILT_IN
from distdispatch.text import printable, suggestion

if TYPE_CHECKING:
    import tensorflow as tf

    from distdispatch.job_files.building import Splits
    from distdispatch.job_files.record import Record
    from distdispatch.training.saved_run import Loaded, RunReader

_FLAGS_FILE = "run.flags"


@dataclasses.dataclass(frozen=True)
class StoredRun(abc.ABC):
    """A run's directory.

    Attributes:
        options: The fields of Options that the command has flags for.
    """

    directory: Path
    options: Sequence[str]

    @abc.abstractmethod
    def build(self, values: flags.FlagValues, strategy: "tf.distribute.Strategy") -> Job:
        """Returns its job, with new models."""

    def load(self, job: Job, strategy: "tf.distribute.Strategy") -> tuple["RunReader", "Loaded"]:
        """Gives the job's models the run's weights."""
        from distdispatch.training.saved_run import RunReader

        reader = RunReader(job.registry, job.data, strategy, job.policy, job.options)
        return reader, reader.load(self.directory)


@dataclasses.dataclass(frozen=True)
class RecipeRun(StoredRun):
    """A run whose recipe has not been imported yet."""

    recipe: recipe_lookup.Recipe

    def build(self, values: flags.FlagValues, strategy: "tf.distribute.Strategy") -> Job:
        import keras

        keras.utils.set_random_seed(values.seed % 2**32)  # As `run` does, for the same data.
        build = self.recipe.load(values)
        with strategy.scope():
            job = build()
        if not job.train:
            raise UsageError(f"The recipe {values.recipe} does not train, so it has no run.")
        _require_tasks(values, job.registry)
        return job_flags.with_options(job, values, self.options)


@dataclasses.dataclass(frozen=True)
class JobRun(StoredRun):
    """A job file's run, which holds all that its models need. Its job gets `rows` as data."""

    record: "Record"
    rows: "Splits" = dataclasses.field(default_factory=dict)

    def build(self, values: flags.FlagValues, strategy: "tf.distribute.Strategy") -> FileJob:
        from distdispatch.job_files.building import job_of_record

        with strategy.scope():
            job = job_of_record(self.record, self.rows)
        return cast(FileJob, job_flags.with_options(job, values, self.options))

    def require_files(self, tasks: Sequence[str]) -> None:
        """Raises unless the files that these tasks were trained with are on this machine."""
        for task in map(self.record.spec.tasks.__getitem__, tasks):
            for path in filter(None, (task.train, task.validation, task.test)):
                if _may_be_remote(path) or not Path(path).is_file():
                    raise UsageError(
                        f"The run's file {path!r} is not here. Name a labelled file: distdispatch "
                        "evaluate RUN FILE."
                    )


def define_flags(
    values: flags.FlagValues, options: Sequence[str], takes_recipe: bool = True
) -> None:
    """Defines the flags that choose a recipe and tasks, and one for each of these options."""
    if takes_recipe:
        meaning = "FILE.py:FUNCTION or MODULE:FUNCTION, for a run of your own recipe."
        flags.DEFINE_string("recipe", None, meaning, flag_values=values)
    flags.DEFINE_list("task", None, "Only these entries: NAME,...", flag_values=values)
    job_flags.define_options(values, options)


def parse(
    values: flags.FlagValues, arguments: list[str], options: Sequence[str], takes_file: bool
) -> tuple[StoredRun, str | None]:
    """Sets the flags from `arguments`, and the `options` that they leave out from run.flags.

    Returns the run, and the FILE that may follow a job file's run.
    """
    directory, typed, stored = _parse_flags(values, arguments, options)
    if values.recipe is None and _is_of_job_file(directory, stored):
        file = recipe_lookup.take_name(typed) if takes_file else None
        return _job_run(values, directory, options, typed), file
    if takes_file and typed and not typed[0].startswith("-"):
        raise _no_job_file(directory)
    return _recipe_run(values, directory, options, typed, stored), None


def parse_job_run(
    values: flags.FlagValues, arguments: list[str], options: Sequence[str]
) -> tuple[JobRun, str | None]:
    """Like `parse`, for a command that takes only the runs of job files."""
    directory, typed, stored = _parse_flags(values, arguments, options)
    if not _is_of_job_file(directory, stored):
        raise _no_job_file(directory)
    file = recipe_lookup.take_name(typed)
    return _job_run(values, directory, options, typed), file


def _parse_flags(
    values: flags.FlagValues, arguments: list[str], options: Sequence[str]
) -> tuple[Path, list[str], list[str]]:
    """Returns the directory, the arguments that are left, and those of its run.flags."""
    typed = parsing.parse_known(values, arguments)
    directory = _directory(recipe_lookup.take_name(typed))
    stored = flagfiles.read(directory / _FLAGS_FILE) if (directory / _FLAGS_FILE).is_file() else []
    untyped = [name for name in options if not values[name].present]
    parsing.parse_known(values, flagfiles.setting(stored, untyped))
    return directory, typed, stored


def _is_of_job_file(directory: Path, stored: Sequence[str]) -> bool:
    name = _recipe_name(stored) or ""
    return name.lower().endswith(".toml") or (
        name not in BUILT_IN and (directory / run_format.JOB).is_file()
    )


def _no_job_file(directory: Path) -> UsageError:
    return UsageError(
        f"{directory} is not the run of a job file, so it does not say how to read a file. In "
        "Python, Trainer.predict and Trainer.evaluate take any data."
    )


def _job_run(
    values: flags.FlagValues, directory: Path, options: Sequence[str], rest: list[str]
) -> JobRun:
    from distdispatch.job_files import record as records

    parsing.refuse_extra(rest, values)
    record = records.read(directory)
    _require_tasks(values, record.labels)
    return JobRun(directory, options, record)


def _require_tasks(values: flags.FlagValues, known: Collection[str]) -> None:
    for name in (name for name in values.task or () if name not in known):
        raise UsageError(f"There is no task {name!r}. {suggestion(name, known)}")


def _may_be_remote(path: str) -> bool:
    return path.replace("\\", "/").startswith("//")


def _recipe_name(stored: Sequence[str]) -> str | None:
    named = flagfiles.setting(stored, ["recipe"])
    return named[-1].partition("=")[2] if named else None


def _recipe_run(
    values: flags.FlagValues,
    directory: Path,
    options: Sequence[str],
    typed: list[str],
    stored: list[str],
) -> RecipeRun:
    values["recipe"].value = name = values.recipe or _built_in_recipe(directory, stored)
    if name not in BUILT_IN:
        recipe = dataclasses.replace(recipe_lookup.find(name, values, typed), stored=stored)
        return RecipeRun(directory, options, recipe)
    own = flagfiles.setting(stored, recipe_flags.names(name))
    for argument in own:
        if _may_be_remote(argument.partition("=")[2]):
            raise UsageError(
                f"{directory / _FLAGS_FILE} has {argument}, which may name another machine. "
                "Remove that line, and give the flag yourself."
            )
    recipe = recipe_lookup.find(name, values, [*own, *typed])
    if name == "text" and not flagfiles.setting(typed, ["encoder"]):
        keywords = {**recipe.keywords, "encoder": _encoder_on_this_machine(values.encoder)}
        recipe = dataclasses.replace(recipe, keywords=keywords)
    return RecipeRun(directory, options, recipe)


def in_words(loaded: "Loaded") -> str:
    """Says which weights were used."""
    if best := loaded.best:
        monitored = f"{printable(best['monitor'])} {best['value']:.4g}"
        return f"the best weights, of step {loaded.step:,} (validation {monitored})"
    return f"the last weights, of step {loaded.step:,}"


def _directory(text: str | None) -> Path:
    if text is None:
        raise UsageError("Name a run's directory, which is the --run_dir that it was trained with.")
    path = Path(text).expanduser()
    if not path.exists():
        raise missing_path("run directory", path)
    if any(run_format.list_checkpoints(folder) for folder in (path, path / run_format.BEST)):
        return path
    if (path / run_format.MARKER).is_file():
        raise FileNotFoundError(f"The run in {text!r} has saved no weights yet. Try again later.")
    raise UsageError(f"{text!r} is not the directory of a training run. Name its --run_dir.")


def _built_in_recipe(directory: Path, stored: Sequence[str]) -> str:
    if (name := _recipe_name(stored)) is None:
        raise UsageError(
            f"{directory} has no {_FLAGS_FILE} that names its recipe. Add "
            "--recipe=FILE.py:FUNCTION, with a function that builds its models and returns a Job."
        )
    if name not in BUILT_IN:
        raise UsageError(
            f"{directory} was trained with a recipe that is not built in, and a directory never "
            f"makes distdispatch run code. If you trust it, add --recipe={shlex.quote(name)}"
        )
    return name


def _encoder_on_this_machine(name: str | None) -> str:
    from distdispatch.encoders import pretrained

    name = name or pretrained.ENCODER
    if (folder := pretrained.local_folder(name)) is None:
        raise UsageError(
            f"The run's encoder, {name!r}, is not on this machine, and a directory never makes "
            f"distdispatch download. Give its folder to --encoder, or download it by adding "
            f"--encoder={shlex.quote(name)}"
        )
    return str(folder)
