"""One contender of the start-up benchmark, in a process of its own."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from benchmarks.measuring import peak_megabytes

LAYERS, WIDTH, HEADS, WORDS, LENGTH, BATCH = 4, 128, 4, 1000, 32, 32
Advance = Callable[[int], object]


def transformers(entries: int) -> list[keras.Model]:
    """Compiled classifiers that share an encoder and an optimizer."""
    layers = keras.layers
    tokens = keras.Input((LENGTH,), dtype="int32")
    hidden = layers.Embedding(WORDS, WIDTH)(tokens)
    for _ in range(LAYERS):
        attended = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, dropout=0.1)(hidden, hidden)
        hidden = layers.LayerNormalization()(hidden + layers.Dropout(0.1)(attended))
        expanded = layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(hidden))
        hidden = layers.LayerNormalization()(hidden + layers.Dropout(0.1)(expanded))
    pooled = layers.GlobalAveragePooling1D()(hidden)
    optimizer = keras.optimizers.AdamW(1e-5, global_clipnorm=1.0)
    models = [keras.Model(tokens, layers.Dense(5 + entry)(pooled)) for entry in range(entries)]
    for model in models:
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return models


def dataset() -> tf.data.Dataset:
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, WORDS, (8, BATCH, LENGTH), np.int32)
    labels = rng.integers(0, 5, (8, BATCH), np.int32)
    return tf.data.Dataset.from_tensor_slices((tokens, labels)).repeat()


def ours(models: list[keras.Model]) -> Advance:
    entries = {str(number): model for number, model in enumerate(models)}
    data = {name: dataset() for name in entries}
    trainer = dd.Trainer(entries, data, policy=dd.policies.cycle())
    return lambda steps: trainer.train(trainer.step + steps, progress=False)


def fit(models: list[keras.Model]) -> Advance:
    data = dataset()
    return lambda steps: models[0].fit(data, steps_per_epoch=steps, verbose=0, shuffle=False)


def processor_seconds(advance: Advance, steps: int) -> float:
    began = time.process_time()
    advance(steps)
    return time.process_time() - began


def main(name: str, devices: int, counts: list[int]) -> None:
    counts = counts if name == "ours" else [1]
    with dd.mirrored_strategy(devices).scope():
        models = transformers(max(counts))
    figures, began, before, done = {}, time.process_time(), peak_megabytes(), 0
    advance = (ours if name == "ours" else fit)(models)
    for count in counts:
        advance(count - done)
        figures[f"first_{count}"], done = time.process_time() - began, count
        figures[f"memory_{count}"] = peak_megabytes() - before
    # The difference leaves out what each call costs once, which is much in `fit`.
    turns = [processor_seconds(advance, 12) - processor_seconds(advance, 2) for _ in range(3)]
    print(json.dumps({**figures, "step": statistics.median(turns) / 10}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), list(map(int, sys.argv[3:])))
    os._exit(0)  # Freeing the graphs takes long.
