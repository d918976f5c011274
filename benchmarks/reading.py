"""What reading a tf.data iterator through its private op saves in a small step."""

import functools
from collections.abc import Callable
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from benchmarks import measuring
from distdispatch.compat import datasets

_STEPS, _ROUNDS = 300, 9


def public_reader(iterator: tf.data.Iterator) -> Callable[[], list[tf.Tensor]]:
    return lambda: tf.nest.flatten(iterator.get_next())


def train_more(trainer: dd.Trainer) -> None:
    trainer.train(trainer.step + _STEPS, progress=False)


def main() -> None:
    strategy = dd.mirrored_strategy(2)
    x = np.random.default_rng(0).random((1024, 16), "f")
    data = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(32)
    contenders = {}
    for name, reader in {"flat_reader": datasets.flat_reader, "get_next": public_reader}.items():
        with strategy.scope():
            layers = [keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)]
            model = keras.Sequential(layers)
            model.compile(keras.optimizers.Adam(1e-6), "mse")
        trainer = dd.Trainer({"a": model}, data, steps_per_loop=_STEPS)
        with mock.patch.object(datasets, "flat_reader", reader):
            train_more(trainer)  # The stream takes its reader at the first batch.
        contenders[name] = functools.partial(train_more, trainer)
    times = measuring.in_turns(contenders, _ROUNDS)
    print(measuring.machine())
    print("\n| Read with | A step, µs | Ratio |\n|---|---|---|")
    for name, seconds in times.items():
        ratio = measuring.ratio(seconds, times["get_next"])
        print(f"| `{name}` | {measuring.spread(seconds, 1e6 / _STEPS)} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
