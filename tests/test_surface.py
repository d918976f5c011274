"""A snapshot of the public names, defaults and flags, so that none changes by accident.

To record a change: `python -m tests.test_surface > tests/surface.txt`.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
from absl import flags

import distdispatch as dd
from distdispatch.cli.main import COMMANDS
from tests.processes import python

SNAPSHOT = Path(__file__).with_name("surface.txt")


def arguments(name, function):
    """A line for each argument, so that adding one changes no other line."""
    yield name
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(given):
        where = parameter.kind.name.lower() if parameter.kind > 1 else f"position {place}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {where}"


def surface():
    for module in (dd, dd.policies, dd.layers, dd.fusing, dd.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                continue
            yield from arguments(path, value.__init__ if inspect.isclass(value) else value)
            if dataclasses.is_dataclass(value):
                yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
            for key, member in vars(value).items() if inspect.isclass(value) else ():
                if inspect.isfunction(member) and (key == "__call__" or key[0] != "_"):
                    yield from arguments(f"{path}.{key}", member)
                elif isinstance(member, property) and key[0] != "_":
                    yield f"{path}.{key}{' assignable' * bool(member.fset)}"
    for command in COMMANDS:
        values = flags.FlagValues()
        importlib.import_module(f"distdispatch.cli.{command}").define_flags(values)
        for name in values:
            yield f"{command} --{name}={values[name].default!r}"
            choices = getattr(values[name].parser, "enum_values", ())
            yield from (f"{command} --{name} takes {choice}" for choice in choices)


def test_the_surface_matches_its_snapshot():
    assert set(surface()) == set(SNAPSHOT.read_text().splitlines())


@pytest.mark.slow
def test_mypy_sees_the_lazy_names_with_their_types(tmp_path):
    lines = [f"dd.{name}" for name in dd.__all__] + ["reveal_type(dd.plan({}, 1))", "dd.Trianer"]
    script = tmp_path / "user.py"
    script.write_text("\n".join(["import distdispatch as dd", *lines]))
    shown = python("-m", "mypy", "--cache-dir", tmp_path, script, status=1).stdout
    assert "list[" in shown and shown.count("error:") == 1 and "Trianer" in shown


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
