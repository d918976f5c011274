"""The Feeder beside one thread and tf.data, and a ModelGroup beside one model after the other."""

import functools
import itertools
import time
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

import distdispatch as dd
from benchmarks.measuring import in_turns, machine, ratio, seconds, spread

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(32_768, 64)).astype("f"), RNG.integers(0, 10, 32_768)


def drain(batches: Iterable[Any], count: int | None = None) -> None:
    for _ in itertools.islice(batches, count):
        pass


def compare(case: str, contenders: dict[str, Any]) -> None:
    """Prints how many times as fast as the first contender each of the others is."""
    times = in_turns(contenders, 7)
    first = next(iter(times.values()))
    for name, found in times.items():
        print(f"| {case} | {name} | {spread(found, 1e3)} | {ratio(first, found):.2f} |")


def feeding() -> None:
    def blocking(threads: int) -> None:
        drain(dd.Feeder(range(320), map_fn=lambda _: time.sleep(0.005), threads=threads))

    compare("320 items of 5 ms", {f"{n} thread(s)": functools.partial(blocking, n) for n in (1, 8)})
    specs = tf.TensorSpec([64]), tf.TensorSpec([], tf.int64)
    rows = tf.data.Dataset.from_generator(lambda: zip(X, Y, strict=True), output_signature=specs)
    batches = rows.batch(32).prefetch(tf.data.AUTOTUNE)

    def fed(**options: Any) -> None:
        with dd.Feeder(dd.slices((X, Y)), batch_size=32, **options) as feeder:
            drain(feeder, 100)

    contenders = {"from_generator": lambda: drain(batches, 100), "slices": fed}
    contenders["slices, map_fn"] = functools.partial(fed, map_fn=lambda row: row)
    compare("100 batches of 32, no work", contenders)


def small_model() -> keras.Model:
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def learning(group: dd.ModelGroup) -> None:
    alone = [small_model(), small_model()]

    def generation(*names: str) -> None:
        group.learn(dict.fromkeys(names, (X, Y)), batch_size=64, epochs=2)
        group.wait()

    contenders = {
        "fit, one after the other": lambda: [
            model.fit(X, Y, batch_size=64, epochs=2, verbose=0) for model in alone
        ],
        "group, one after the other": lambda: list(map(generation, "ab")),
        "group": lambda: generation("a", "b"),
    }
    compare("2 models, 1,024 steps", contenders)


def serving(group: dd.ModelGroup) -> None:
    def latency() -> float:
        time.sleep(0.002)
        return seconds(lambda: group.predict("a", X[:8]))

    latencies = {"idle": [latency() for _ in range(500)][1:], "training": []}
    group.learn((X, Y), batch_size=64, epochs=10)
    while group.is_learning:
        latencies["training"].append(latency())
    group.wait()
    for state, found in latencies.items():
        median, tail = np.percentile(found, [50, 99]) * 1e3
        print(f"predict while {state}: median {median:.2f} ms, 99th percentile {tail:.2f} ms")


def generations(group: dd.ModelGroup) -> None:
    for generation in range(1, 1001):
        group.learn((X[:64], Y[:64]), batch_size=64)
        group.wait()
        group.predict("a", X[:8])
        if generation in (100, 500, 1000):
            print(f"{generation} generations: {psutil.Process().memory_info().rss / 2**20:,.0f} MB")


def main() -> None:
    with dd.ModelGroup({"a": small_model, "b": small_model}, devices=2) as group:
        print(f"{machine()}\n\n| Case | Way | ms | Times as fast |\n|---|---|---|---|")
        feeding()
        learning(group)
        print()
        serving(group)
        generations(group)


if __name__ == "__main__":
    main()
