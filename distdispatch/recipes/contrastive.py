"""Matches the top half of a digit with its bottom half, against negatives from every device."""

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from distdispatch.recipes import handwriting

TEMPERATURE = 0.1


def job() -> dd.Job:
    top, bottom = _encoder("top"), _encoder("bottom")

    def embed(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"top": top(pixels[:, :32]), "bottom": bottom(pixels[:, 32:])}

    def loss_fn(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        # Each device encodes its own shard. From here on it is the code for one device.
        tops, bottoms = dd.whole_batch(tuple(embed(pixels).values()))
        scores = tf.matmul(tops, bottoms, transpose_b=True) / TEMPERATURE
        matches = tf.linalg.diag_part(scores)
        both_ways = tf.reduce_logsumexp(scores, 0) + tf.reduce_logsumexp(scores, 1)
        return {"loss": both_ways / 2 - matches, "accuracy": matches >= tf.reduce_max(scores, 1)}

    optimizer = keras.optimizers.Adam(3e-3)
    objective = dd.Objective(loss_fn, trains=[top, bottom], optimizer=optimizer, predict_fn=embed)
    (pixels, _), (held_out, _) = handwriting.load()
    data, eval_data = handwriting.shuffled(pixels), np.array_split(held_out, 6)
    return dd.Job({"halves": objective}, data, train=True, steps=500, eval_data=eval_data)


def _encoder(name: str) -> keras.Model:
    layers = [keras.layers.Dense(64, "tanh"), keras.layers.Dense(16)]
    return keras.Sequential(
        [keras.Input((32,)), *layers, keras.layers.UnitNormalization()], name=name
    )
