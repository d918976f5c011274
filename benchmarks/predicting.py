"""`Trainer.predict` beside Keras's on MiniLM, and the memory of `predict_batches`."""

import itertools
import os

import keras
import numpy as np
import psutil
import tensorflow as tf

import distdispatch as dd
from benchmarks.measuring import in_turns, machine, ratio, spread
from distdispatch.encoders import model as encoders
from distdispatch.encoders.pretrained import ENCODER, find

ROUNDS = 5
CASES = [(64, 32, 4), (8, 16, 16), (2, 16, 24)]  # Rows in a batch, their length, and batches.
ROWS, ROWS_IN_BATCH = 1_000_000, 250


def memory(strategy: tf.distribute.Strategy) -> None:
    """Keeping the outputs would take 1 KB a row."""
    with strategy.scope():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(256)])
        model.compile("sgd", "mse")
    batch = np.ones((ROWS_IN_BATCH, 8), "f")
    source = (batch.copy() for _ in itertools.count())
    outputs, rows = dd.Trainer({"a": model}, [batch]).predict_batches("a", source), 0
    print("| Rows predicted | Resident MB |\n|---|---|")
    for until in (ROWS // 100, ROWS // 10, ROWS // 2, ROWS):
        while rows < until:
            rows += len(next(outputs))
        print(f"| {rows:,} | {psutil.Process().memory_info().rss / 2**20:,.1f} |", flush=True)


def speed(strategy: tf.distribute.Strategy) -> None:
    pretrained = find(ENCODER)
    with strategy.scope():
        ids = keras.Input((None,), dtype="int32")
        features = keras.layers.GlobalAveragePooling1D()(encoders.load(pretrained)(ids))
        model = keras.Model(ids, keras.layers.Dense(150)(features))
        model.compile("sgd", "mse")
    tokens = np.random.default_rng(0).integers(1000, 30000, (256, 32), np.int32)
    trainer = dd.Trainer({"a": model}, [tokens])

    def row(rows: int, length: int, batches: int) -> list[str]:
        data = tf.data.Dataset.from_tensor_slices(tokens[: rows * batches, :length]).batch(rows)
        found: dict[str, np.ndarray] = {}
        contenders = {
            "ours": lambda: found.update(ours=trainer.predict(data)["a"]),
            "keras": lambda: found.update(keras=model.predict(data, verbose=0)),
        }
        times = in_turns(contenders, ROUNDS)
        np.testing.assert_allclose(found["ours"], found["keras"], atol=1e-4)
        cells = [spread(times[name], 1e3 / batches, 1) for name in contenders]
        return [f"{batches} of {rows} x {length}", *cells, f"{ratio(*times.values()):.2f}"]

    print("\n| Batches | distdispatch, ms a batch | Keras | Ratio |\n|---|---|---|---|")
    for case in CASES:
        print(f"| {' | '.join(row(*case))} |", flush=True)


if __name__ == "__main__":
    print(f"{machine()}. Two devices. Median (least to most) of {ROUNDS} rounds.\n")
    two_devices = dd.mirrored_strategy(2)
    memory(two_devices)
    speed(two_devices)
    os._exit(0)  # Freeing the graphs is slow.
