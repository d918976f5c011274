"""The `text` recipe's step, start-up, memory and saving, beside a hand-written loop and fit."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys

from benchmarks.measuring import machine, ratio, spread

ENTRIES = 3
SAVE_EVERY = 8
BASE = "hand-written"


class Contender:
    """A process that has made its first step. `times` has the seconds that each step took."""

    def __init__(self, name: str, devices: int, options: argparse.Namespace) -> None:
        arguments = [name, str(devices), options.data_dir, options.encoder]
        command = [sys.executable, "-m", "benchmarks.text_contenders", *arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.times: list[float] = []
        self._read()

    def step(self, count: int = 1) -> None:
        assert self._process.stdin
        for _ in range(count):
            self._process.stdin.write(b"\n")
            self._process.stdin.flush()
            self._read()

    def close(self) -> None:
        self._process.communicate()

    def _read(self) -> None:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"A contender ended with status {self._process.wait()}.")
        found = json.loads(line)
        self.times.append(found["seconds"])
        self.memory: float = found["memory"]


def steps(options: argparse.Namespace) -> None:
    """The contenders take turns step by step, and `fit` has one whenever the entry is `intent`."""
    with contextlib.ExitStack() as stack:
        everyone = {}
        for name in (BASE, *options.contenders.split(",")):
            everyone[name] = Contender(name, options.devices, options)
            stack.callback(everyone[name].close)
            everyone[name].step(1 if name == "fit" else 2 * ENTRIES - 1)
        for step in range(ENTRIES * options.rounds):
            for name, contender in everyone.items():
                contender.step(name != "fit" or step % ENTRIES == 0)
    base = everyone[BASE]
    print(f"| {options.devices} devices | Start, s | Step, ms | Ratio | Peak MB | Ratio |")
    print("|---" * 6 + "|")
    for name, contender in everyone.items():
        entries = 1 if name == "fit" else ENTRIES
        times = contender.times[2 * entries :]
        theirs = base.times[2 * ENTRIES :: ENTRIES // entries]
        ratios = [ours / other for ours, other in zip(times, theirs, strict=True)]
        cells = [
            f"{sum(contender.times[:entries]):.0f}",
            spread(times, 1e3),
            spread(ratios, digits=2),
            f"{contender.memory:,.0f}",
            f"{contender.memory / base.memory:.2f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def start(options: argparse.Namespace) -> None:
    print("| 8 devices | Until each entry has stepped, s | Ratio | Peak MB | Ratio |")
    print("|---" * 5 + "|")
    everyone = {}
    for name in (BASE, "default"):
        with contextlib.closing(Contender(name, 8, options)) as contender:
            contender.step(ENTRIES - 1)
        everyone[name] = contender
        base, total = everyone[BASE], sum(contender.times)
        cells = [
            f"{total:.0f} ({' + '.join(f'{time:.0f}' for time in contender.times)})",
            f"{total / sum(base.times):.2f}",
            f"{contender.memory:,.0f}",
            f"{contender.memory / base.memory:.2f}",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def checkpoints(options: argparse.Namespace) -> None:
    """A checkpoint follows its step's callbacks, so its time falls to the steps after it."""
    with contextlib.closing(Contender("saving", options.devices, options)) as contender:
        contender.step(4 * SAVE_EVERY - 1)
    quiet = statistics.median(contender.times[2:SAVE_EVERY])
    after = [contender.times[at : at + SAVE_EVERY] for at in range(0, 4 * SAVE_EVERY, SAVE_EVERY)]
    figures = {
        "in the next step": [ratio(times[:1], [quiet]) - 1 for times in after[1:]],
        "until the next one": [sum(times) / quiet - SAVE_EVERY for times in after[1:]],
    }
    print(f"| Lost to a checkpoint | In steps of {quiet * 1e3:.0f} ms |\n|---|---|")
    for name, values in figures.items():
        print(f"| {name} | {spread(values, digits=1)} |")
    print(f"\nPeak memory with checkpoints: {contender.memory:,.0f} MB.", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (steps, checkpoints, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="as for the recipe")
    parser.add_argument("--encoder", default="", help="as for the recipe")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=6, help="timed steps of each entry")
    parser.add_argument("--contenders", default="fit,default,tuned")
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    print(f"{machine()}. Median (least to most).")
    for name in options.only or parts:
        print(flush=True)
        parts[name](options)


if __name__ == "__main__":
    main()
