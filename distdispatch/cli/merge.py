"""`distdispatch merge`: fuses weights files into one."""

import collections
import dataclasses
import json
import re
import sys
from collections.abc import Sequence

from absl import flags
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from distdispatch import fusing
from distdispatch.cli import parsing, startup
from distdispatch.cli.errors import UsageError
from distdispatch.cli.tables import print_table
from distdispatch.text import printable, suggestion
from distdispatch.weights.conflicts import METHODS, ON_CONFLICT, OnConflict, checked_sources
from distdispatch.weights.merging.merge import merge
from distdispatch.weights.merging.output import Output
from distdispatch.weights.report import FuseReport
from distdispatch.weights.source import LAYOUTS, Source

USAGE = "distdispatch merge SOURCE... --output=PATH [flags]"
_PER_SOURCE = {
    "include": "[N:]GLOB. Take only these tensors, from source N or from all. Repeatable.",
    "exclude": "[N:]GLOB. Leave these tensors out. Repeatable.",
    "rename": "[N:]OLD=NEW. Rename a tensor, or the leading parts of names. Repeatable.",
    "prefix": "[N:]TEXT. Put this in front of every name.",
    "weight": "[N:]NUMBER. The source's weight in a mean, or in a method with a base.",
    "layout": "[N:]torch. Turn the dots in PyTorch's names into slashes.",
    "lora_scale": "[N:]NUMBER. Alpha over rank of LoRA adapters, where a file does not record it.",
}
# The settings of each method: those that it needs, and those that it may have.
_SETTINGS = {
    "task_arithmetic": (["base"], ["scale"]),
    "ties": (["base", "density"], ["scale"]),
    "dare": (["base", "density"], ["scale", "seed", "elect"]),
    "slerp": (["t"], []),
}


