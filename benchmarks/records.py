"""What the log, its gradient norms and learning rates, and the step times add to a small step."""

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
from distdispatch.training.loops.graph import GraphLoop
from distdispatch.training.loops.timing import StepClock

_TASKS, _LOOP, _LOOPS, _ROUNDS = 4, 100, 2, 30


@contextlib.contextmanager
def without_figures() -> Iterator[None]:
    with (
        mock.patch.object(reduce, "sum_of_squares", lambda _: tf.zeros([], tf.float64)),
        mock.patch.object(rates, "learning_rates", lambda _: {}),
    ):
        yield


@contextlib.contextmanager
def without_times() -> Iterator[None]:
    with (
        mock.patch.object(StepClock, "timings", lambda *_: []),
        mock.patch.object(GraphLoop, "_timings", lambda *_: []),
        mock.patch.object(GraphLoop, "_check_clock", lambda own: setattr(own, "_has_clock", False)),
    ):
        yield


def timer(
    directory: str | None = None,
    without: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    engine: str = "py_function",
) -> Callable[[], float]:
    """Returns a function that trains on, and gives the seconds of a step between two reports."""
    workload = WORKLOADS["small"]
    with dd.mirrored_strategy(2).scope():
        models, optimizer = workload.models(keras, _TASKS), keras.optimizers.Adam()
        for model in models:
            model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    entries = {str(task): model for task, model in enumerate(models)}
    data = {str(task): workload.dataset(task) for task in range(_TASKS)}
    trainer = dd.Trainer(entries, data, directory=directory, checkpoint_every=10**9, engine=engine)

    def turn() -> float:
        ends: list[float] = []
        with without():
            until = trainer.step + _LOOP * (_LOOPS + 1)
            callbacks = [lambda _: ends.append(time.perf_counter())]
            trainer.train(until, callbacks=callbacks, progress=False)
        return (ends[-1] - ends[0]) / (_LOOP * _LOOPS)

    return turn


def compare(timers: dict[str, Callable[[], float]]) -> None:
    rounds = [[turn() for turn in timers.values()] for _ in range(_ROUNDS + 1)][1:]
    print("\n| Recorded | Step, µs | Against the row above, median of the rounds |\n|---|---|---|")
    for index, name in enumerate(timers):
        step = measuring.spread([times[index] for times in rounds], 1e6)
        ratio = statistics.median(times[index] / times[index - 1] for times in rounds)
        print(f"| {name} | {step} | {f'{ratio:.3f}' if index else ''} |")


def compare_times() -> None:
    for engine in ("py_function", "graph"):
        compare(
            {
                f"No step times, {engine}": timer(without=without_times, engine=engine),
                f"Step times, {engine}": timer(engine=engine),
            }
        )


def main() -> None:
    print(measuring.machine())
    with tempfile.TemporaryDirectory() as folder:
        compare(
            {
                "No log, norms or rates": timer(None, without_figures),
                "The log, without norms and rates": timer(f"{folder}/plain", without_figures),
                "The log, with all": timer(f"{folder}/full"),
            }
        )
    compare_times()


if __name__ == "__main__":
    main()
