"""More devices add no trace, and more entries add none of the trunk's update."""

import collections

import keras
import pytest

import distdispatch as dd
from tests.toys import arrays, strategy_of


@pytest.mark.parametrize(
    ("engine", "is_large"),
    [("py_function", True), ("graph", False)],
)
@pytest.mark.slow
def test_four_devices_and_three_entries_share_their_traces(engine, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("distdispatch.engines.replicated._MOST_COPIED_OPS", 0)
    traced = collections.Counter()

    class Trunk(keras.layers.Dense):
        def call(self, x):
            traced["forward"] += 1
            return super().call(x)

    class Counting(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            traced[tuple(variable.shape)] += 1
            super().update_step(gradient, variable, learning_rate)

    def entries():
        keras.utils.set_random_seed(0)
        trunk, optimizer = Trunk(5, "tanh"), Counting(0.1, momentum=0.9)
        layers = ([keras.Input((3,)), trunk, keras.layers.Dense(1)] for _ in range(3))
        models = dict(zip("abc", map(keras.Sequential, layers), strict=True))
        for model in models.values():
            model.compile(optimizer, "mse")
        return models

    counts, weights = [], []
    for devices in (1, 4):
        with strategy_of(devices).scope():
            models = entries()
        traced.clear()
        dd.Trainer(models, [arrays()], policy=dd.policies.cycle(), engine=engine).train(6)
        counts.append(dict(traced))
        weights.append(models["a"].get_weights()[0])
    assert counts[0] == counts[1]
    assert (counts[1]["forward"], counts[1][3, 5], counts[1][5, 1]) == (3, 1, 3)
    assert weights[1] == pytest.approx(weights[0], abs=1e-6)
    dd.testing.assert_replicas_equal(models["a"])
