"""The models and data that every contender trains. `keras` may be Keras 3 or tf_keras."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Workload:
    """A dense trunk with a softmax head per task. `unequal` tasks also have an input layer each."""

    depth: int
    width: int
    batch: int
    unequal: bool = False

    def features(self, task: int) -> int:
        return 16 * (1 + task % 4) if self.unequal else self.width

    def classes(self, task: int) -> int:
        return 5 + 7 * (task % 4) if self.unequal else 10

    def models(self, keras: Any, tasks: int) -> list[Any]:
        trunk = [keras.layers.Dense(self.width, "relu") for _ in range(self.depth)]
        models = []
        for task in range(tasks):
            hidden = inputs = keras.Input((self.features(task),))
            stem = [keras.layers.Dense(self.width)] if self.unequal else []
            for layer in (*stem, *trunk, keras.layers.Dense(self.classes(task))):
                hidden = layer(hidden)
            models.append(keras.Model(inputs, hidden))
        return models

    def dataset(self, task: int) -> tf.data.Dataset:
        rng = np.random.default_rng(task)
        x = rng.normal(size=(8, self.batch, self.features(task))).astype(np.float32)
        y = rng.integers(0, self.classes(task), (8, self.batch), np.int32)
        return tf.data.Dataset.from_tensor_slices((x, y)).repeat()


WORKLOADS = {
    "small": Workload(2, 64, 64),
    "large": Workload(3, 512, 256),
    "unequal": Workload(2, 64, 64, unequal=True),
}
