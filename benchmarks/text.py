"""The `text` recipe's step, start-up, memory and saving, beside a hand-written loop and fit."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys

from benchmarks.measuring import machine, spread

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
    """A checkpoint slows the steps just after it, and the steps after those are the yardstick."""
    with contextlib.closing(Contender("saving", options.devices, options)) as contender:
        contender.step((options.rounds + 1) * SAVE_EVERY - 1)
    half, waited, lost = SAVE_EVERY // 2, [], []
    for at in range(SAVE_EVERY, len(contender.times), SAVE_EVERY):
        times = contender.times[at : at + SAVE_EVERY]
        quiet = statistics.median(times[half:])
        waited.append(times[0] / quiet - 1)
        lost.append(sum(times[:half]) / quiet - half)
    step = statistics.median(contender.times)
    print(f"| Lost to a checkpoint | In steps of {step * 1e3:.0f} ms |\n|---|---|")
    for name, values in {"in the next step": waited, f"in the next {half}": lost}.items():
        print(f"| {name} | {spread(values, digits=1)} |")
    print(f"\nPeak memory with checkpoints: {contender.memory:,.0f} MB.", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (steps, checkpoints, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="as for the recipe")
    parser.add_argument("--encoder", default="", help="as for the recipe")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=6, help="timed steps of each entry, or saves")
    parser.add_argument("--contenders", default="fit,default,tuned")
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    print(f"{machine()}. Median (least to most).")
    for name in options.only or parts:
        print(flush=True)
        parts[name](options)


if __name__ == "__main__":
    main()
