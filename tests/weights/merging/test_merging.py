import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from tests.weights.nets import net, npz, same, saved, saver_file


def column(value):
    return np.full((3, 1), value, "f")


def saver_restores(prefix, names):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = {name: tf.compat.v1.Variable(column(0), name=name) for name in names}
        tf.compat.v1.train.Saver().restore(session, str(prefix))
        return {name: value[0, 0] for name, value in session.run(variables).items()}


def own_reader(path):
    if path.suffix == ".npz":
        return dict(np.load(path))
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    return {
        name: np.asarray(tf.train.load_variable(str(path), name))
        for name, _ in tf.train.list_variables(str(path))
    }


@pytest.fixture
def a_and_b(tmp_path):
    a = saver_file(tmp_path / "a" / "m", {"w1": column(1), "w2": column(2)})
    return a, saver_file(tmp_path / "b" / "m", {"w2": column(20), "w3": column(30)})


def test_the_later_source_wins_in_a_checkpoint_that_a_saver_restores(a_and_b, tmp_path):
    a, b = a_and_b
    before = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    report = dd.merge([a, b], tmp_path / "d" / "m")
    latest = tf.train.latest_checkpoint(tmp_path / "d")
    assert saver_restores(latest, ["w1", "w2", "w3"]) == {"w1": 1, "w2": 20, "w3": 30}
    assert (report.origin, report.overridden) == ({"w1": a, "w2": b, "w3": b}, ["w2"])
    assert before == {file: file.read_bytes() for file in before}


def test_exclusion_and_the_other_rules_for_conflicts(a_and_b, tmp_path):
    a, b = a_and_b
    assert dd.merge([a, dd.Source(b, exclude=["w2"])], tmp_path / "x").overridden == []
    dd.merge([a, b], tmp_path / "y", on_conflict="first")
    assert (
        saver_restores(tmp_path / "x", ["w2"])
        == saver_restores(tmp_path / "y", ["w2"])
        == {"w2": 2}
    )
    with pytest.raises(ValueError, match="Several sources hold 'w2'"):
        dd.merge([a, b], tmp_path / "z", on_conflict="error")


def test_a_variable_in_no_source_keeps_its_value_and_is_reported(a_and_b):
    d = {name: tf.Variable(column(-1), name=name) for name in ("w1", "w2", "w4")}
    for target in (d, list(d.values())):
        report = dd.load_into(target, a_and_b)
        assert [variable[0, 0] for variable in d.values()] == [1, 20, -1]
        assert (report.untouched, report.unused) == (["w4"], ["w3"])


def test_a_prefix_per_source_keeps_two_networks_with_the_same_names(tmp_path):
    models = [net("enc", None, seed=seed) for seed in (0, 1)]
    paths = [saved(model, tmp_path / str(i)) for i, model in enumerate(models)]
    dd.merge(
        [dd.Source(paths[0], prefix="a/"), dd.Source(paths[1], prefix="b/")], tmp_path / "both.npz"
    )
    target = net("enc", None, seed=2)
    with pytest.raises(ValueError, match="ambiguous"):
        dd.load_into(target, tmp_path / "both.npz")
    for name, model in zip("ab", models, strict=True):
        dd.load_into(
            target, dd.Source(tmp_path / "both.npz", include=f"{name}/*", rename={name: ""})
        )
        assert same(target, model)


@pytest.mark.parametrize("output", ["out", "out.npz", "out.safetensors"])
def test_dtypes_and_layouts_survive_in_each_formats_own_reader(output, tmp_path):
    values = {
        dtype: np.arange(6).reshape(2, 3).astype(dtype)
        for dtype in ("float16", "float64", "int64", "uint8", "bool")
    }
    values |= {
        "scalar": np.array(3, "int32"),
        "none": np.zeros((0, 2), "f"),
        "turned": np.arange(6.0).reshape(2, 3).T,
    }
    dd.merge([npz(tmp_path / "in", **values, big=np.arange(3, dtype=">f4"))], tmp_path / output)
    found = own_reader(tmp_path / output)
    for name, value in {**values, "big": np.arange(3, dtype="f")}.items():
        np.testing.assert_array_equal(found[name], value, strict=True)
        np.testing.assert_array_equal(dd.open_weights(tmp_path / output)[name], value, strict=True)


def test_bfloat16_and_strings_survive_or_are_refused(tmp_path):
    half = np.array([1.5, -2], ml_dtypes.bfloat16)
    path = saver_file(tmp_path / "in", {"half": half, "words": ["a", "é"], "word": "b"})
    dd.merge([path], tmp_path / "out")
    dd.merge([dd.Source(path, include="half")], tmp_path / "out.safetensors")
    dd.merge([dd.Source(path, include="word*")], tmp_path / "out.npz")
    dd.merge([tmp_path / "out.npz", npz(tmp_path / "raw", half=half)], tmp_path / "back")
    for name in ("out", "out.safetensors", "back"):
        np.testing.assert_array_equal(own_reader(tmp_path / name)["half"], half, strict=True)
    for name in ("out", "out.npz", "back"):
        assert own_reader(tmp_path / name)["words"].tolist() == [b"a", "é".encode()]
    for name, dtype in (("no.npz", "bfloat16"), ("no.safetensors", "string")):
        with pytest.raises(ValueError, match=f"cannot hold {dtype}"):
            dd.merge([path], tmp_path / name)


