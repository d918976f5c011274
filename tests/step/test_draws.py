"""A seed's dropout masks, which stay as they were in the first release."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.toys import dataset, strategy_of

RECORDED = Path(__file__).with_name("released_masks.json")
WIDTH = 24
SOURCES = {
    "layer": lambda layer, ones: layer(ones, training=True),
    "global": lambda layer, ones: keras.random.dropout(ones, 0.5),
    "tensorflow": lambda layer, ones: tf.nn.dropout(tf.nn.dropout(ones, 0.3), 0.3),
}
CASES = [
    (source, devices, engine)
    for source in SOURCES
    for devices, engine in [(1, "py_function"), (3, "py_function"), (2, "graph")]
]


def masks(source, devices, engine):
    """Each step's mask on each replica, as text."""
    keras.utils.set_random_seed(7)
    with strategy_of(devices).scope():
        layer, table = keras.layers.Dropout(0.5), tf.Variable(tf.zeros((devices, WIDTH)))

        def loss_fn(rows):
            mask = SOURCES[source](layer, tf.ones((1, WIDTH)))
            return tf.reduce_sum(mask * tf.gather(table, rows), 1)

        entry = dd.Objective(loss_fn, trains=table, optimizer=keras.optimizers.SGD(), uses=layer)
    trainer = dd.Trainer({"a": entry}, dataset(np.arange(devices), devices), seed=5, engine=engine)
    found = []
    for step in (1, 2):
        before = table.numpy()
        trainer.train(step)
        found += ["".join("01"[int(kept)] for kept in row) for row in table.numpy() != before]
    return found


@pytest.mark.parametrize("source, devices, engine", CASES)
def test_masks_equal_the_released_ones(source, devices, engine):
    expected = json.loads(RECORDED.read_text())[f"{source} {devices} {engine}"]
    assert masks(source, devices, engine) == expected
    assert len(set(expected)) == 2 * devices
