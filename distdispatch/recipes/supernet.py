"""64 paths through three stages of four shared layers, ranked afterwards on held-out data."""

import itertools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import distdispatch as dd
from distdispatch.recipes import handwriting

ACTIVATIONS = ("relu", "tanh", "sigmoid", "linear")


def job() -> dd.Job:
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
    for kinds in itertools.product(ACTIVATIONS, repeat=len(stages)):
        chosen = [stage[kind] for stage, kind in zip(stages, kinds, strict=True)]
        model = keras.Sequential([keras.Input((64,)), *chosen, head])
        model.compile(optimizer, "sparse_categorical_crossentropy")
        paths["-".join(kinds)] = model
    training, (pixels, labels) = handwriting.load()

    def rank(directory: Path | None) -> dict[str, Any]:
        scores = {n: float(np.mean(np.argmax(m(pixels), 1) == labels)) for n, m in paths.items()}
        best_first = sorted(scores, key=scores.__getitem__, reverse=True)
        return {n: {"rank": i, "accuracy": scores[n]} for i, n in enumerate(best_first, 1)}

    data, policy = handwriting.shuffled(training), dd.policies.cycle(shuffle=True)
    return dd.Job(paths, data, train=True, steps=64 * 50, policy=policy, on_finish=rank)
