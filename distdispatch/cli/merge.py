"""`distdispatch merge`: fuses weights files into one."""

import dataclasses
import json
import re
import sys
from collections.abc import Sequence

from absl import flags
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from distdispatch.cli import parsing, startup
from distdispatch.cli.errors import UsageError
from distdispatch.cli.tables import print_table
from distdispatch.text import printable
from distdispatch.weights.conflicts import ON_CONFLICT, FuseReport
from distdispatch.weights.merging.merge import merge
from distdispatch.weights.merging.output import Output
from distdispatch.weights.source import Source

USAGE = "distdispatch merge SOURCE... --output=PATH [flags]"
_PER_SOURCE = {
    "include": "[N:]GLOB. Take only these tensors, from source N or from all. Repeatable.",
    "exclude": "[N:]GLOB. Leave these tensors out. Repeatable.",
    "rename": "[N:]OLD=NEW. Rename a tensor, or the leading parts of names. Repeatable.",
    "prefix": "[N:]TEXT. Put this in front of every name.",
    "weight": "[N:]NUMBER. The source's weight under --on_conflict=mean.",
}


def define_flags(values: flags.FlagValues) -> None:
    meaning = "A TensorFlow checkpoint prefix, or a .npz, .safetensors or .weights.h5 file."
    flags.DEFINE_string("output", None, meaning, flag_values=values)
    for name, meaning in _PER_SOURCE.items():
        flags.DEFINE_multi_string(name, [], meaning, flag_values=values)
    flags.DEFINE_enum(
        "on_conflict", "last", ON_CONFLICT, "For a name in several sources.", flag_values=values
    )
    flags.DEFINE_bool("optimizer_state", False, "Take optimizer state too.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "Replace an existing output.", flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Show the result, and write nothing.", flag_values=values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    paths = parsing.parse_known(values, arguments)
    parsing.refuse_unknown(paths, values)
    if not paths or not (values.output or values.dry_run):
        raise UsageError(f"Give the sources and --output. Usage: {USAGE}")
    sources = [_source(values, paths, number) for number in range(1, len(paths) + 1)]
    for path in paths:
        startup.prepare_to_read(path, values.verbose)
    output = values.output or "merged"
    if Output(output).is_checkpoint and not values.dry_run:
        startup.load_tensorflow(values.verbose)
    columns = "Merging", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    is_silent = values.dry_run or not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=is_silent) as bar:
        task = bar.add_task("")
        try:
            report = merge(
                sources,
                output,
                on_conflict=values.on_conflict,
                overwrite=values.overwrite or not values.output,
                dry_run=values.dry_run,
                on_progress=lambda done, total: bar.update(task, completed=done, total=total),
            )
        except FileExistsError as error:
            raise FileExistsError(str(error).replace("set overwrite", "pass --overwrite")) from None
    if values.json:
        print(json.dumps(dataclasses.asdict(report)))
        return
    _print_origins(report)
    count = f"{len(report.origin):,} tensors"
    print(
        f"Dry run: {count}, nothing written."
        if values.dry_run
        else f"Wrote {count} to {printable(output)}."
    )


def _source(values: flags.FlagValues, paths: Sequence[str], number: int) -> Source:
    given = {
        name: _for_source(name, getattr(values, name), number, len(paths)) for name in _PER_SOURCE
    }
    if wrong := [text for text in given["rename"] if "=" not in text]:
        raise UsageError(f"--rename={wrong[0]} needs the form OLD=NEW.")
    try:
        return Source(
            paths[number - 1],
            include=given["include"],
            exclude=given["exclude"],
            rename=dict(text.split("=", 1) for text in given["rename"]),
            prefix=["", *given["prefix"]][-1],
            weight=float(["1", *given["weight"]][-1]),
            optimizer_state=values.optimizer_state,
        )
    except ValueError as error:
        raise UsageError(f"--weight is wrong: {error}") from None


def _for_source(flag: str, texts: Sequence[str], number: int, count: int) -> list[str]:
    found = []
    for text in texts:
        numbered = re.fullmatch(r"(\d+):(.*)", text, re.DOTALL)
        if numbered and not 1 <= int(numbered[1]) <= count:
            raise UsageError(
                f"--{flag}={text} names source {numbered[1]}, and they go from 1 to {count}."
            )
        if not numbered or int(numbered[1]) == number:
            found.append(numbered[2] if numbered else text)
    return found


def _print_origins(report: FuseReport) -> None:
    remarks = {"overrides": set(report.overridden), "by structure": set(report.by_structure)}
    origins = {**report.origin, **dict.fromkeys(report.averaged, "(mean)")}
    rows = [
        (name, origin, ", ".join(remark for remark, names in remarks.items() if name in names))
        for name, origin in origins.items()
    ]
    print_table(["tensor", "from", ""], rows, [])
