"""Every all-reduce between hosts waits for the network, so a step makes as few as it can."""

import keras
import pytest

import distdispatch as dd
from distdispatch.engines.collectives import Collectives
from tests.processes import isolated
from tests.toys import assert_close, built, dataset, heads, strategy_of, weights_of


def wide_layers():
    return [
        *(keras.layers.Dense(256, "tanh") for _ in range(3)),
        dd.per_row(keras.layers.BatchNormalization()),
    ]


def trained(strategy):
    models = built(strategy, heads, names="a", middle=wide_layers)
    dd.Trainer(models, dataset(batch=6)).train(4)
    return weights_of(models)


def trained_and_counted(strategy):
    sizes, all_reduce = [], Collectives._all_reduce

    def counted(self, tensor, *arguments):
        sizes.extend([tensor.shape.num_elements()] * tensor.dtype.is_floating)
        return all_reduce(self, tensor, *arguments)

    Collectives._all_reduce = counted
    return trained(strategy), sizes


@isolated
def on_workers():
    return dd.testing.run_workers(trained_and_counted, 2, timeout=100)


@pytest.mark.slow
def test_the_loss_the_gradients_and_the_moving_statistics_travel_together():
    expected = trained(strategy_of(2))
    for weights, sizes in on_workers():
        assert len(sizes) == 1
        assert_close(weights, expected)
