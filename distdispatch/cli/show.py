"""`distdispatch show`: where runs stand, as tables, JSON or a picture. It loads no TensorFlow."""

import dataclasses
import datetime
import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import flags

from distdispatch.cli import parsing
from distdispatch.cli.errors import UsageError, missing_path
from distdispatch.cli.tables import milliseconds, print_table
from distdispatch.text import for_json, listing, printable
from distdispatch.training.reporting import log
from distdispatch.training.reporting.standing import EntryStanding, Standing, is_run, read_standing

USAGE = "distdispatch show RUN... [flags]"
_PICTURES = (".png", ".svg", ".pdf")
_MOST_RUNS_DRAWN = 24
_MOST_PAIRS_LISTED = 3


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    meaning = "Draw the losses, the validation and the mix into this .png, .svg or .pdf file."
    flags.DEFINE_string("plot", None, meaning, flag_values=values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    given = parsing.parse_known(values, arguments)
    parsing.refuse_unknown(given, values)
    picture = None if values.plot is None else _picture_path(values.plot, len(given))
    if not given:
        raise UsageError(f"Name a run's directory. Usage: {USAGE}")
    directories = list(dict.fromkeys(map(_run_directory, given)))
    if picture:
        from distdispatch.training.reporting import curves, plot

        drawn = {str(directory): curves.Curves() for directory in directories}
        runs = [read_standing(d, drawn[str(d)].taking(log.read_lines(d))) for d in directories]
        plot.save(drawn, picture)
    else:
        runs = [read_standing(directory, log.read_lines(directory)) for directory in directories]
    if values.json:
        print(json.dumps({"runs": [for_json(dataclasses.asdict(run)) for run in runs]}))
    elif len(runs) == 1:
        _print_one(runs[0])
    else:
        _print_side_by_side(runs)


def _picture_path(text: str, runs: int) -> Path:
    path = Path(text).expanduser()
    if path.suffix.lower() not in _PICTURES:
        raise UsageError(f"--plot is {text!r}. Name a .png, .svg or .pdf file: --plot=run.png.")
    if not path.parent.is_dir():
        raise missing_path("folder", path.parent)
    if runs > _MOST_RUNS_DRAWN:
        raise UsageError(f"--plot draws up to {_MOST_RUNS_DRAWN} runs; got {runs}.")
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib. Install the extra: distdispatch[plot].")
    return path


def _run_directory(text: str) -> Path:
    path = Path(text).expanduser()
    if not path.exists():
        raise missing_path("run directory", path)
    if path.name == log.NAME and path.is_file():
        path = path.parent
    if is_run(path):
        return path
    around = [path.parent, *(sorted(path.iterdir()) if path.is_dir() else ())]
    runs = [str(near) for near in around if (near / log.NAME).is_file() and near != path]
    remedy = f"Did you mean {listing(runs)}?" if runs else "Name the --run_dir of a training run."
    raise UsageError(f"{text!r} is not the directory of a training run. {remedy}")


def _print_one(run: Standing) -> None:
    facts = ", ".join(f"{name} {text}" for name, text in _facts(run).items() if text)
    print(printable(f"{run.directory}: {facts}"))
    entries = run.entries.values()
    columns = {
        "entry": list(run.entries),
        "picks": [f"{entry.picks:,}" for entry in entries],
        "planned": [_number(entry.planned_share, ".1%") for entry in entries],
        "actual": [_number(entry.actual_share, ".1%") for entry in entries],
        "epochs": [_number(entry.epochs, ",.1f") for entry in entries],
        **{title: [milliseconds(e.seconds)[title] for e in entries] for title in milliseconds({})},
        "last loop": [_in_words(entry.metrics) for entry in entries],
        f"validation at {run.evaluation_step or 0:,}": [_in_words(e.evaluation) for e in entries],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    numbers = ("picks", "planned", "actual", "epochs", *milliseconds({}))
    numeric = [index for index, title in enumerate(columns) if title in numbers]
    if columns:
        print_table(list(columns), zip(*columns.values(), strict=True), numeric)
    pairs = sorted(
        (cosine, name, other)
        for name, others in run.cosines.items()
        for other, cosine in others.items()
        if cosine is not None and name < other
    )
    if pairs:
        lowest = (f"{a} and {b} {cosine:+.2f}" for cosine, a, b in pairs[:_MOST_PAIRS_LISTED])
        print(printable(f"Lowest cosines between gradients: {', '.join(lowest)}"))


def _print_side_by_side(runs: Sequence[Standing]) -> None:
    groups = [("", [_facts(run) for run in runs])]
    for name in dict.fromkeys(name for run in runs for name in run.entries):
        groups.append((name, [_figures(run.entries.get(name)) for run in runs]))
    rows = []
    for name, columns in groups:
        figures = dict.fromkeys(key for column in columns for key in column)
        known = [key for key in figures if any(column.get(key) for column in columns)]
        for place, key in enumerate(known):
            rows.append([name if place == 0 else "", key, *(c.get(key, "") for c in columns)])
    header = ["entry", "", *(printable(run.directory) for run in runs)]
    print_table(header, rows, range(2, len(header)))


def _facts(run: Standing) -> dict[str, str]:
    facts = {
        "step": f"{run.step:,}",
        "steps/s": _number(
            run.steps_per_second, ",.0f" if (run.steps_per_second or 0) > 99 else ".3g"
        ),
        "logged": f"{datetime.datetime.fromtimestamp(run.time):%Y-%m-%d %H:%M}" if run.time else "",
        "saved at": _number(run.saved_step, ","),
    }
    if run.best:
        facts["best step"] = f"{run.best['step']:,}"
        facts[f"best {run.best['monitor']}"] = _number(run.best["value"])
    return facts


def _figures(entry: EntryStanding | None) -> dict[str, str]:
    if entry is None:
        return {}
    return {
        "planned share": _number(entry.planned_share, ".1%"),
        "actual share": _number(entry.actual_share, ".1%"),
        "epochs": _number(entry.epochs, ",.1f"),
        **milliseconds(entry.seconds),
        **_scalars(entry.metrics),
        **{f"validation {name}": text for name, text in _scalars(entry.evaluation).items()},
    }


def _in_words(metrics: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {text}" for name, text in _scalars(metrics).items())


def _scalars(metrics: Mapping[str, object]) -> dict[str, str]:
    return {
        name: _number(value) or "not finite"
        for name, value in metrics.items()
        if value is None or isinstance(value, (int, float))
    }


def _number(value: float | None, form: str = ".4g") -> str:
    return "" if value is None else format(value, form)
