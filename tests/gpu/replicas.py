"""What a training step gives to each GPU, and what it makes each do."""

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import counted


def seen_by_each_replica(strategy, engine="py_function"):
    """Returns the mark on each local replica's copy of a variable, and its rows.

    The step only copies them, so the values hold on null GPUs.
    """
    seen = []

    def note(mark, rows):
        seen.append((int(mark), rows.tolist()))

    @dd.per_row
    def loss(rows):
        tf.numpy_function(note, [mark, rows], [])
        return weight * rows

    with strategy.scope():
        weight, mark = tf.Variable(1.0), tf.Variable(0.0, trainable=False)
        objective = dd.Objective(loss, trains=weight, optimizer=keras.optimizers.SGD(), uses=mark)
    for slot, copy in enumerate(mark.values):
        copy.assign(10.0 + slot)
    rows = np.arange(strategy.num_replicas_in_sync, dtype="float32")
    dd.Trainer({"a": objective}, tf.data.Dataset.from_tensors(rows), engine=engine).train(1)
    return sorted(seen)


def counts_of_a_step(trainer):
    """Returns each counter's growth per step, without what a loop does once, such as metrics."""
    trainer.train(trainer.step + 4)
    with counted() as short:
        trainer.train(trainer.step + 4)
    with counted() as long:
        trainer.train(trainer.step + 12)
    names = ("reads", "written_bytes", "peer_copies", "sums", "int32_sums")
    return {name: (getattr(long, name) - getattr(short, name)) / 8 for name in names}
