"""One of several augmentations per step, each in front of the same classifier."""

import keras
from keras import layers

import distdispatch as dd
from distdispatch.recipes import handwriting


def job() -> dd.Job:
    hidden = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
    classifier = keras.Sequential([keras.Input((8, 8, 1)), *hidden], name="classifier")
    optimizer = keras.optimizers.Adam(3e-3)
    registry = dd.Registry()
    for name, weight, augmentation in [
        ("plain", 2, layers.Identity()),
        ("noise", 1, layers.GaussianNoise(0.2)),
        ("erase", 1, layers.Dropout(0.15)),
        ("contrast", 1, layers.RandomContrast(0.5, value_range=(0, 1))),
    ]:
        model = keras.Sequential([keras.Input((8, 8, 1)), augmentation, classifier])
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        registry.add(name, model, weight=weight)

    training, held_out = ((x.reshape(-1, 8, 8, 1), y) for x, y in handwriting.load())
    data = handwriting.shuffled(training)
    return dd.Job(registry, data, train=True, steps=1500, eval_data={"plain": [held_out]})
