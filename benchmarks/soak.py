"""Memory, threads and traces over 50,000 steps with checkpoints, and how fast a run stops."""

import gc
import os
import signal
import tempfile
import time
from typing import Any

import keras
import psutil
import tensorflow as tf

import distdispatch as dd
from benchmarks.measuring import machine, seconds
from benchmarks.workloads import WORKLOADS

MARKS = (2_000, 10_000, 30_000, 50_000)


def make_trainer(engine: str, directory: str) -> dd.Trainer:
    workload = WORKLOADS["small"]
    with dd.mirrored_strategy(2).scope():
        models, optimizer = workload.models(keras, 4), keras.optimizers.Adam()
        for model in models:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(optimizer, loss, metrics=["accuracy"])
    entries = {str(task): model for task, model in enumerate(models)}
    data = {name: workload.dataset(int(name)) for name in entries}
    return dd.Trainer(entries, data, engine=engine, directory=directory)


def traces() -> int:
    gc.collect()
    kind = tf.types.experimental.ConcreteFunction
    return sum(issubclass(type(thing), kind) for thing in gc.get_objects())


def seconds_to_stop(trainer: dd.Trainer) -> float:
    sent: list[float] = []

    def interrupt(report: Any) -> None:
        if not sent:
            signal.setitimer(signal.ITIMER_REAL, 0.01)

    def send(number: int, frame: Any) -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGALRM, send)
    try:
        trainer.train(10**9, callbacks=[interrupt], progress=False)
    except SystemExit:
        return time.perf_counter() - sent[0]
    raise RuntimeError("The run did not stop.")


def main() -> None:
    process = psutil.Process()
    print(
        f"{machine()}\n\n| Engine | Step | Memory, MB | Threads | Traces |\n|---|---|---|---|---|"
    )
    remarks = []
    for engine in ("py_function", "graph"):
        with tempfile.TemporaryDirectory() as directory:
            trainer = make_trainer(engine, directory)
            for mark in MARKS:
                trainer.train(mark, progress=False)
                count, memory = traces(), process.memory_info().rss / 2**20
                print(
                    f"| {engine} | {mark:,} | {memory:,.0f} | {process.num_threads()} | {count} |"
                )
            stop = seconds_to_stop(trainer)
            resume = seconds(lambda: make_trainer(engine, directory))  # noqa: B023
            remarks.append(
                f"{engine}: saved {stop:.2f} s after SIGTERM, restored in {resume:.2f} s"
            )
    print("", *remarks, sep="\n")


if __name__ == "__main__":
    main()
