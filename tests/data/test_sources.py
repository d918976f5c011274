"""Sources as a Trainer reads them."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import distdispatch as dd
from distdispatch.data.dataset_stream import DatasetStream
from distdispatch.data.python_stream import PythonStream
from distdispatch.devices import batches
from tests import toys
from tests.gpu.cases import counted, on_null_gpus

X, Y = toys.arrays()


def linear(width=3, sparse=False, rate=0.1):
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((width,), sparse=sparse), dense])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


@pytest.mark.parametrize("sparse_input", [True, False])
def test_scipy_rows_train_as_dense_ones_do_in_keras(sparse_input):
    dense, alone = X * (X > 0), linear()
    alone.fit(dense, Y, batch_size=5, epochs=2, shuffle=False, verbose=0)
    model = toys.built(toys.strategy_of(2), linear, sparse=sparse_input)
    rows = dd.slices((scipy.sparse.coo_matrix(dense, dtype="float64"), Y), epochs=1)
    trainer = dd.Trainer({"a": model}, dd.Feeder(rows, batch_size=5))
    trainer.train(6)
    toys.assert_close(model.get_weights(), alone.get_weights())


def test_repeated_and_unsorted_sparse_entries_are_summed_and_the_matrix_is_left_alone():
    matrix = scipy.sparse.csr_matrix(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3, 3]), shape=(2, 3))
    assert tf.sparse.to_dense(batches.as_tensors(matrix, "It")).numpy().tolist() == [
        [2, 0, 5],
        [0, 0, 0],
    ]
    assert matrix.indices.tolist() == [2, 0, 2]


def test_new_lengths_cause_no_new_trace():
    lengths = []

    def losses(batch):
        lengths.append(batch.shape[1])
        return model(tf.reduce_mean(batch, 1))[:, 0]

    with toys.strategy_of(2).scope():
        model = linear()
        entry = dd.Objective(losses, trains=model, optimizer=keras.optimizers.SGD())
    trainer = dd.Trainer({"a": entry}, [np.ones((n % 3 + 2, n, 3), "f") for n in range(2, 9)])
    trainer.train(2)
    traced = len(lengths)
    trainer.train(7)
    assert None in lengths and len(lengths) == traced


def test_corrected_labels_are_used_and_evaluating_changes_nothing(mode, tmp_path):
    def rows(labels):
        return tf.data.Dataset.from_tensor_slices((X, labels)).cache().shuffle(11, seed=1).batch(4)

    for labels, steps in [(Y, 4), (Y + 5, 8)]:
        model, data = toys.built(mode["strategy"], linear), rows(labels)
        trainer = dd.Trainer({"a": model}, data, directory=tmp_path, **mode)
        trainer.train(steps - 2)
        trainer.evaluate(data)
        trainer.train(steps)
    alone = linear()
    for batch in [*rows(Y).repeat().take(4), *rows(Y + 5).repeat().skip(4).take(4)]:
        alone.train_on_batch(*batch)
    toys.assert_close(model.get_weights(), alone.get_weights())


@pytest.mark.slow
def test_a_cache_of_over_2_gb_stays_out_of_the_checkpoint(tmp_path):
    data = (
        tf.data.Dataset.range(2200)
        .map(lambda i: (tf.fill([4, 65536], 0.0 * float(i)), Y[:4]))
        .cache()
    )

    def trainer():
        model = toys.built(toys.strategy_of(1), linear, 65536)
        return dd.Trainer({"a": model}, data, directory=tmp_path, checkpoint_every=10**6)

    trainer().train(2202)
    assert trainer().train(2203).step == 2203
    assert all(path.stat().st_size < 1 << 20 for path in tmp_path.glob("checkpoints/*"))


@pytest.mark.slow
@on_null_gpus(2, seconds=60)
def test_batches_are_made_and_resumed_without_a_gpu():
    with tf.device("CPU:0"):
        shuffled = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(11, seed=1)
        datasets = [
            shuffled.batch(4),
            shuffled.ragged_batch(4),
            toys.dataset().filter(lambda *_: True),
        ]
    listed = [(X, Y), (scipy.sparse.csr_matrix(X), Y)]
    with counted() as counts:
        for source in [*datasets, listed]:
            place = None
            for _ in range(2):
                if source is listed:
                    stream = PythonStream("It", True, source)
                else:
                    stream = DatasetStream("It", True, source, 2, is_trained=True)
                if place:
                    stream.set_state(place)
                found = [stream.next(lambda: False) for _ in range(1001)]
                place = stream.get_state()
            assert all("CPU" in t.device for t in tf.nest.flatten(found, expand_composites=True))
    assert not (counts.writes.any() or counts.launches.any() or counts.allocations.any()), counts
