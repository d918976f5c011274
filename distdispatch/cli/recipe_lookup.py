"""Finds a recipe by name, file or module."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from distdispatch.cli.errors import UsageError, missing_path
from distdispatch.recipes import BUILT_IN
from distdispatch.text import suggestion


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A recipe that exists, and has not been imported yet."""

    location: Path | str
    function: str
    is_built_in: bool = False
    arguments: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def given(self, arguments: Mapping[str, object]) -> "Recipe":
        """Returns the recipe with arguments for its function."""
        return dataclasses.replace(self, arguments=arguments)

    def load(self) -> Callable[[], Any]:
        module = _import(self.location)
        function: Callable[[], Any] | None = getattr(module, self.function, None)
        if not callable(function):
            own = [
                n
                for n, v in vars(module).items()
                if getattr(v, "__module__", "") == module.__name__
            ]
            nearest = suggestion(self.function, own)
            raise UsageError(f"{self.location} has no function {self.function!r}. {nearest}")
        return functools.partial(function, **self.arguments)


def find(text: str) -> Recipe:
    if text in BUILT_IN:
        return Recipe(f"distdispatch.recipes.{text}", "job", is_built_in=True)
    location, _, function = text.rpartition(":")
    if text.lower().endswith(".py"):
        raise UsageError(f"Name the function that returns the Job: {text}:FUNCTION.")
    if not location:
        raise UsageError(
            f"There is no recipe {text!r}. {suggestion(text, BUILT_IN)} Your own is "
            "FILE.py:FUNCTION or MODULE:FUNCTION."
        )
    if location.lower().endswith(".py") or os.sep in location:
        path = Path(location).expanduser()
        if not path.is_file():
            raise missing_path("recipe file", path)
        return Recipe(path, function)
    return Recipe(location, function)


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
