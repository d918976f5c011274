"""A Wasserstein GAN with a gradient penalty: five critic steps to one generator step."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from distdispatch import atomic
from distdispatch.recipes import handwriting

NOISE = 16


def job() -> dd.Job:
    generator = _network("generator", NOISE, keras.layers.Dense(64, "sigmoid"))
    critic = _network("critic", 64, keras.layers.Dense(1))
    seeds = keras.random.SeedGenerator()

    def fake_like(real: tf.Tensor) -> tf.Tensor:
        return generator(keras.random.normal((tf.shape(real)[0], NOISE), seed=seeds))

    def critic_loss(real: tf.Tensor) -> dict[str, tf.Tensor]:
        fake = fake_like(real)
        between = real + (fake - real) * keras.random.uniform((tf.shape(real)[0], 1), seed=seeds)
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = critic(between)
        slope = tf.sqrt(tf.reduce_sum(tape.gradient(score, between) ** 2, axis=1) + 1e-12)
        distance = (critic(real) - critic(fake))[:, 0]
        return {"loss": 2 * (slope - 1) ** 2 - distance, "distance": distance}

    def generator_loss(real: tf.Tensor) -> tf.Tensor:
        return -critic(fake_like(real))[:, 0]

    registry = dd.Registry()
    for name, weight, loss_fn, player, opponent in [
        ("critic", 5, critic_loss, critic, generator),
        ("generator", 1, generator_loss, generator, critic),
    ]:
        optimizer = keras.optimizers.Adam(2e-3, beta_1=0.5, beta_2=0.9)
        objective = dd.Objective(
            loss_fn, trains=player, optimizer=optimizer, uses=[opponent, seeds], predict_fn=player
        )
        registry.add(name, objective, weight=weight)
    (pixels, _), (held_out, _) = handwriting.load()

    def sample(directory: Path | None) -> dict[str, Any]:
        images = generator(keras.random.normal((100, NOISE), seed=0)).numpy()
        if directory:
            atomic.write_bytes(directory / "samples.png", _sheet(images))
        where = directory / "samples.png" if directory else "`run` writes them to its --run_dir"
        print(f"Samples: {where}")
        nearest = np.linalg.norm(images[:, None] - held_out, axis=2).min(axis=1)
        return {"generator": {"distance_to_nearest_digit": float(nearest.mean())}}

    data = handwriting.shuffled(pixels)
    policy = dd.policies.cycle()
    return dd.Job(registry, data, train=True, steps=9000, policy=policy, on_finish=sample)


def _network(name: str, inputs: int, last: keras.Layer) -> keras.Model:
    hidden = [keras.layers.Dense(128, "leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, last], name=name)


def _sheet(images: np.ndarray) -> bytes:
    """Returns a PNG of 10 by 10 images, enlarged."""
    framed = np.pad(images.reshape(10, 10, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    grid = np.kron(framed.transpose(0, 2, 1, 3).reshape(100, 100), np.ones((5, 5)))
    return bytes(tf.io.encode_png((255 - 255 * grid[..., None]).astype(np.uint8)).numpy())
