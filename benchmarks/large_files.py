"""A job file's time and memory at up to a million rows. The encoder is tiny, to show the rest."""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import machine
from tests.tiny_job import write_job
from tests.tiny_text import PIECES

_SIZES = (1_000, 100_000, 1_000_000)  # The first shows what does not depend on the rows.
_COMMANDS = {
    "run": ["run", "job.toml", "--run_dir=run", "--steps=1"],
    "predict": ["predict", "run", "tickets.csv", "--output=answers.csv"],
}


def cost(arguments: list[str], folder: str) -> tuple[float, float]:
    """Returns a command's seconds and its peak megabytes."""
    began, command = time.perf_counter(), [sys.executable, "-m", "distdispatch", *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def main() -> None:
    rng = random.Random(0)
    print(f"{machine()}\n\n| Rows | run, s | run, MB | predict, s | predict, MB |\n{'|---' * 5}|")
    for size in _SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), ["intent"])
            job = Path(folder, "job.toml")
            job.write_text(job.read_text().replace("batch_size = 8", "batch_size = 256"))
            with open(Path(folder, "tickets.csv"), "w", newline="") as file:
                texts = (
                    " ".join(rng.choices(PIECES[9:], k=rng.randint(6, 18))) for _ in range(size)
                )
                rows = ([text, f"label {rng.randrange(77)}"] for text in texts)
                csv.writer(file).writerow(["text", "category"])
                csv.writer(file).writerows(rows)
            figures = [figure for command in _COMMANDS.values() for figure in cost(command, folder)]
        print(f"| {size:,} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
