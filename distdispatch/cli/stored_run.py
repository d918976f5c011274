"""The run that `evaluate` and `export` read, and the recipe that builds its models again.

People pass runs around, so run.flags is not trusted. It may choose a built-in recipe and give
settings. It never chooses code to import, a host to connect to, or a place to write.
"""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from distdispatch import run_format
from distdispatch.cli import flagfiles, job_flags, parsing, recipe_flags, recipe_lookup
from distdispatch.cli.errors import UsageError, missing_path
from distdispatch.job import Job
from distdispatch.recipes import BUILT_IN
from distdispatch.text import printable, suggestion

if TYPE_CHECKING:
    import tensorflow as tf

    from distdispatch.training.saved_run import Loaded, RunReader

_FLAGS_FILE = "run.flags"


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run's directory and its recipe, which has not been imported yet.

    Attributes:
        options: The fields of Options that the command has flags for.
    """

    directory: Path
    recipe: recipe_lookup.Recipe
    options: Sequence[str]

    def build(self, values: flags.FlagValues, strategy: "tf.distribute.Strategy") -> Job:
        """Imports the recipe, and returns its job."""
        import keras

        keras.utils.set_random_seed(values.seed % 2**32)  # As `run` does, for the same data.
        build = self.recipe.load(values)
        with strategy.scope():
            job = build()
        if not job.train:
            raise UsageError(f"The recipe {values.recipe} does not train, so it has no run.")
        for name in (name for name in values.task or () if name not in job.registry):
            raise UsageError(f"There is no task {name!r}. {suggestion(name, job.registry)}")
        return job_flags.with_options(job, values, self.options)

    def load(self, job: Job, strategy: "tf.distribute.Strategy") -> tuple["RunReader", "Loaded"]:
        """Gives the job's models the run's weights."""
        from distdispatch.training.saved_run import RunReader

        reader = RunReader(job.registry, job.data, strategy, job.policy, job.options)
        return reader, reader.load(self.directory)


def define_flags(values: flags.FlagValues, options: Sequence[str]) -> None:
    """Defines the flags that choose a recipe and tasks, and one for each of these options."""
    meaning = "FILE.py:FUNCTION or MODULE:FUNCTION, for a run of your own recipe."
    flags.DEFINE_string("recipe", None, meaning, flag_values=values)
    flags.DEFINE_list("task", None, "Only these entries: NAME,...", flag_values=values)
    job_flags.define_options(values, options)


def parse(values: flags.FlagValues, arguments: list[str], options: Sequence[str]) -> StoredRun:
    """Sets the flags from `arguments`, and the `options` that they leave out from run.flags."""
    typed = parsing.parse_known(values, arguments)
    directory = _directory(recipe_lookup.take_name(typed))
    stored = flagfiles.read(directory / _FLAGS_FILE) if (directory / _FLAGS_FILE).is_file() else []
    untyped = [name for name in options if not values[name].present]
    parsing.parse_known(values, flagfiles.setting(stored, untyped))
    values["recipe"].value = name = values.recipe or _built_in_recipe(directory, stored)
    if name not in BUILT_IN:
        recipe = dataclasses.replace(recipe_lookup.find(name, values, typed), stored=stored)
        return StoredRun(directory, recipe, options)
    own = flagfiles.setting(stored, recipe_flags.names(name))
    for argument in own:
        if argument.partition("=")[2].replace("\\", "/").startswith("//"):
            raise UsageError(
                f"{directory / _FLAGS_FILE} has {argument}, which may name another machine. "
                "Remove that line, and give the flag yourself."
            )
    recipe = recipe_lookup.find(name, values, [*own, *typed])
    if name == "text" and not flagfiles.setting(typed, ["encoder"]):
        keywords = {**recipe.keywords, "encoder": _encoder_on_this_machine(values.encoder)}
        recipe = dataclasses.replace(recipe, keywords=keywords)
    return StoredRun(directory, recipe, options)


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
    named = [argument.partition("=")[2] for argument in flagfiles.setting(stored, ["recipe"])]
    if not named:
        raise UsageError(
            f"{directory} has no {_FLAGS_FILE} that names its recipe. Add "
            "--recipe=FILE.py:FUNCTION, with a function that builds its models and returns a Job."
        )
    if named[-1] not in BUILT_IN:
        raise UsageError(
            f"{directory} was trained with a recipe that is not built in, and a directory never "
            f"makes distdispatch run code. If you trust it, add --recipe={shlex.quote(named[-1])}"
        )
    return named[-1]


def _encoder_on_this_machine(name: str | None) -> str:
    from distdispatch.recipes import text_pretrained

    name = name or text_pretrained.ENCODER
    if (folder := text_pretrained.local_folder(name)) is None:
        raise UsageError(
            f"The run's encoder, {name!r}, is not on this machine, and a directory never makes "
            f"distdispatch download. Give its folder to --encoder, or download it by adding "
            f"--encoder={shlex.quote(name)}"
        )
    return str(folder)
