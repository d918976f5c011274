"""Three tasks on one shared trunk: the digit, its parity, and the image without noise."""

import keras
import numpy as np

import distdispatch as dd
from distdispatch.recipes import handwriting


def job() -> dd.Job:
    pixels = keras.Input((64,))
    hidden = keras.layers.Dense(128, "relu", name="trunk_in")(pixels)
    hidden = keras.layers.Dropout(0.1)(hidden)
    features = keras.layers.Dense(128, "relu", name="trunk_out")(hidden)
    optimizer = keras.optimizers.Adam(2e-3)
    registry = dd.Registry()
    for name, weight, units, activation, loss, metric in [
        ("digit", 2, 10, "softmax", "sparse_categorical_crossentropy", "accuracy"),
        ("parity", 1, 1, "sigmoid", "binary_crossentropy", "accuracy"),
        ("denoise", 1, 64, "sigmoid", "mse", "mae"),
    ]:
        model = keras.Model(pixels, keras.layers.Dense(units, activation, name=name)(features))
        model.compile(optimizer, loss, metrics=[metric])
        registry.add(name, model, weight=weight)

    training, held_out = (_tasks(*split) for split in handwriting.load())
    data = {name: handwriting.shuffled(arrays) for name, arrays in training.items()}
    # One half chooses the best weights, so only the other can score them fairly.
    first_half, eval_data = (
        {name: [(x[start::2], y[start::2])] for name, (x, y) in held_out.items()}
        for start in (0, 1)
    )
    validation = dd.Validation(first_half, every=200, monitor="digit/loss")
    return dd.Job(
        registry, data, train=True, steps=2000, eval_data=eval_data, validation=validation
    )


def _tasks(pixels: np.ndarray, labels: np.ndarray) -> dict[str, handwriting.Split]:
    noise = np.random.default_rng(0).normal(0, 0.2, pixels.shape).astype(np.float32)
    return {
        "digit": (pixels, labels),
        "parity": (pixels, (labels % 2)[:, None].astype(np.float32)),
        "denoise": (pixels + noise, pixels),
    }