def module(**values):
    return tf.train.Checkpoint(
        **{k: v if hasattr(v, "save") else tf.Variable(v) for k, v in values.items()}
    )


def test_object_checkpoints_merge_into_one_that_restores_by_object(tmp_path):
    shared = module(w=1.0, old=5.0)
    a = module(enc=shared, alias=shared, step=7).save(tmp_path / "a")
    b = module(dec=module(w=2.0), enc=module(b=3.0)).save(tmp_path / "b")
    sources = [
        dd.Source(a, rename={"alias/old": "dec/new"}),
        b,
        dd.Source(b, include="dec", prefix="twin/"),
    ]
    dd.merge(sources, tmp_path / "out", on_conflict="error")
    inner = module(w=0.0, b=0.0)
    target = module(
        enc=inner, alias=inner, dec=module(w=0.0, new=0.0), twin=module(dec=module(w=0.0)), step=0
    )
    target.restore(str(tmp_path / "out")).assert_consumed()
    assert [inner.w, inner.b, target.dec.w, target.dec.new, target.twin.dec.w, target.step] == [
        1,
        3,
        2,
        5,
        2,
        7,
    ]


def trained(seed):
    model = net("enc", "head", seed=seed)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.apply([tf.ones(weight.shape) * (seed + 1) for weight in model.weights])
    return model


@pytest.mark.parametrize("with_state", [False, True])
def test_optimizer_state_is_left_out_unless_asked_for(with_state, tmp_path):
    model, target = trained(0), trained(1)
    fresh = [variable.numpy() for variable in target.optimizer.variables]
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(tmp_path / "a")
    dd.merge([dd.Source(path, optimizer_state=with_state)], tmp_path / "out")
    tf.train.Checkpoint(model=target, optimizer=target.optimizer).read(
        str(tmp_path / "out")
    ).expect_partial()
    assert same(target, model)
    for found, expected in zip(
        target.optimizer.variables, model.optimizer.variables if with_state else fresh, strict=True
    ):
        np.testing.assert_array_equal(found, expected)


def test_slot_variables_of_a_tensorflow_1_optimizer_survive(tmp_path):
    def made(gradient):
        root = module(w=1.0)
        root.optimizer = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
        root.optimizer.apply_gradients([(tf.constant(gradient), root.w)])
        return root

    path, target = made(4.0).write(tmp_path / "a"), made(1.0)
    assert list(dd.merge([path], tmp_path / "plain").origin) == ["w"]
    dd.merge([dd.Source(path, optimizer_state=True)], tmp_path / "out")
    target.read(str(tmp_path / "out")).assert_consumed()
    assert target.optimizer.get_slot(target.w, "momentum") == 4
    names = ["w", "w/Adam", "w/Adam_1", "beta1_power", "global_step", "x/Adam"]
    path = saver_file(tmp_path / "v1", dict.fromkeys(names, 1.0))
    assert set(dd.merge([path], tmp_path / "v1.npz").origin) == {"w", "global_step", "x/Adam"}


def test_one_models_keras_files_merge_into_one_that_keras_loads(tmp_path):
    a, b, target = trained(0), trained(1), net("enc", "head", seed=2)
    sources = [
        saved(a, tmp_path / "a"),
        dd.Source(saved(b, tmp_path / "b", "keras"), include="head/*"),
    ]
    dd.merge(sources, tmp_path / "out.weights.h5")
    target.load_weights(tmp_path / "out.weights.h5")
    assert same(target.layers[0], a.layers[0]) and same(target.layers[1], b.layers[1])
    for wrong in (
        [sources[1]],
        [sources[0], saved(net("head"), tmp_path / "c")],
        [saved(a, tmp_path / "a", "npz")],
    ):
        with pytest.raises(ValueError, match=r"load_into.*save_weights"):
            dd.merge(wrong, tmp_path / "no.weights.h5")


def test_bfloat16_survives_in_a_keras_file(tmp_path):
    model, target = (
        keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, dtype="bfloat16")]) for _ in "ab"
    )
    dd.merge([saved(model, tmp_path / "a")], tmp_path / "out.weights.h5")
    target.load_weights(tmp_path / "out.weights.h5")
    assert same(target, model)


@pytest.mark.parametrize("output", ["out", "out.npz", "out.safetensors"])
def test_layers_keep_their_identity_through_a_merge(output, tmp_path):
    enc, head, target = net("enc"), net("head", seed=1), net("head", "enc", seed=2)
    report = dd.merge([saved(enc, tmp_path / "a"), saved(head, tmp_path / "b")], tmp_path / output)
    dd.load_into(target, tmp_path / output)
    assert report.overridden == [] and same(target.layers[1], enc) and same(target.layers[0], head)


