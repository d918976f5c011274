"""Step time, time to the first step and peak memory, beside Model Garden and hand-written loops."""

import argparse
import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.measuring import machine, ratio, spread

Key = tuple[str, int, str]
EVERYONE = ("default", "graph", "default+xla", "tuned", "chain", "garden")
CASES = {
    ("small", 4): (*EVERYONE, "alone"),
    ("small", 64): EVERYONE,
    ("small", 640): ("default",),
    ("unequal", 4): ("default", "tuned", "chain"),
    ("large", 4): (*EVERYONE, "alone"),
    ("large", 64): ("default", "garden"),
    ("large", 640): ("default",),
}
SKIPPED = (
    "At 640 tasks the chain, Model Garden and the graph engine are skipped: each traces every task "
    "before its first step, which takes many minutes."
)
# (figure, ours, theirs, the most that the ratio should be)
TARGETS: list[tuple[str, Key, Key, float]] = [
    *(("step", ("small", 4, "default"), ("small", 4, peer), 0.8) for peer in ("chain", "garden")),
    *(("step", ("small", 4, "tuned"), ("small", 4, peer), 0.5) for peer in ("chain", "garden")),
    *(
        ("step", ("small", 64, engine), theirs, most)
        for engine in ("default", "graph")
        for theirs, most in ((("small", 64, "garden"), 0.1), (("small", 4, "default"), 1.3))
    ),
    ("step", ("small", 4, "default"), ("small", 4, "alone"), 1.5),
    ("step", ("small", 640, "default"), ("small", 4, "default"), 1.5),
    ("step", ("large", 4, "default"), ("large", 4, "alone"), 1.15),
    ("step", ("large", 4, "tuned"), ("large", 4, "alone"), 0.9),
    ("step", ("unequal", 4, "tuned"), ("unequal", 4, "chain"), 0.65),
    ("first", ("small", 64, "default"), ("small", 64, "garden"), 0.05),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="2", help="a count, or a list such as GPU:0,GPU:1")
    parser.add_argument("--peer_python", default=".venv-peer/bin/python", help="has Model Garden")
    parser.add_argument("--cases", default="", help="for example small:4,large:4; default: all")
    parser.add_argument("--contenders", default="", help="for example default,chain; default: all")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument("--starts", type=int, default=3, help="fresh starts of each 4-task case")
    parser.add_argument("--plot", type=Path, help="where to save step time against task count")
    options = parser.parse_args()
    keys = [
        (model, tasks, name)
        for (model, tasks), names in CASES.items()
        for name in names
        if (not options.cases or f"{model}:{tasks}" in options.cases.split(","))
        and (not options.contenders or name in options.contenders.split(","))
    ]
    if not os.path.exists(options.peer_python):
        print(f"Model Garden is skipped: there is no {options.peer_python}. `make bench` makes it.")
        keys = [key for key in keys if key[2] != "garden"]
    print(f"{machine()}. Median (least to most).\n{SKIPPED}")
    figures: dict[Key, dict[str, list[Any]]] = {k: collections.defaultdict(list) for k in keys}
    for model in dict.fromkeys(key[0] for key in keys):
        group = [key for key in keys if key[0] == model]
        for _ in range(options.starts - 1):
            _measure([key for key in group if key[1] == 4], 1, options, figures, keep_steps=False)
        _measure(group, options.rounds, options, figures, keep_steps=True)
        _report({key: figures[key] for key in group})
        sys.stdout.flush()
        if options.plot and model == "small":
            _plot(figures, options.plot)


def _measure(keys: list[Key], rounds: int, options: Any, figures: Any, keep_steps: bool) -> None:
    """Starts the contenders one by one, and then gives them turns of about half a second."""
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "TF_USE_LEGACY_KERAS": "0"}
    with contextlib.ExitStack() as stack:
        turns = {}
        for key in keys:
            print("starting", *key, file=sys.stderr, flush=True)
            python = options.peer_python if key[2] == "garden" else sys.executable
            arguments = [key[2], key[0], str(key[1]), options.devices]
            process = subprocess.Popen(
                [python, "-m", "benchmarks.contender_process", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=environment,
            )
            stack.enter_context(process)
            for figure, value in _ask(process, None).items():
                figures[key][figure].append(value)
            turns[key] = process, max(round(0.5 / _ask(process, 20)["step"], -2), 50)
        for _ in range(rounds):
            for key, (process, steps) in turns.items():
                answer = _ask(process, int(steps))
                figures[key]["step"] += [answer["step"]] * keep_steps
        for key, (process, _) in turns.items():
            figures[key]["memory"].append(_ask(process, 1)["memory"])


def _ask(process: Any, steps: int | None) -> dict[str, Any]:
    if steps:
        print(steps, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"{process.args} failed.")
    return dict(json.loads(line))


def _report(figures: dict[Key, dict[str, list[Any]]]) -> None:
    print(
        "\n| Model | Tasks | Contender | Step, µs | First step, s | Peak memory, MB |\n"
        + "|---" * 6
        + "|"
    )
    for (model, tasks, name), found in figures.items():
        cells = (
            spread(found["step"], 1e6),
            spread(found["first"], digits=1),
            spread(found["memory"]),
        )
        print(f"| {model} | {tasks} | {name} | {' | '.join(cells)} |")
    print("\n| Figure | Ours | Against | Ratio | Target |\n" + "|---" * 5 + "|")
    for figure, ours, theirs, most in TARGETS:
        if ours in figures and theirs in figures:
            value = ratio(figures[ours][figure], figures[theirs][figure])
            names = " | ".join(" ".join(map(str, key)) for key in (ours, theirs))
            verdict = "" if value <= most else ", missed"
            print(f"| {figure} | {names} | {value:.3f} | {most}{verdict} |")
    for key in (key for key in figures if key[1] == 640):
        sizes = figures[key]["memory_by_tasks"][0]
        print(f"\n{key}: MB by tasks run:", {tasks: round(size) for tasks, size in sizes.items()})


def _plot(figures: dict[Key, dict[str, list[Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name in EVERYONE:
        keys = [key for key in figures if key[0] == "small" and key[2] == name]
        times = [statistics.median(figures[key]["step"]) * 1e6 for key in keys]
        axes.loglog(
            [key[1] for key in keys],
            times,
            "o--" if name in ("chain", "garden") else "o-",
            label=name,
        )
    axes.set(xlabel="tasks", ylabel="µs per step", title="Small model")
    axes.set_xticks([4, 64, 640], ["4", "64", "640"])
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
