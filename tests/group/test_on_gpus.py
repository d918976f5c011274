"""A group on TensorFlow's GPU runtime, whose kernels compute nothing here."""

import keras
import numpy as np
import pytest

import distdispatch as dd
from tests import toys
from tests.gpu.cases import counted, on_null_gpus

X, Y = toys.arrays(rows=8)


def build():
    layers = [keras.layers.Normalization(), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile("adam", "mse", metrics=["mae"])
    return model


class Indexed(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X, Y


@pytest.mark.slow
@on_null_gpus(4, seconds=90)
def test_a_group_learns_serves_and_loads_on_its_own_gpus_alone(tmp_path):
    devices, dataset = ["GPU:2", "GPU:3"], toys.dataset((X, Y), 4)
    with counted() as counts, dd.ModelGroup({"a": build, "b": build}, devices=devices) as group:
        for data in [(X, Y), [(X, Y)], dataset, Indexed()]:
            group.learn(data, validation_data=(X, Y))
            assert len(group.wait()["b"]["val_loss"]) == 1
        group.learn({"a": [], "b": (X, Y)})
        with pytest.raises(ValueError, match="model 'a'"):
            group.wait()
        group.save_weights(tmp_path)
        group.load_weights(tmp_path)
        assert group.predict("b", X).value.shape == (8, 1) and group.generation == 4
        assert [m.weights[0].value.device[-5:] for m in group.models.values()] == [
            "GPU:2",
            "GPU:3",
        ]
    assert np.flatnonzero(counts.launches).tolist() == [2, 3], counts
    assert not counts.writes[:2].any() and not counts.peer_copies.any(), counts