@pytest.mark.parametrize(
    "kinds", list(itertools.combinations(["weights.h5", "h5", "ckpt", "npz"], 2))
)
def test_one_layer_named_in_two_ways_is_never_kept_twice(kinds, tmp_path):
    paths = [saved(net("enc", None, seed=i), tmp_path / "m", kind) for i, kind in enumerate(kinds)]
    if kinds[0] == "weights.h5" and kinds[1] != "h5":
        with pytest.raises(ValueError, match="two ways"):
            dd.merge(paths, tmp_path / "out.npz")
    else:
        report = dd.merge(paths, tmp_path / "out.npz")
        assert len(report.overridden) == len(np.load(tmp_path / "out.npz")) == 4


def test_object_checkpoints_with_layers_in_other_positions_are_refused(tmp_path):
    paths = [
        saved(net(*names), tmp_path / names[0], "ckpt") for names in (["enc", "head"], ["head"])
    ]
    with pytest.raises(ValueError, match="other positions"):
        dd.merge(paths, tmp_path / "out")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.floats(-6e4, 6e4, width=16), st.floats(0.1, 9)), min_size=2, max_size=5)
)
def test_a_mean_is_weighted_in_float64_and_counters_come_last(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("soup")
    sources = [
        dd.Source(npz(folder / str(i), w=np.float16(value), step=i), weight=weight)
        for i, (value, weight) in enumerate(pairs)
    ]
    report = dd.merge(sources, folder / "out.npz", on_conflict="mean")
    values, weights = zip(*pairs, strict=True)
    found = np.load(folder / "out.npz")
    np.testing.assert_allclose(
        found["w"], np.float16(np.average(values, weights=weights)), 1e-3, 1e-7
    )
    assert (found["w"].dtype, found["w"].shape) == (np.float16, ())
    assert (found["step"], report.averaged) == (len(pairs) - 1, ["w"])


def test_unlike_shapes_are_not_averaged(tmp_path):
    with pytest.raises(ValueError, match="'w' cannot be averaged"):
        dd.merge(
            [npz(tmp_path / str(n), w=np.ones(n)) for n in (1, 3)],
            tmp_path / "out",
            on_conflict="mean",
        )


@pytest.mark.parametrize("name", ["out", "out.npz"])
def test_an_output_is_replaced_only_on_request_and_never_if_it_is_a_source(name, tmp_path):
    a, b = (npz(tmp_path / str(value), w=column(value)) for value in (1, 2))
    output = tmp_path / "new [1] é" / name
    dd.merge([a], output)
    files = sorted(output.parent.iterdir())
    with pytest.raises(FileExistsError, match="overwrite"):
        dd.merge([b], output)
    with pytest.raises(ValueError, match="also a source"):
        dd.merge([output, b], output, overwrite=True)
    dd.merge([b], output, overwrite=True, dry_run=True)
    assert dd.open_weights(output)["w"][0] == 1
    dd.merge([b], output, overwrite=True)
    assert dict(dd.open_weights(output)).keys() == {"w"} and dd.open_weights(output)["w"][0] == 2
    assert sorted(output.parent.iterdir()) == files


def test_a_checkpoint_is_whole_after_every_rename_of_an_overwrite(tmp_path, monkeypatch):
    big = {
        value: npz(
            tmp_path / str(value), v=np.full(4 << 20, value, "f"), w=np.full(4 << 20, value, "f")
        )
        for value in (1, 2)
    }
    dd.merge([big[1]], tmp_path / "out" / "m")
    replace, seen = os.replace, []

    def replace_and_look(old, new):
        replace(old, new)
        with dd.open_weights(tmp_path / "out" / "m") as weights:
            seen.append((weights["v"][0], weights["w"][0]))

    monkeypatch.setattr(os, "replace", replace_and_look)
    dd.merge([big[2]], tmp_path / "out" / "m", overwrite=True)
    assert set(seen) == {(1, 1), (2, 2)}


def test_a_killed_merge_leaves_the_old_output_and_the_next_one_sweeps_up(tmp_path):
    source, output = npz(tmp_path / "a", v=column(1), w=column(1)), tmp_path / "out" / "m.npz"
    output.parent.mkdir()
    shutil.copy(npz(tmp_path / "old", w=column(0)), output)
    kill = "lambda done, total: done == total and os.kill(os.getpid(), 9)"
    code = "import os, distdispatch as dd; "
    code += f"dd.merge([{source!r}], {str(output)!r}, overwrite=True, on_progress={kill})"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == -signal.SIGKILL
    assert list(np.load(output)) == ["w"]
    dd.merge([source], output, overwrite=True)
    assert list(output.parent.iterdir()) == [output] and list(np.load(output)) == ["v", "w"]


@pytest.mark.parametrize("name", ["merged", "merged.npz", "merged.safetensors"])
def test_layer_notes_of_format_1_still_lead_to_their_layers(name):
    target = net("head", "enc", seed=2)
    dd.load_into(target, Path(__file__).parents[2] / "samples" / "notes-v1" / name)
    assert same(target.layers[1], net("enc")) and same(target.layers[0], net("head", seed=1))
