"""What `micro_batch` and `shard_optimizer` save on null GPUs, and cost MiniLM's step on CPUs."""

import argparse
import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from benchmarks import cuts
from benchmarks.measuring import machine
from distdispatch.encoders import model as encoders
from distdispatch.encoders.pretrained import ENCODER, find

_GPUS, _LAYERS = 8, 17
# The layers' width, the rows on each device, and the option.
ON_GPUS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "width 1,024, sharded": (1024, 1, {"shard_optimizer": True}),
    "width 128, 8,192 rows in parts of 1,024": (128, 8192, {"micro_batch": 1024}),
}
_ROWS, _LENGTH, _RATE = 64, 16, 1e-8


def peak_megabytes(width: int, rows: int, options: dict[str, Any]) -> float:
    """Runs on null GPUs. Returns the most that any has held, from the model's making on."""
    from tests.gpu.cases import counted

    strategy = dd.mirrored_strategy()
    with counted() as counts:
        with strategy.scope():
            layers = [keras.layers.Dense(width, "relu") for _ in range(_LAYERS)]
            model = keras.Sequential([keras.Input((width,)), *layers])
            model.compile("adam", "mse")
        batch = (np.ones((rows * _GPUS, width), "float32"),) * 2
        dd.Trainer({"a": model}, [batch], **options).train(3, progress=False)
    return float(counts.peak_bytes.max() / 1e6)


def gpus() -> None:
    from tests.gpu.cases import run_on_null_gpus

    print("| 17 dense layers under Adam | Without, MB | With, MB | Ratio |\n|---|---|---|---|")
    for name, (width, rows, option) in ON_GPUS.items():
        plain, saving = (
            run_on_null_gpus(_GPUS, functools.partial(peak_megabytes, width, rows, options))
            for options in ({}, option)
        )
        print(f"| {name} | {plain:.1f} | {saving:.1f} | {saving / plain:.2f} |", flush=True)


def minilm() -> None:
    """Two devices, 64 texts of 16 pieces, and frozen word vectors as in the text recipe."""
    ids = np.random.default_rng(0).integers(1000, 20_000, (_ROWS, _LENGTH), np.int32)

    def classifying(ids: tf.Tensor) -> tf.Tensor:
        vectors = encoder(ids, training=True)[:, 0]
        return keras.losses.sparse_categorical_crossentropy(ids[:, 0] % 384, vectors, True)

    def contrastive(ids: tf.Tensor) -> tf.Tensor:
        vectors = dd.whole_batch(encoder(ids, training=True)[:, 0])
        scores = tf.matmul(vectors[::2], vectors[1::2], transpose_b=True) / 100
        return tf.reduce_logsumexp(scores, 1) - tf.linalg.diag_part(scores)

    def trainer(loss_fn: Any, **options: Any) -> dd.Trainer:
        optimizer = keras.optimizers.AdamW(_RATE, global_clipnorm=1.0)
        entry = dd.Objective(loss_fn, trains=encoder, optimizer=optimizer)
        return dd.Trainer({"a": entry}, tf.data.Dataset.from_tensors(ids), **options)

    print(cuts.HEADER)
    in_four = functools.partial(trainer, micro_batch=_ROWS // 2 // 4)
    with dd.mirrored_strategy(2).scope():
        encoder = encoders.load(find(ENCODER))
        encoder.get_layer("word_embeddings").trainable = False
        ways = {
            "Plain": lambda: trainer(classifying),
            "Four micro-batches": lambda: in_four(classifying),
            "Sharded": lambda: trainer(classifying, shard_optimizer=True),
            "Contrastive": lambda: trainer(contrastive),
            "Contrastive in four micro-batches": lambda: in_four(contrastive),
        }
        cuts.compare(ways, steps=1, rounds=9)


def main() -> None:
    parts = {"gpus": gpus, "minilm": minilm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(machine())
    for name in [only] if only else parts:
        print()
        parts[name]()


if __name__ == "__main__":
    main()
