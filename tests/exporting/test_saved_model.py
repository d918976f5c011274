"""An export gives what the models give, holds nothing else, and appears whole or not at all."""

import json
import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from tests.exporting.reading import nodes_of, stored_shapes
from tests.processes import python
from tests.toys import arrays, built, dataset, heads, strategy_of

X, Y = arrays()
WITHOUT_US = """
import json, sys
sys.modules["distdispatch"] = None
import tensorflow as tf
loaded = tf.saved_model.load(sys.argv[1])
x = tf.constant(json.loads(sys.argv[2]))
outputs = {name: function(inputs=x)["output_0"] for name, function in loaded.signatures.items()}
print(json.dumps({name: output.numpy().tolist() for name, output in outputs.items()}))
"""


def exported(entries, folder, **options):
    dd.export(entries, folder / "model", **options)
    loaded = tf.saved_model.load(str(folder / "model"))
    return loaded, loaded.signatures


def inputs_of(signature):
    return {name: s.shape.as_list() for name, s in signature.structured_input_signature[1].items()}


def trained(shard_optimizer=False):
    middle = lambda: [layers.BatchNormalization(), layers.Dropout(0.5)]  # noqa: E731
    models = built(strategy_of(2), heads, "adam", middle=middle)
    dd.Trainer(models, dataset(), shard_optimizer=shard_optimizer).train(2)
    return models


def objective(predict_fn):
    scale = tf.Variable(2.0)
    return dd.Objective(
        lambda x: scale * x,
        trains=scale,
        optimizer=keras.optimizers.SGD(),
        predict_fn=predict_fn and (lambda batch: predict_fn(scale, batch)),
    )


@pytest.mark.parametrize("shard_optimizer", [pytest.param(False, marks=pytest.mark.slow), True])
def test_mirrored_models_export_one_copy_of_each_weight_and_nothing_else(shard_optimizer, tmp_path):
    models = trained(shard_optimizer)
    with strategy_of(2).scope():
        dd.export(models, tmp_path / "model")
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    assert set(loaded.signatures) == {"a", "b"}
    for name, model in models.items():
        for rows in (X, X[:1]):
            found = loaded.signatures[name](inputs=rows)["output_0"]
            np.testing.assert_allclose(found, model(rows), atol=1e-6)
    weights = {id(w): list(w.shape) for model in models.values() for w in model.weights}
    assert stored_shapes(tmp_path / "model") == sorted(weights.values())
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.slow
def test_it_runs_without_distdispatch_and_in_saved_model_cli(tmp_path):
    models, folder = trained(), tmp_path / "model"
    models["größe in cm"] = models.pop("b")
    dd.export(models, folder)
    found = json.loads(python("-c", WITHOUT_US, folder, json.dumps(X.tolist())).stdout)
    assert found.keys() == models.keys()
    for name, model in models.items():
        np.testing.assert_allclose(found[name], model(X), atol=1e-6)
    np.save(tmp_path / "x.npy", X)
    python(
        *("-m", "tensorflow.python.tools.saved_model_cli", "run", "--tag_set=serve"),
        *(f"--dir={folder}", "--signature_def=größe in cm", f"--outdir={tmp_path / 'out'}"),
        f"--inputs=inputs={tmp_path / 'x.npy'}",
    )
    served = np.load(tmp_path / "out/output_0.npy")
    np.testing.assert_allclose(served, models["größe in cm"](X), atol=1e-6)


def test_inputs_and_outputs_keep_their_names_and_any_length(tmp_path):
    with strategy_of(2).scope():
        ids = keras.Input((None,), dtype="int32", name="token-ids")
        extra = keras.Input((3,))
        tags = layers.Embedding(9, 3)(ids) + extra[:, None]
        model = keras.Model([ids, extra], {"tags": tags, "more": [extra * 2, extra * 3]})
    _, signatures = exported({"two words": model}, tmp_path)
    assert inputs_of(signatures["two words"]) == {"token_ids": [None, None], "inputs_1": [None, 3]}
    for length in (1, 4):
        rows = np.arange(2 * length, dtype="i").reshape(2, -1)
        found = signatures["two words"](token_ids=rows, inputs_1=X[:2])
        assert found.keys() == {"tags", "more_0", "more_1"}
        np.testing.assert_allclose(found["tags"], model([rows, X[:2]])["tags"], atol=1e-6)
        np.testing.assert_allclose(found["more_1"], X[:2] * 3)


def test_an_objective_takes_only_what_its_predict_fn_reads_on_no_fixed_device(tmp_path):
    with dd.mirrored_strategy(["CPU:1", "CPU:2"]).scope():
        table = tf.Variable(X)
        entry = objective(lambda scale, batch: scale * tf.nn.embedding_lookup(table, batch[0]))
    ids = np.array([[0, 1, 2], [3, 4, 5]])
    _, signatures = exported({"a": entry}, tmp_path, inputs={"a": (ids, Y[:2])})
    assert inputs_of(signatures["a"]) == {"inputs": [None, None]}
    np.testing.assert_allclose(signatures["a"](inputs=ids.T)["output_0"], 2 * X[ids.T])
    assert not any(node.device for node in nodes_of(tmp_path / "model"))


