"""What Keras loads into a model, we load, with the same values; unless names forbid it."""

import inspect
import json
import shutil
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from tests.weights import zoo
from tests.weights.nets import KERAS_FORMATS, net, randomized, same, saved, suggested_rename

PUBLIC = Path(__file__).parents[4] / "shared" / "data" / "old-weights"
public = pytest.mark.skipif(not PUBLIC.exists(), reason=f"The public files are not in {PUBLIC}.")
NAMINGS = {
    "automatic": lambda index: False,
    "given": lambda index: True,
    "even": lambda index: index % 2 == 0,
    "odd": lambda index: index % 2 == 1,
}
KERAS_2_FORMATS = ["m.h5", "m.keras", "checkpoint", "saved_model"]
UNTRACKED = ("StackedRNNCells", "checkpoint")


def stack(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts])


def assert_loads_as(expected, target, path, caplog):
    target.set_weights([np.zeros_like(weight) for weight in target.get_weights()])
    caplog.clear()
    report = dd.load_into(target, path)
    pairs = zip(target.weights, expected.weights, strict=True)
    assert [found.path for found, wanted in pairs if not np.array_equal(found, wanted)] == []
    assert report.untouched == [] and caplog.messages == []


@pytest.fixture(scope="module")
def keras_2(tmp_path_factory):
    """Files that peers/keras2_samples.py saved with Keras 2."""
    folder = tmp_path_factory.mktemp("keras2")
    shutil.unpack_archive(Path(__file__).parents[2] / "samples" / "keras2" / "files.zip", folder)
    return folder, json.loads((folder / "facts.json").read_text())


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ("even", "odd"),
        ("automatic", "automatic"),
        ("given", "given"),
        ("odd", "even"),
    ],
)
@pytest.mark.slow
def test_every_layer_loads_from_what_keras_3_saves(ours, theirs, tmp_path, caplog):
    labels = list(zoo.makers(keras))
    source = zoo.numbered(zoo.zoo(keras, labels, NAMINGS[ours]))
    target = zoo.zoo(keras, labels, NAMINGS[theirs])
    for kind in ("weights.h5", "keras", "h5"):
        path = saved(source, tmp_path / "m", kind)
        target.load_weights(path)
        assert same(target, source)
        assert_loads_as(source, target, path, caplog)


@pytest.mark.parametrize(
    "kind",
    [
        "checkpoint",
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("saved_model", "export", "shards")),
    ],
)
def test_every_layer_loads_from_the_other_files_of_keras_3(kind, tmp_path, caplog):
    # tf.train.Checkpoint does not find the cells of a stack, and so stores none of them.
    labels = [label for label in zoo.makers(keras) if (label, kind) != UNTRACKED]
    source, path = zoo.numbered(zoo.zoo(keras, labels, NAMINGS["even"])), tmp_path / "m"
    if kind == "checkpoint":
        tf.train.Checkpoint(model=source).write(path)
    elif kind == "saved_model":
        tf.saved_model.save(source, path)
    elif kind == "export":
        source.export(path, verbose=False)
    else:
        source.save_weights(path := tmp_path / "m.weights.json", max_shard_size=1e-6)
    assert_loads_as(source, zoo.zoo(keras, labels, NAMINGS["odd"]), path, caplog)


def test_the_seeds_in_an_exported_model_are_not_taken_for_layers(tmp_path, caplog):
    source, target = (
        randomized(stack((3,), layers.Dense(3), layers.Dropout(0.5), layers.Dense(3)), seed)
        for seed in range(2)
    )
    source.export(tmp_path, verbose=False)
    assert_loads_as(source, target, tmp_path, caplog)


@pytest.mark.slow
def test_the_zoo_has_every_layer_of_keras_that_makes_weights():
    def makes_weights(kind):
        own = [base for base in kind.__mro__ if issubclass(base, keras.Layer)][:-1]
        return any("self.add_weight(" in inspect.getsource(base) for base in own)

    kinds = [kind for kind in vars(layers).values() if inspect.isclass(kind)]
    makers = {kind for kind in kinds if issubclass(kind, keras.Layer) and makes_weights(kind)}
    covered = {getattr(layers, label, None) for label in [*zoo.makers(keras), "RNN"]}
    assert len(makers) > 25
    assert makers - covered <= {layers.JaxLayer, layers.FlaxLayer}


