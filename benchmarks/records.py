"""What the log, with its gradient norms and learning rates, adds to a small step."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from unittest import mock

import keras
import tensorflow as tf

import distdispatch as dd
from benchmarks import measuring
from benchmarks.workloads import WORKLOADS
from distdispatch.step import reduce
from distdispatch.training import rates

_TASKS, _LOOP, _LOOPS, _ROUNDS = 4, 100, 2, 30


@contextlib.contextmanager
def without_figures() -> Iterator[None]:
    with (
        mock.patch.object(reduce, "sum_of_squares", lambda _: tf.zeros([], tf.float64)),
        mock.patch.object(rates, "learning_rates", lambda _: {}),
    ):
        yield


def timer(directory: str | None, has_figures: bool) -> Callable[[], float]:
    """Returns a function that trains on, and gives the seconds of a step between two reports."""
    workload = WORKLOADS["small"]
    with dd.mirrored_strategy(2).scope():
        models, optimizer = workload.models(keras, _TASKS), keras.optimizers.Adam()
        for model in models:
            model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    entries = {str(task): model for task, model in enumerate(models)}
    data = {str(task): workload.dataset(task) for task in range(_TASKS)}
    trainer = dd.Trainer(entries, data, directory=directory, checkpoint_every=10**9)

    def turn() -> float:
        ends: list[float] = []
        with contextlib.nullcontext() if has_figures else without_figures():
            until = trainer.step + _LOOP * (_LOOPS + 1)
            callbacks = [lambda _: ends.append(time.perf_counter())]
            trainer.train(until, callbacks=callbacks, progress=False)
        return (ends[-1] - ends[0]) / (_LOOP * _LOOPS)

    return turn


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        timers = {
            "No log, norms or rates": timer(None, has_figures=False),
            "The log, without norms and rates": timer(f"{folder}/plain", has_figures=False),
            "The log, with all": timer(f"{folder}/full", has_figures=True),
        }
        rounds = [[turn() for turn in timers.values()] for _ in range(_ROUNDS + 1)][1:]
    print(f"{measuring.machine()}\n")
    print("| Recorded | Step, µs | Against the row above, median of the rounds |\n|---|---|---|")
    for index, name in enumerate(timers):
        step = measuring.spread([times[index] for times in rounds], 1e6)
        ratio = statistics.median(times[index] / times[index - 1] for times in rounds)
        print(f"| {name} | {step} | {f'{ratio:.3f}' if index else ''} |")


if __name__ == "__main__":
    main()
