"""This checkout beside another, such as the last release. Their processes take turns."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measuring import machine, spread

Figures = list[list[float]]  # The other checkout's, then this one's.


@contextlib.contextmanager
def _started(folder: Path, module: str, *arguments: str) -> Iterator[Any]:
    """Gives a function that sends the process a line, if any, and returns its next answer."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(folder), "TF_CPP_MIN_LOG_LEVEL": "3"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:

        def ask(line: object = None) -> dict[str, float]:
            assert process.stdout
            if line is not None:
                print(line, file=process.stdin, flush=True)
            return dict(json.loads(process.stdout.readline()))

        yield ask


def _in_turns(
    folders: Sequence[Path],
    command: Sequence[str],
    line: object,
    key: str,
    warm_up: int,
    rounds: int,
) -> Figures:
    with contextlib.ExitStack() as stack:
        asks = []
        for folder in folders:
            asks.append(stack.enter_context(_started(folder, *command)))
            asks[-1]()
        turns = [[ask(line)[key] for ask in asks] for _ in range(warm_up + rounds)]
    return list(map(list, zip(*turns[warm_up:], strict=True)))


def _starts(folders: Sequence[Path], command: Sequence[str], key: str, rounds: int) -> Figures:
    found: Figures = [[] for _ in folders]
    for _ in range(rounds):
        for folder, figures in zip(folders, found, strict=True):
            with _started(folder, *command) as ask:
                figures.append(ask()[key])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, required=True, help="the other checkout")
    parser.add_argument("--data_dir", type=Path, required=True, help="as for the text recipe")
    parser.add_argument("--only", action="append", help="a row's name")
    options = parser.parse_args()
    both = [options.other.resolve(), Path(__file__).parents[1]]

    def dense(model: str, steps: int) -> Figures:
        command = ["contender_process", "default", model, "4", "2"]
        return _in_turns(both, command, steps, "step", warm_up=1, rounds=80)

    def text(devices: int) -> list[str]:
        return ["text_contenders", "default", str(devices), str(options.data_dir.resolve()), ""]

    rows = {
        "small": lambda: dense("small", 100),
        "large": lambda: dense("large", 10),
        "minilm": lambda: _in_turns(both, text(2), "", "seconds", warm_up=5, rounds=24),
        "start": lambda: _starts(both, ["startup_process", "ours", "8", "1"], "first_1", 5),
        "minilm_start": lambda: _starts(both, text(8), "seconds", 3),
    }
    print(f"{machine()}\n\n| Figure | Other, ms | This, ms | Median ratio |\n|---|---|---|---|")
    for name in options.only or rows:
        other, this = rows[name]()
        ratio = statistics.median(ours / theirs for ours, theirs in zip(this, other, strict=True))
        print(
            f"| {name} | {spread(other, 1e3, 2)} | {spread(this, 1e3, 2)} | {ratio:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