@pytest.mark.parametrize(
    "files, naming",
    [
        ("even", "odd"),
        ("traced", "given"),
        ("odd", "even"),
        ("odd", "odd"),
        ("even", "automatic"),
    ],
)
@pytest.mark.slow
def test_every_layer_loads_from_what_keras_2_saved(keras_2, files, naming, caplog):
    folder, facts = keras_2
    labels = zoo.TRACED if files == "traced" else facts["labels"]
    expected, target = (zoo.zoo(keras, labels, NAMINGS[naming]) for _ in range(2))
    expected.load_weights(folder / files / "m.h5")
    for kind in KERAS_2_FORMATS:
        assert_loads_as(expected, target, folder / files / kind, caplog)


@pytest.mark.parametrize("kind", KERAS_2_FORMATS)
def test_a_subclassed_model_computes_what_it_did_in_keras_2(keras_2, kind, caplog):
    folder, facts = keras_2
    # Keras 2's own files know these layers by position, so there their order has to stay.
    for reverse in (False, kind not in ("m.h5", "m.keras")):
        model = zoo.subclassed(keras, reverse)
        assert dd.load_into(model, folder / "subclassed" / kind).untouched == []
        np.testing.assert_allclose(model(np.float32(facts["x"])), facts["y"], rtol=1e-5)
    assert caplog.messages == []


@pytest.mark.parametrize("kind", ["m.h5", "checkpoint"])
def test_a_layer_of_keras_2_loads_by_name_into_another_model(keras_2, kind, caplog):
    folder, _ = keras_2
    names = ["GRU", "TimeDistributed", "DepthwiseConv2D", "StackedRNNCells"]
    target = zoo.zoo(keras, names, NAMINGS["given"])
    dd.load_into(target, dd.Source(folder / "even" / kind, include=[f"my{n}/*" for n in names]))
    with h5py.File(folder / "even" / "m.h5") as file:
        for layer in (target.get_layer(f"my{name}") for name in names):
            stored = [file[layer.name][key] for key in file[layer.name].attrs["weight_names"]]
            assert all(map(np.array_equal, stored, layer.weights))
    assert caplog.messages == []


def crossed(seed, late_first):
    """Two layers, of which the one made later may come first, alone and in a nested model."""
    made = [layers.Dense(3) for _ in range(4)]
    one, two, three, four = made[::-1] if late_first else made
    return randomized(stack((3,), one, two, stack((3,), three, four)), seed)


@pytest.mark.parametrize("kind", ["weights.h5", "h5", "ckpt"])
def test_the_order_in_the_model_counts_and_not_that_of_creation(kind, tmp_path, caplog):
    source = crossed(0, late_first=False)
    assert_loads_as(source, crossed(1, True), saved(source, tmp_path / "m", kind), caplog)


def test_nested_automatic_layers_that_were_frozen_only_in_the_file_need_a_rename(tmp_path):
    source, target = crossed(0, False), crossed(1, False)
    source.layers[2].layers[0].trainable = False
    path = saved(source, tmp_path / "m", "h5")
    with pytest.raises(ValueError, match="out of the order of their numbers") as caught:
        dd.load_into(target, path)
    dd.load_into(target, dd.Source(path, rename=suggested_rename(caught.value)))
    assert same(target, source)


@pytest.mark.parametrize("output", ["out", "out.npz", "out.safetensors"])
@pytest.mark.parametrize("kind", ["weights.h5", "h5", "ckpt"])
def test_a_merge_keeps_the_order_of_the_layers(kind, output, tmp_path, caplog):
    source = crossed(0, late_first=False)
    dd.merge(saved(source, tmp_path / "m", kind), tmp_path / output)
    assert_loads_as(source, crossed(1, True), tmp_path / output, caplog)


def test_a_mean_of_keras_2_files_pairs_layers_by_their_order_in_the_model(tmp_path):
    def build(seed, step):
        return randomized(stack((3,), *[layers.Dense(3), layers.Dense(3)][::step]), seed)

    one, other, target = build(0, 1), build(1, -1), build(2, -1)
    paths = [saved(model, tmp_path / model.name, "h5") for model in (one, other)]
    dd.merge(paths, tmp_path / "out.npz", on_conflict="mean")
    dd.load_into(target, tmp_path / "out.npz")
    for a, b, mean in zip(one.weights, other.weights, target.weights, strict=True):
        np.testing.assert_allclose(mean, (a + b) / 2, rtol=1e-6)


