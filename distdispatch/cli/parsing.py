"""absl flags, with one-line errors and a help page per command."""

import fractions
import re
import textwrap
from collections.abc import Iterable, Sequence

from absl import flags

from distdispatch.cli.errors import UsageError
from distdispatch.text import suggestion

# Not 10.000, which is ten thousand in much of the world.
_DECIMAL = re.compile(r"[+-]?\d+(\.0|(\.\d*)?[eE][+-]?\d{1,2})")


class _WholeNumber(flags.IntegerParser):
    """Also reads 1e4 and 10000.0."""

    def convert(self, argument: int | str) -> int:
        try:
            return int(super().convert(argument))
        except ValueError:
            text = str(argument).strip()
        if _DECIMAL.fullmatch(text) and (number := fractions.Fraction(text)).denominator == 1:
            return int(number)
        raise ValueError("give a whole number, such as 10000 or 1e4")


class _Number(flags.FloatParser):
    def convert(self, argument: float | str) -> float:
        try:
            return float(argument)
        except ValueError:
            raise ValueError("give a number, such as 0.5 or 1e-3") from None


def parse_known(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Sets the flags that `values` defines, and returns the other arguments."""
    for flag in map(values.__getitem__, values):
        if type(flag.parser) is flags.IntegerParser:
            flag.parser = _WholeNumber(flag.parser.lower_bound, flag.parser.upper_bound)
        elif type(flag.parser) is flags.FloatParser:
            flag.parser = _Number(flag.parser.lower_bound, flag.parser.upper_bound)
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
