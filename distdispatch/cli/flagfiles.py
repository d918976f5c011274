"""Flagfiles, however an editor saved them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from distdispatch.cli.errors import UsageError, missing_path
from distdispatch.text import decoded

_LARGEST = 16 << 20
_FLAG = re.compile(r"(--?[^\s=]+)(?:\s*=\s*|\s+(?!#))(.*)")
_QUOTED = re.compile(r"""(?:"(.*)"|'(.*)')(?:\s+#.*)?""")


def expand(arguments: Sequence[str], parents: tuple[Path, ...] = ()) -> list[str]:
    """Returns `arguments` with each --flagfile replaced by its lines."""
    expanded, supply = [], iter(arguments)
    for argument in supply:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        path = _locate(value if equals else next(supply, ""), parents)
        if path.resolve() in parents:
            raise UsageError(f"The flagfile {path} includes itself.")
        expanded += expand(read(path), (*parents, path.resolve()))
    return expanded


def read(path: Path) -> list[str]:
    """Returns a flagfile's arguments, and follows no --flagfile among them."""
    return list(_arguments(path))


def setting(arguments: Iterable[str], names: Iterable[str]) -> list[str]:
    """Returns those of `arguments` that set one of these flags."""
    spellings = {f"{start}{name}" for name in names for start in ("--", "-", "--no", "-no")}
    return [argument for argument in arguments if argument.partition("=")[0] in spellings]


def arguments_of(flag: "flags.Flag[Any]") -> list[str]:
    """Returns an argument for each time that a flag was given, and none if it has no value."""
    return list(filter(None, re.split(r"\n(?=--)", flag.serialize())))


def to_text(recorded: Iterable["flags.Flag[Any]"]) -> str:
    """Returns a flagfile that `expand` reads back as these flags' values."""
    lines = []
    for flag in recorded:
        for argument in arguments_of(flag):
            name, _, text = argument.partition("=")
            lines.append(argument if _value(text.strip()) == text else f'{name}="{text}"')
    return "".join(f"{line}\n" for line in lines)


def _locate(name: str, parents: tuple[Path, ...]) -> Path:
    if not name:
        raise UsageError("--flagfile needs a path.")
    path = Path(name).expanduser()
    if parents and not path.exists() and (parents[-1].parent / path).exists():
        path = parents[-1].parent / path
    if not path.exists() or path.is_dir():
        raise missing_path("flagfile", path)
    return path


def _arguments(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        content = file.read(_LARGEST + 1)
    if len(content) > _LARGEST:
        raise UsageError(f"{path} is larger than {_LARGEST >> 20} MB, so it is not a flagfile.")
    for number, raw in enumerate(decoded(content, errors="replace").split("\n"), 1):
        line = raw.strip().removesuffix("\x1a").strip()
        if not line or line.startswith(("#", "//")):
            continue
        if not line.startswith("-") or "\0" in line:
            raise UsageError(f"Line {number} of {path} is not a flag: {line[:60]!r}.")
        match = _FLAG.fullmatch(line)
        argument = f"{match[1]}={_value(match[2])}" if match else line.split()[0]
        if "\N{REPLACEMENT CHARACTER}" in argument:
            raise UsageError(
                f"Line {number} of {path} is not UTF-8: {argument[:60]!r}. Save the file as UTF-8."
            )
        yield argument


def _value(text: str) -> str:
    if match := _QUOTED.fullmatch(text):
        return match[1] or match[2] or ""
    return re.split(r"\s+#", text)[0]