class Subclassed(keras.Model):
    def __init__(self, middle):
        super().__init__()
        self.embed, self.middle = layers.Embedding(9, 2), middle

    def call(self, batch):
        return self.middle(self.embed(batch["ids"]) * batch["mask"][..., None])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "length"),
    [(lambda x: x, None), (lambda x: tf.reshape(x, [-1, x.shape[1] * 2]), 3)],
    ids=["any length", "one length"],
)
def test_a_batchs_length_is_left_open_unless_the_model_needs_it(middle, length, tmp_path):
    model, batch = Subclassed(middle), {"ids": np.ones((2, 3), "i"), "mask": X[:2]}
    expected = model(batch)
    _, signatures = exported({"a": model}, tmp_path, inputs={"a": batch})
    assert inputs_of(signatures["a"]) == {"ids": [None, length], "mask": [None, length]}
    np.testing.assert_allclose(signatures["a"](**batch)["output_0"], expected)


@pytest.mark.slow
def test_tables_statistics_adapters_and_half_precision_come_along(tmp_path):
    words = layers.TextVectorization(vocabulary=["red", "green"], output_sequence_length=2)
    with strategy_of(2).scope():
        norm = layers.Normalization(mean=[1.0, 2.0], variance=[4.0, 9.0])
        dense = layers.Dense(2, dtype="mixed_bfloat16")
        parts = [words, layers.Embedding(4, 2), norm, dense, layers.Identity(dtype="float32")]
        model = keras.Sequential([keras.Input((), dtype="string", name="text"), *parts])
        dense.enable_lora(1)
    dense.lora_kernel_b.assign([[1.0, -1.0]])
    _, signatures = exported({"a": model}, tmp_path)
    text = tf.constant(["green red", "blue"])
    np.testing.assert_allclose(signatures["a"](text=text)["output_0"], model(text), atol=1e-2)


@pytest.mark.slow
def test_an_own_predict_step_and_a_draw_are_exported(tmp_path):
    class Labelling(keras.Sequential):
        def predict_step(self, x):
            return {"label": tf.argmax(self(x), 1), "noise": keras.random.uniform(tf.shape(x))}

    model = built(strategy_of(2), lambda: Labelling([keras.Input((3,)), layers.Dense(4)]))
    _, signatures = exported({"a": model}, tmp_path)
    first, second = signatures["a"](inputs=X), signatures["a"](inputs=X)
    np.testing.assert_array_equal(first["label"], np.argmax(model(X), 1))
    assert (first["noise"].numpy() != second["noise"].numpy()).all()


def in_python(scale, x):
    return tf.numpy_function(np.sin, [scale * x], tf.float32)


@pytest.mark.parametrize(
    ("entry", "inputs", "cause"),
    [
        (lambda: objective(None), {}, "'a' is an Objective.*predict_fn"),
        (lambda: objective(tf.multiply), {}, r"inputs=\{'a': batch\}"),
        (lambda: objective(tf.multiply), {"b": X}, "'b', which is not an entry"),
        (lambda: objective(in_python), {"a": tf.TensorSpec([None, 3])}, "calls Python"),
        (lambda: objective(tf.multiply), {"a": tf.ragged.constant([[1.0], []])}, "takes a ragged"),
        (lambda: keras.Sequential([layers.Dense(1)]), {"a": X}, "'a' is not built"),
        (lambda: tf.sin, {}, "cannot be exported"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_nothing(entry, inputs, cause, tmp_path):
    with pytest.raises((TypeError, ValueError), match=cause):
        dd.export({"a": entry()}, tmp_path / "model", inputs=inputs)
    assert not os.listdir(tmp_path)


def test_only_a_saved_model_is_replaced_and_only_by_a_whole_one(tmp_path, monkeypatch):
    def export(name, **options):
        entries, inputs = {name: objective(tf.multiply)}, {name: X}
        dd.export(entries, tmp_path / "model", inputs=inputs, **options)

    def fail(temporary, final):
        raise OSError(28, "No space left on device")

    export("old")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export("new")
    (tmp_path / "model/notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"'notes\.txt'"):
        export("new", overwrite=True)
    (tmp_path / "model/notes.txt").unlink()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="model: No space left"):
        patch.setattr("distdispatch.atomic.publish", fail)
        export("new", overwrite=True)
    assert list(tf.saved_model.load(str(tmp_path / "model")).signatures) == ["old"]
    export("new", overwrite=True)
    assert list(tf.saved_model.load(str(tmp_path / "model")).signatures) == ["new"]
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("on_terminal", [True, False])
def test_only_a_terminal_sees_progress(on_terminal, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    monkeypatch.setenv("TERM", "xterm")
    entries = {"[a]": objective(tf.multiply)}
    dd.Trainer(entries, [X]).predict(dataset(X))
    dd.export(entries, tmp_path / "model", inputs={"[a]": X})
    shown = capsys.readouterr().err
    assert [text in shown for text in ("3/3", "predicting '[a]'", "writing model")] == [
        on_terminal
    ] * 3
