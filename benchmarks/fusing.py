"""Merging files of 500 MB: beside Savers, by TIES beside mergekit, and folding in an adapter."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.measuring import machine, ratio, spread

WORKER = "benchmarks.fusing_process"
SOURCE_MEGABYTES = 500
# For each kind of case, the task that writes its sources, and the ways to compare.
KINDS = {
    "plain": ("checkpoints", ["savers", "merge"]),
    "ties": ("fine_tunes", ["ties"]),
    "adapter": ("adapter", ["copy", "fold"]),
}


def work(task: str, folder: str, tensors: int, python: str = sys.executable) -> list[float]:
    """Each task gets a new process. It would inherit this one's peak memory, which stays small."""
    command = [python, "-m", WORKER, task, folder, str(tensors), str(SOURCE_MEGABYTES)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{task} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(pythons: Mapping[str, str], folder: str, tensors: int, rounds: int) -> None:
    """Prints a row for each way. They take turns, and ratios are against the first."""
    found: dict[str, list[list[float]]] = {way: [] for way in pythons}
    for _ in range(rounds):
        for way, python in pythons.items():
            shutil.rmtree(output := Path(folder, way), ignore_errors=True)
            output.mkdir()
            found[way].append(work(way, folder, tensors, python))
    first = [seconds for seconds, _ in next(iter(found.values()))]
    for way, results in found.items():
        times, memory = zip(*results, strict=True)
        print(
            f"| {tensors} | {SOURCE_MEGABYTES / tensors:g} | {way} | {spread(times, digits=1)} | "
            f"{ratio(times, first):.2f} | {max(memory):,.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = "plain:20,plain:200,ties:20,adapter:20"
    parser.add_argument("--cases", default=cases, help="KIND:TENSORS,...")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mergekit", default=".venv-mergekit/bin/python", help="has mergekit")
    flags = parser.parse_args()
    print(f"{machine()}\n\n| Tensors | Largest, MB | Way | Seconds | Ratio | Memory, MB |")
    print("|---" * 6 + "|")
    for kind, count in (case.split(":") for case in flags.cases.split(",")):
        prepare, ways = KINDS[kind]
        pythons = dict.fromkeys(ways, sys.executable)
        if kind == "ties" and shutil.which(flags.mergekit):
            pythons = {"mergekit": flags.mergekit, **pythons}
        with tempfile.TemporaryDirectory() as folder:
            work(prepare, folder, int(count))
            compare(pythons, folder, int(count), flags.rounds)
            if "mergekit" in pythons:
                differing, total = work("difference", folder, int(count))
                print(f"\n{differing:,} of {total:,} values differ from mergekit's by over 1e-6.")
            elif kind == "ties":
                print("\nGive --mergekit=PYTHON to compare TIES with mergekit.")


if __name__ == "__main__":
    main()
