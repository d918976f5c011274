"""64 paths through three stages of four shared layers, ranked afterwards on held-out data."""

import itertools
from pathlib import Path

import keras
import numpy as np
from keras import layers

import distdispatch as dd
from distdispatch.recipes import handwriting

ACTIVATIONS = ("relu", "tanh", "sigmoid", "linear")
_BATCHES = 64 * 50


def job(*, fair: bool = False) -> dd.Job:
    """Returns the job.

    Args:
        fair: Whether each update trains four paths that use every layer once, in place of one path.
    """
    stages = [
        {
            kind: layers.Dense(48, kind, use_bias=False, name=f"{kind}{depth}")
            for kind in ACTIVATIONS
        }
        for depth in range(3)
    ]
    head = layers.Dense(10, "softmax", name="head")
    # An entry per path keeps the optimizer away from the layers that are not on it.
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9, global_clipnorm=1.0)
    paths = {}
    for kinds in fair_order() if fair else itertools.product(ACTIVATIONS, repeat=len(stages)):
        chosen = [stage[kind] for stage, kind in zip(stages, kinds, strict=True)]
        model = keras.Sequential([keras.Input((64,)), *chosen, head])
        model.compile(optimizer, "sparse_categorical_crossentropy")
        paths["-".join(kinds)] = model
    training, (pixels, labels) = handwriting.load()

    def rank(directory: Path | None) -> dict[str, dict[str, float]]:
        scores = {n: float(np.mean(np.argmax(m(pixels), 1) == labels)) for n, m in paths.items()}
        best_first = sorted(scores, key=scores.__getitem__, reverse=True)
        return {n: {"rank": i, "accuracy": scores[n]} for i, n in enumerate(best_first, 1)}

    picks = len(ACTIVATIONS) if fair else 1
    return dd.Job(
        paths,
        handwriting.shuffled(training),
        train=True,
        steps=_BATCHES // picks,
        policy=dd.policies.cycle(shuffle=not fair),
        picks_per_step=picks,
        on_finish=rank,
    )


def fair_order() -> list[tuple[str, ...]]:
    """Returns every path once, in groups of four whose paths differ at each stage."""
    count = len(ACTIVATIONS)
    return [
        tuple(ACTIVATIONS[(first + shift) % count] for shift in (0, *shifts))
        for shifts in itertools.product(range(count), repeat=2)
        for first in range(count)
    ]
