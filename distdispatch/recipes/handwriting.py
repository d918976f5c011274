"""The UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0) that the recipes share."""

from importlib import resources
from typing import Any

import numpy as np
import tensorflow as tf

from distdispatch.policies import draws

Split = tuple[np.ndarray, np.ndarray]


def load() -> tuple[Split, Split]:
    """Returns (pixels in [0, 1], labels) for training, and for a fixed held-out fifth."""
    with (resources.files(__package__) / "data/digits.npz").open("rb") as file:
        arrays = np.load(file)
        pixels = arrays["images"].reshape(-1, 64).astype(np.float32) / 16
        labels = arrays["labels"].astype(np.int32)
    held_out, rest = np.split(draws.permutation(0, 0, len(labels)), [len(labels) // 5])
    return (pixels[rest], labels[rest]), (pixels[held_out], labels[held_out])


def shuffled(arrays: Any, batch_size: int = 64) -> tf.data.Dataset:
    """Returns batches for training, in a seeded order, so that a resumed run is exact.

    Args:
        arrays: A nest of arrays with equally many rows.
        batch_size: The rows in a batch. A smaller last one is left out.
    """
    with tf.device("CPU:0"):  # Otherwise the arrays and the seed go by way of a GPU.
        rows = tf.data.Dataset.from_tensor_slices(arrays)
        return rows.shuffle(len(rows), seed=1).batch(batch_size, drop_remainder=True)