@pytest.mark.parametrize("name", ["merged", "merged.npz", "merged.safetensors"])
def test_layer_notes_of_format_2_still_give_the_order(name, caplog):
    """The samples are merges of `crossed(0, late_first=False)`, saved as .h5."""
    path = Path(__file__).parents[2] / "samples" / "notes-v2" / name
    assert_loads_as(crossed(0, False), crossed(1, True), path, caplog)


@pytest.mark.parametrize("kind", ["weights.h5", "h5", "ckpt"])
def test_a_layer_that_two_nested_models_share_loads(kind, tmp_path, caplog):
    def build(seed):
        x, shared = keras.Input((3,)), layers.Dense(3)
        towers = [stack((3,), shared, layers.Dense(3)) for _ in range(2)]
        return randomized(keras.Model(x, [tower(x) for tower in towers]), seed)

    source = build(0)
    assert_loads_as(source, build(1), saved(source, tmp_path / "m", kind), caplog)


@pytest.mark.parametrize("dtype", ["int8", "float8"])
def test_quantized_layers_load(dtype, tmp_path, caplog):
    source, target = net("a", None), net("a", None, seed=1)
    for model in (source, target):
        model.quantize(dtype)
    assert_loads_as(source, target, saved(source, tmp_path / "m"), caplog)


@pytest.mark.parametrize("kind", KERAS_FORMATS)
@pytest.mark.parametrize("stored", [("enc",), ("enc", None), (None, None)])
def test_a_head_alone_never_gets_the_encoders_weights(kind, stored, tmp_path):
    path = saved(net(*stored), tmp_path / "m", kind)
    for head in [net("head", seed=1)] + [net(None, seed=1)] * (len(stored) > 1):
        with pytest.raises(ValueError, match=r"[Rr]ename"):
            dd.load_into(head, path)
        assert same(head, net("head", seed=1))


def test_a_part_of_a_checkpoint_is_not_taken_for_the_whole_model(tmp_path):
    parts = tf.train.Checkpoint(encoder=net(None), head=net(None, None))
    with pytest.raises(ValueError, match=r"[Rr]ename"):
        dd.load_into(net(None), parts.write(tmp_path / "m"))
    target = net(None, seed=1)
    dd.load_into(target, dd.Source(tmp_path / "m", include="encoder/*"))
    assert same(target, parts.encoder)


BUILDS = {
    "keras2_lstm": lambda path: stack((4, 1), layers.LSTM(6)),
    "keras2_bilstm": lambda path: stack((4, 10), layers.Bidirectional(layers.LSTM(10))),
    "keras1_batchnorm": lambda path: stack(
        (100,),
        layers.Dense(490),
        layers.Reshape((7, 7, 10)),
        layers.BatchNormalization(name="norm"),
        layers.Conv2D(5, 3, name="out"),
    ),
    "xception": lambda path: keras.models.load_model(path, compile=False),
}


@public
@pytest.mark.parametrize("name", BUILDS)
def test_public_files_load_as_keras_loads_them(name, caplog):
    [path] = (PUBLIC / name).iterdir()
    expected = BUILDS[name](path)
    with dd.open_weights(path):  # Which must not keep Keras from opening it.
        expected.load_weights(path)
    assert_loads_as(expected, BUILDS[name](path), path, caplog)


@public
def test_the_double_bias_of_a_cudnn_lstm_is_reported():
    model = stack((5, 100), layers.LSTM(128, name="rnn_1"))
    with pytest.raises(ValueError, match=r"rnn_1/lstm_cell/bias.*\(1024,\)"):
        dd.load_into(model, PUBLIC / "textgenrnn")


@public
@pytest.mark.parametrize("name", ["damper_ckpt", "damper_savedmodel/variables/variables"])
def test_a_public_subclassed_model_loads_into_every_instance(name):
    reader = tf.train.load_checkpoint(str(PUBLIC / name))
    keys = {
        part: f"{part}/kernel/.ATTRIBUTES/VARIABLE_VALUE" for part in ("out", "HL1", "HL2", "HL3")
    }
    kernels = {part: reader.get_tensor(key) for part, key in keys.items()}
    for _ in range(2):
        model = keras.Model()
        for part, kernel in kernels.items():
            setattr(model, part, layers.Dense(kernel.shape[1]))
            getattr(model, part).build((None, len(kernel)))
        assert dd.load_into(model, PUBLIC / name.split("/")[0]).untouched == []
        assert all(np.array_equal(getattr(model, p).kernel, k) for p, k in kernels.items())
