"""absl flags, with one-line errors and a help page per command."""

import textwrap
from collections.abc import Iterable, Sequence

from absl import flags

from distdispatch.cli.errors import UsageError
from distdispatch.text import suggestion


def parse_known(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Sets the flags that `values` defines, and returns the other arguments."""
    try:
        return list(values(["distdispatch", *arguments], known_only=True)[1:])
    except flags.Error as error:
        raise UsageError(f"{error}.".replace("flag --", "--", 1)) from None


def refuse_unknown(arguments: Sequence[str], known: Iterable[str]) -> None:
    for argument in arguments:
        if argument.startswith("-") and len(argument) > 1:
            name = argument.partition("=")[0]
            choices = suggestion(name, [f"--{flag}" for flag in (*known, "flagfile")])
            raise UsageError(f"There is no flag {name}. {choices}")


def refuse_extra(arguments: Sequence[str], known: Iterable[str]) -> None:
    refuse_unknown(arguments, known)
    if arguments:
        raise UsageError(f"Unexpected argument {arguments[0]!r}. See --help.")


def describe(values: flags.FlagValues) -> str:
    """Returns a line of help for each flag."""
    lines = []
    for name in values:
        flag = values[name]
        unset = flag.default is None or flag.default is False or flag.default == []
        text = flag.help.partition(";\n")[0] + ("" if unset else f" Default: {flag.default}.")
        label = f"  --{name}{'' if flag.boolean else '='}".ljust(21)
        lines.append(
            textwrap.fill(text, 100, initial_indent=f"{label} ", subsequent_indent=" " * 22)
        )
    return "\n".join(
        [*lines, "  --flagfile=         A file with one flag a line. Later flags win."]
    )
