"""Trains three classifiers, then lets one of them, picked per batch, label held-out digits."""

import collections
from pathlib import Path
from typing import Any

import keras
import numpy as np

import distdispatch as dd
from distdispatch.recipes import handwriting


def job() -> dd.Job:
    training, (pixels, labels) = handwriting.load()
    members = {}
    for width in (32, 64, 128):
        layers = [keras.layers.Dense(width, "relu"), keras.layers.Dense(10, "softmax")]
        model = members[f"width_{width}"] = keras.Sequential([keras.Input((64,)), *layers])
        model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
    dd.Trainer(members, handwriting.shuffled(training), policy=dd.policies.cycle()).train(900)

    batches, answers = np.array_split(pixels, 12), np.array_split(labels, 12)
    hits = collections.defaultdict(list)

    def mark(result: dd.Result) -> None:
        correct = np.argmax(result.value, axis=1) == answers[result.step % len(answers)]
        hits[result.name].extend(correct)

    def summarise(directory: Path | None) -> dict[str, Any]:
        return {name: {"accuracy": float(np.mean(correct))} for name, correct in hits.items()}

    return dd.Job(members, batches, steps=120, on_result=mark, on_finish=summarise)
