"""What each private patch that exists only for speed saves. One that saves under 5% should go."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

import distdispatch as dd
from benchmarks.measuring import in_turns, machine, ratio, spread
from benchmarks.workloads import WORKLOADS
from distdispatch.compat import adam, applying, datasets
from distdispatch.compat import tensorflow as tf_compat

_ROUNDS = 15


@dataclasses.dataclass(frozen=True)
class Patch:
    """A workload, and what to put in the patch's place for the comparison."""

    workload: str
    owner: object
    name: str
    plain: object
    steps: int = 200


def _public_reader(iterator: tf.data.Iterator) -> Callable[[], list[tf.Tensor]]:
    return lambda: tf.nest.flatten(iterator.get_next())


PATCHES = {
    # It comes first, since a thread that has kept its state once keeps it for good.
    "keep_thread_state": Patch("small", tf_compat, "keep_thread_state", lambda: None),
    "flat_reader": Patch("small", datasets, "flat_reader", _public_reader),
    "one rate": Patch("small", applying, "_with_one_rate", lambda _: contextlib.nullcontext()),
    "fused Adam": Patch("large", adam, "_FEWEST_VALUES_ON_CPUS", 10**12, steps=20),
}


def contender(patch: Patch, without: bool) -> Callable[[], object]:
    workload = WORKLOADS[patch.workload]
    with dd.mirrored_strategy(2).scope():
        (model,) = workload.models(keras, 1)
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, 10**6, warmup_target=1e-7, warmup_steps=9
        )
        model.compile(
            keras.optimizers.AdamW(rate), keras.losses.SparseCategoricalCrossentropy(True)
        )
    trainer = dd.Trainer({"a": model}, workload.dataset(0), steps_per_loop=10**6)

    def turn() -> None:
        scope: Any = mock.patch.object(patch.owner, patch.name, patch.plain)
        with scope if without else contextlib.nullcontext():
            trainer.train(trainer.step + patch.steps, progress=False)

    return turn


def main() -> None:
    print(f"{machine()}\n\n| Patch | Step | Without, µs | With, µs | Ratio |\n" + "|---" * 5 + "|")
    for name, patch in PATCHES.items():
        turns = {"without": contender(patch, True), "with": contender(patch, False)}
        if name == "keep_thread_state":
            times = {way: in_turns({way: turn}, _ROUNDS)[way] for way, turn in turns.items()}
        else:
            times = in_turns(turns, _ROUNDS)
        cells = " | ".join(map(functools.partial(spread, scale=1e6 / patch.steps), times.values()))
        gain = ratio(times["with"], times["without"])
        print(f"| {name} | {patch.workload} | {cells} | {gain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
