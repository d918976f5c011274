"""Every worker gets all the predictions, and the chief alone exports."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.processes import isolated
from tests.toys import arrays, built, dataset, heads

X, _ = arrays()


def predicting(strategy, folder):
    models = built(strategy, heads)
    trainer = dd.Trainer(models, dataset(), micro_batch={"b": 2})

    def own_shard(context):
        return [[X[:3], X[5:6]], [X[3:5]]][context.input_pipeline_id]

    found = trainer.predict(dataset(X)), trainer.predict({"a": own_shard})["a"]
    dd.export(models, folder / "model")
    return found


@isolated
def on_two_workers(folder):
    return dd.testing.run_workers(functools.partial(predicting, folder=folder), 2, timeout=100)


@pytest.mark.slow
def test_rows_come_back_in_order_on_every_worker(tmp_path):
    expected = {name: model(X) for name, model in heads().items()}
    for shared, sharded in on_two_workers(tmp_path):
        for name in "ab":
            np.testing.assert_allclose(shared[name], expected[name], atol=1e-6)
        np.testing.assert_allclose(sharded, expected["a"][:6], atol=1e-6)
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_allclose(
        loaded.signatures["b"](inputs=X)["output_0"], expected["b"], atol=1e-6
    )
