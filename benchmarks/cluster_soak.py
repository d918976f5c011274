"""Two workers for 20,000 steps: their threads, descriptors and memory, and a run through a kill.

Name any of py_function, graph and killed to run only those parts.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

import distdispatch as dd
from benchmarks.measuring import machine
from distdispatch import run_format

if TYPE_CHECKING:
    import tensorflow as tf

STEPS = 20_000
MARKS = (1_000, 5_000, 10_000, STEPS)
KILL_AFTER = 7_000
MOST_NEW_THREADS = 50  # A leak of threads can take the machine down, so it ends the run.


def usage_at_marks(
    strategy: "tf.distribute.Strategy", engine: str, directory: str
) -> list[tuple[int, int, float]]:
    """Returns this worker's threads, descriptors and megabytes at each mark."""
    import keras

    from benchmarks.workloads import Workload

    workload, process = Workload(depth=1, width=8, batch=8), psutil.Process()
    with strategy.scope():
        models, optimizer = workload.models(keras, 2), keras.optimizers.Adam()
        for model in models:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(optimizer, loss, metrics=["accuracy"])
    entries = {str(task): model for task, model in enumerate(models)}
    data = {name: workload.dataset(int(name)) for name in entries}
    threads, rows = [], []

    def measure(report: dd.Report) -> None:
        threads.append(process.num_threads())
        if threads[-1] > threads[0] + MOST_NEW_THREADS:
            raise RuntimeError(f"{threads[0]} threads became {threads[-1]} by step {report.step}.")
        if report.step in MARKS:
            rows.append((threads[-1], process.num_fds(), process.memory_info().rss / 2**20))

    trainer = dd.Trainer(entries, data, engine=engine, directory=directory)
    trainer.train(STEPS, callbacks=[measure], progress=False)
    return rows


def soak(engine: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        task = functools.partial(usage_at_marks, engine=engine, directory=directory)
        workers = dd.testing.run_workers(task, timeout=1800)
    print(f"\n{engine}, the chief and the other worker:\n")
    print("| Step | Threads | Descriptors | Memory, MB |\n|---|---|---|---|")
    for mark, *rows in zip(MARKS, *workers, strict=True):
        cells = (", ".join(f"{value:.0f}" for value in pair) for pair in zip(*rows, strict=True))
        print(f"| {mark:,} | {' | '.join(cells)} |")


def digits(directory: Path, flag: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "distdispatch", "run", "digits", f"--steps={STEPS}", "--json"]
    return subprocess.Popen([*command, f"--run_dir={directory}", flag], stdout=subprocess.PIPE)


def saved_step(directory: Path) -> int:
    return max(map(run_format.step_of, run_format.list_checkpoints(directory)), default=0)


def saved_bytes(directory: Path) -> list[bytes]:
    checkpoint = run_format.Checkpoint(run_format.list_checkpoints(directory)[0])
    return [checkpoint.array(i).tobytes() for i in range(len(checkpoint.manifest["variables"]))]


def through_a_kill() -> None:
    with tempfile.TemporaryDirectory() as name:
        killed, unbroken = Path(name, "killed"), Path(name, "unbroken")
        with digits(killed, "--local_workers=2") as launcher:
            while saved_step(killed) < KILL_AFTER:
                if launcher.poll() is not None:
                    raise RuntimeError("The run ended before a worker was killed.")
                time.sleep(0.5)
            psutil.Process(launcher.pid).children()[-1].kill()
            result = json.loads(launcher.communicate()[0])
        print(f"\ndigits, with a worker killed after step {KILL_AFTER:,}:")
        print(f"status {launcher.returncode}, step {result['step']:,}", flush=True)
        digits(unbroken, "--devices=2").communicate()
        same = saved_bytes(killed) == saved_bytes(unbroken)
        print(f"Equal, bit for bit, to an unbroken run on two local devices: {same}")


def main() -> None:
    print(machine())
    for part in sys.argv[1:] or ("py_function", "graph", "killed"):
        if part == "killed":
            through_a_kill()
        else:
            soak(part)


if __name__ == "__main__":
    main()
