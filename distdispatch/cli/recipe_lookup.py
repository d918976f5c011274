"""Finds the recipe that a command line names, imports it and sets its own flags."""

import dataclasses
import importlib
import importlib.util
import os
import pkgutil
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from absl import flags

from distdispatch.cli import flagfiles, parsing, recipe_flags
from distdispatch.cli.errors import UsageError, missing_path
from distdispatch.job import Job
from distdispatch.recipes import BUILT_IN
from distdispatch.text import suggestion

RECIPES_HELP = (
    "RECIPE is a job file (FILE.toml), FILE.py:FUNCTION, MODULE:FUNCTION, or one of:\n"
    + "\n".join(
        f"  {name:12} {about}{recipe_flags.describe(name)}" for name, about in BUILT_IN.items()
    )
)
# Their values cannot name a file, a host or a command.
_HARMLESS = (flags.BooleanParser, flags.IntegerParser, flags.FloatParser, flags.EnumParser)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A recipe that exists, and has not been imported yet.

    Attributes:
        location: Its file, or its module's name.
        function: The name of the function that returns the Job.
        keywords: For that function, from a built-in recipe's flags.
        unparsed: The arguments that only the recipe's own absl flags can take.
        stored: The arguments in a run's directory, which are not trusted. `unparsed` wins.
    """

    location: Path | str
    function: str
    keywords: Mapping[str, object] = dataclasses.field(default_factory=dict)
    unparsed: Sequence[str] = ()
    stored: Sequence[str] = ()

    def load(self, values: flags.FlagValues) -> Callable[[], Job]:
        """Imports it, sets its own flags, adds them to `values`, and returns what builds a Job."""
        known = set(flags.FLAGS)
        function = _function(_import(self.location), self.location, self.function)
        names = [name for name in flags.FLAGS if name not in known]
        _parse_own_flags(values, names, [*self._stored_settings(names), *self.unparsed])

        def build() -> Job:
            job = function(**self.keywords)
            if not isinstance(job, Job):
                raise TypeError(f"The recipe {values.recipe} returned {job!r}. Return a dd.Job.")
            return job

        return build

    def _stored_settings(self, names: Sequence[str]) -> list[str]:
        """Returns the stored numbers, switches and choices for the recipe's own flags.

        Raises:
            UsageError: Another flag was stored with a value that is not its default, nor typed.
        """
        taken, withheld = [], []
        for flag in dict.fromkeys(flags.FLAGS[name] for name in names):
            stored = flagfiles.setting(self.stored, [flag.name])
            if flagfiles.setting(self.unparsed, filter(None, [flag.name, flag.short_name])):
                continue
            if isinstance(flag.parser, _HARMLESS):
                taken += stored
            elif stored and stored != flagfiles.arguments_of(flag):
                withheld += stored
        if withheld:
            raise UsageError(
                "The run gave its recipe text, which could make it write or connect anywhere. If "
                f"you trust these flags, add them, or give your own values: {shlex.join(withheld)}"
            )
        return taken


def define_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_string("recipe", "digits", "RECIPE, for flagfiles.", flag_values=values)


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> Recipe:
    """Sets the launcher's flags from `arguments`, and returns the recipe that they name."""
    rest = parsing.parse_known(values, arguments)
    values["recipe"].value = name = take_name(rest) or values.recipe
    return find(name, values, rest)


def find(name: str, values: flags.FlagValues, rest: list[str]) -> Recipe:
    """Returns the recipe of that name. `rest` has the arguments for its own flags."""
    if name in BUILT_IN:
        return Recipe(f"distdispatch.recipes.{name}", "job", recipe_flags.parse(name, values, rest))
    if name.lower().endswith(".toml"):
        from distdispatch.job_files import spec

        parsing.refuse_extra(rest, values)
        if not (path := Path(name).expanduser()).is_file():
            raise missing_path("job file", path)
        spec.read(path)  # A wrong key fails before TensorFlow loads.
        return Recipe("distdispatch.job_files.building", "job_from_file", {"path": path})
    return Recipe(*_locate(name), unparsed=rest)


def take_name(rest: list[str]) -> str | None:
    """Removes the name of a recipe or a run from among the recipe's own flags and their values."""
    for index, argument in enumerate(rest):
        may_be_value = index > 0 and rest[index - 1].startswith("-") and "=" not in rest[index - 1]
        if not argument.startswith("-") and (not may_be_value or ".py:" in argument):
            return rest.pop(index)
    return None


def _parse_own_flags(values: flags.FlagValues, names: list[str], rest: Sequence[str]) -> None:
    own = flags.FlagValues()
    for name in names:
        if name in values:
            raise UsageError(
                f"The recipe defines --{name}, which is one of the launcher's flags. Rename the "
                "recipe's, or remove it and use the launcher's."
            )
        own[name] = flags.FLAGS[name]
    parsing.refuse_extra(parsing.parse_known(own, rest), [*values, *names])
    parsing.parse_known(flags.FLAGS, [])  # Marks them as parsed, and runs their validators.
    values.append_flag_values(own)


def _function(module: ModuleType, location: Path | str, name: str) -> Callable[..., object]:
    function: Callable[..., object] | None = getattr(module, name, None)
    if not callable(function):
        members = vars(module).items()
        own = [key for key, value in members if getattr(value, "__module__", "") == module.__name__]
        raise UsageError(f"{location} has no function {name!r}. {suggestion(name, own)}")
    return function


def _locate(text: str) -> tuple[Path | str, str]:
    location, _, function = text.rpartition(":")
    if text.lower().endswith(".py"):
        raise UsageError(f"Name the function that returns the Job: {text}:FUNCTION.")
    if not location:
        raise UsageError(
            f"There is no recipe {text!r}. {suggestion(text, BUILT_IN)} Your own is "
            "FILE.toml, FILE.py:FUNCTION or MODULE:FUNCTION."
        )
    if location.lower().endswith(".py") or os.sep in location:
        path = Path(location).expanduser()
        if not path.is_file():
            raise missing_path("recipe file", path)
        return path, function
    return location, function


def _import(location: Path | str) -> ModuleType:
    if isinstance(location, Path):
        sys.path.insert(0, str(location.resolve().parent))  # As for a script.
        name = location.stem if location.stem not in sys.modules else f"_recipe_{location.stem}"
        loader = SourceFileLoader(name, str(location))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module
    if not location.startswith("distdispatch."):
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(location)
    except ModuleNotFoundError as error:
        if not error.name or not f"{location}.".startswith(f"{error.name}."):
            raise
        parent, dot, _ = error.name.rpartition(".")
        folders = getattr(sys.modules[parent], "__path__", []) if parent else None
        known = [found.name for found in pkgutil.iter_modules(folders, parent + dot)]
        raise UsageError(
            f"There is no module {error.name!r}. {suggestion(error.name, known)}"
        ) from None