def define_flags(values: flags.FlagValues) -> None:
    meaning = "A TensorFlow checkpoint prefix, or a .npz, .safetensors or .weights.h5 file."
    flags.DEFINE_string("output", None, meaning, flag_values=values)
    for name, meaning in _PER_SOURCE.items():
        flags.DEFINE_multi_string(name, [], meaning, flag_values=values)
    rules = (*ON_CONFLICT, *METHODS)
    flags.DEFINE_enum(
        "on_conflict", "last", rules, "For a name in several sources.", flag_values=values
    )
    meaning = "The weights that the sources were tuned from. 0: before a value applies it to them."
    flags.DEFINE_string("base", None, meaning, flag_values=values)
    flags.DEFINE_float("density", None, "The share of each change to keep.", flag_values=values)
    flags.DEFINE_float("scale", None, "Multiplies the change; 1 by default.", flag_values=values)
    flags.DEFINE_float("t", None, "How far slerp goes, from 0 to 1.", flag_values=values)
    flags.DEFINE_integer("seed", None, "For the draws of dare; 0 by default.", flag_values=values)
    flags.DEFINE_bool("elect", None, "Let dare elect a sign, as ties does.", flag_values=values)
    flags.DEFINE_bool("optimizer_state", False, "Take optimizer state too.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "Replace an existing output.", flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Show the result, and write nothing.", flag_values=values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    meaning = "Show a row for each tensor, and TensorFlow's own log lines."
    flags.DEFINE_bool("verbose", False, meaning, flag_values=values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    paths = parsing.parse_known(values, arguments)
    parsing.refuse_unknown(paths, values)
    if not paths or not (values.output or values.dry_run):
        raise UsageError(f"Give the sources and --output. Usage: {USAGE}")
    sources = [_source(values, paths, number) for number in range(1, len(paths) + 1)]
    on_conflict = _on_conflict(values, paths, sources)
    for path in [*paths, values.base] if values.base else paths:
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
                on_conflict=on_conflict,
                overwrite=values.overwrite or not values.output,
                dry_run=values.dry_run,
                on_progress=lambda done, total: bar.update(task, completed=done, total=total),
            )
        except FileExistsError as error:
            raise FileExistsError(str(error).replace("set overwrite", "pass --overwrite")) from None
    if values.json:
        print(json.dumps(dataclasses.asdict(report)))
        return
    origins = _origins(report, values.on_conflict)
    if values.dry_run or values.verbose:
        _print_tensors(origins, report)
    else:
        print_table(["from", "tensors"], collections.Counter(origins.values()).items(), [1])
    count = f"{len(report.origin):,} tensors"
    if report.overridden:
        print(f"Of the {count}, {len(report.overridden):,} override those of another source.")
    print(
        f"Dry run: {count}, nothing written."
        if values.dry_run
        else f"Wrote {count} to {printable(output)}."
    )


def _on_conflict(
    values: flags.FlagValues, paths: Sequence[str], sources: list[Source]
) -> OnConflict:
    on_conflict = name = values.on_conflict
    needed, optional = _SETTINGS.get(name, ([], []))
    known = {flag for kinds in _SETTINGS.values() for some in kinds for flag in some}
    settings = {
        flag: values[flag].value for flag in sorted(known) if values[flag].value is not None
    }
    if missing := [flag for flag in needed if flag not in settings]:
        raise UsageError(f"--on_conflict={name} needs --{' and --'.join(missing)}.")
    if extra := [flag for flag in settings if flag not in (*needed, *optional)]:
        raise UsageError(f"--on_conflict={name} takes no --{extra[0]}.")
    if "base" in settings:
        settings["base"] = _source(values, paths, 0)
    try:
        if name in METHODS:
            on_conflict = getattr(fusing, name)(**settings)
        checked_sources(sources, on_conflict)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return on_conflict


def _source(values: flags.FlagValues, paths: Sequence[str], number: int) -> Source:
    """Source 0 is the base."""
    given = {name: _for_source(values, name, number, len(paths)) for name in _PER_SOURCE}
    if wrong := [text for text in given["rename"] if "=" not in text]:
        raise UsageError(f"--rename={wrong[0]} needs the form OLD=NEW.")
    if wrong := [text for text in given["layout"] if text not in LAYOUTS]:
        raise UsageError(f"There is no --layout={wrong[0]}. {suggestion(wrong[0], LAYOUTS)}")
    last = {name: texts[-1] for name, texts in given.items() if texts}
    source = Source(
        paths[number - 1] if number else values.base,
        include=given["include"],
        exclude=given["exclude"],
        rename=dict(text.split("=", 1) for text in given["rename"]),
        prefix=last.get("prefix", ""),
        optimizer_state=values.optimizer_state,
        layout=last.get("layout"),
    )
    try:
        source = dataclasses.replace(source, weight=float(last.get("weight", 1)))
    except ValueError as error:
        raise UsageError(f"--weight is wrong: {error}") from None
    try:
        scale = float(last["lora_scale"]) if "lora_scale" in last else None
        return dataclasses.replace(source, lora_scale=scale)
    except ValueError as error:
        raise UsageError(f"--lora_scale is wrong: {error}") from None


def _for_source(values: flags.FlagValues, flag: str, number: int, count: int) -> list[str]:
    found, first = [], 0 if values.base else 1
    for text in getattr(values, flag):
        numbered = re.fullmatch(r"(\d+):(.*)", text, re.DOTALL)
        if numbered and not first <= int(numbered[1]) <= count:
            raise UsageError(
                f"--{flag}={text} names source {numbered[1]}, and they go from {first} to {count}."
            )
        if numbered and int(numbered[1]) == number:
            found.append(numbered[2])
        elif not numbered and (number or flag != "weight"):
            found.append(text)
    return found


def _origins(report: FuseReport, method: str) -> dict[str, str]:
    origins = report.origin | dict.fromkeys(report.averaged, "(mean)")
    return origins | dict.fromkeys(report.combined, f"({method})")


def _print_tensors(origins: dict[str, str], report: FuseReport) -> None:
    remarks = {"overrides": set(report.overridden), "by structure": set(report.by_structure)}
    rows = [
        (name, origin, ", ".join(remark for remark, names in remarks.items() if name in names))
        for name, origin in origins.items()
    ]
    print_table(["tensor", "from", ""], rows, [])
