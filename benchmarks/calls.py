"""One Dispatcher call, beside a Python pick and a `tf.function` with the same split and gather."""

import argparse
import random
from collections.abc import Callable

import tensorflow as tf

import distdispatch as dd
from benchmarks.measuring import in_turns, machine, ratio, spread

CALLS = 1000

Function = Callable[[tf.Tensor], tf.Tensor]


def hand_written(strategy: tf.distribute.Strategy, functions: list[Function]) -> Function:
    replicas = strategy.num_replicas_in_sync

    def across(function: Function) -> Function:
        @tf.function(input_signature=[tf.TensorSpec([None, 64])])
        def call(x: tf.Tensor) -> tf.Tensor:
            parts = tf.split(
                x, (tf.shape(x)[0] + tf.range(replicas)[::-1]) // replicas, num=replicas
            )
            shards = strategy.experimental_distribute_values_from_function(
                lambda context: parts[context.replica_id_in_sync_group]
            )
            outputs = strategy.run(function, args=(shards,))
            return tf.concat(strategy.experimental_local_results(outputs), 0)

        return call

    calls = list(map(across, functions))
    return lambda x: random.choice(calls)(x)


def main() -> None:
    import keras

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    strategy = dd.mirrored_strategy(parser.parse_args().devices)
    with strategy.scope():
        sizes = [[keras.layers.Dense(units, "relu") for units in (64, 64, 10)] for _ in range(4)]
        models = [keras.Sequential([keras.Input((64,)), *layers]) for layers in sizes]
    x = tf.random.normal((64, 64))
    print(f"{machine()}\n\n| Entries | Way | µs per call | Ratio |\n|---|---|---|---|")
    for kind, functions in {
        "small models": models,
        "one op": [tf.sin, tf.cos, tf.abs, tf.square],
    }.items():
        entries = {
            str(i): f if kind != "one op" else tf.function(f) for i, f in enumerate(functions)
        }
        ways = {"hand-written": hand_written(strategy, functions)}
        for engine in ("py_function", "graph"):
            ways[engine] = dd.Dispatcher(entries, strategy=strategy, engine=engine)
        times = in_turns({n: lambda c=c: [c(x) for _ in range(CALLS)] for n, c in ways.items()}, 9)
        for name, found in times.items():
            against = ratio(found, times["hand-written"])
            print(f"| {kind} | {name} | {spread(found, 1e6 / CALLS)} | {against:.2f} |")


if __name__ == "__main__":
    main()
