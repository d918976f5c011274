"""Null GPUs copy values and compute none, so these tests follow the work and the copies."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from distdispatch.cli.main import main
from tests.exporting.reading import nodes_of, stored_shapes
from tests.gpu.cases import command_on_null_gpus, counted, on_null_gpus, run_on_null_gpus
from tests.toys import arrays, assert_identical, built, dataset, heads, state_of

pytestmark = pytest.mark.slow

X, Y = arrays()
JOBS_GPUS = ["GPU:1", "GPU:2"]


@pytest.mark.parametrize("micro_batch", [None, 2])
@on_null_gpus(3)
def test_predictions_and_affinity_use_every_gpu_of_the_job_and_no_other(micro_batch):
    models = built(dd.mirrored_strategy(JOBS_GPUS), heads, "adam")
    trainer = dd.Trainer(models, dataset(), micro_batch=micro_batch)
    data, before = dataset(X), state_of(models)
    with counted() as predicting:
        found = trainer.predict(data)
    assert {name: outputs.shape for name, outputs in found.items()} == {"a": (11, 1), "b": (11, 1)}
    with counted() as comparing:
        assert trainer.affinity(batches=2).keys() == {"a", "b"}
    assert comparing.sums[1:3].all()
    for counts in (predicting, comparing):
        assert counts.launches[1:3].all() and not counts.launches[0]
    assert_identical(state_of(models), before)


def test_an_export_from_gpus_runs_on_a_cpu(tmp_path):
    ids = np.array([[1, 2, 3], [4, 5, 6]], "i")

    def build():
        parts = [layers.Embedding(9, 4), layers.Bidirectional(layers.LSTM(2)), layers.Dense(1)]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *parts])
        model.compile("adam", "mse")
        return model

    def export():
        model = built(dd.mirrored_strategy(JOBS_GPUS), build)
        dd.Trainer({"a": model}, [(ids, Y[:2])], shard_optimizer=True)
        model.set_weights(weights)
        dd.export({"a": model}, tmp_path / "model")

    expected = build()
    weights = expected.get_weights()
    run_on_null_gpus(3, export)
    assert not any(node.device or "Cudnn" in node.op for node in nodes_of(tmp_path / "model"))
    assert stored_shapes(tmp_path / "model") == sorted(list(w.shape) for w in weights)
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_allclose(
        loaded.signatures["a"](inputs=ids)["output_0"], expected(ids), atol=1e-6
    )


def test_evaluate_takes_the_gpus_that_it_is_given_and_export_takes_none(tmp_path):
    def export():
        with counted() as counts:
            assert main(["export", run, f"--output={tmp_path / 'model'}"]) == 0
        return counts

    run = str(tmp_path / "run")
    assert main(["run", "digits", "--steps=1", "--devices=1", f"--run_dir={run}"]) == 0
    flags = "--devices=GPU:1,GPU:2", "--task=digit"
    report, counts = command_on_null_gpus(3, "evaluate", run, *flags)
    assert list(report["eval"]) == ["digit"]
    assert counts.launches[1:3].all() and not counts.allocations[0]
    assert not run_on_null_gpus(3, export).allocations.any()
    assert len(stored_shapes(tmp_path / "model")) == 10
