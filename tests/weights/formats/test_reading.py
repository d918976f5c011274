import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.weights.nets import net, npz, randomized, same, saved, saver_file

PUBLIC = Path(__file__).parents[4] / "shared" / "data" / "weights"
EXPECTED = json.loads((PUBLIC / "expected.json").read_text()) if PUBLIC.exists() else []
W = np.arange(6, dtype="f").reshape(3, 2)


@pytest.mark.parametrize("sample", EXPECTED, ids=lambda sample: sample["name"])
def test_files_from_other_projects_hold_what_their_own_readers_found(sample, tmp_path):
    weights = dd.open_weights(PUBLIC / sample["relative_path"])
    dd.merge([dd.Source(PUBLIC / sample["relative_path"], optimizer_state=True)], tmp_path / "copy")
    for file in (weights, dd.open_weights(tmp_path / "copy")):
        assert len(file) == len(sample["tensors"])
        for tensor in sample["tensors"]:
            array = file[tensor["name"]]
            assert (list(array.shape), array.dtype.name) == (tensor["shape"], tensor["dtype"])
            assert array.astype("d").sum() == pytest.approx(tensor["sum"], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_partitioned_and_half_tensors_are_read_from_both_saver_layouts(version, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        parts = v1.fixed_size_partitioner(2)
        v1.get_variable(
            "table", W.shape, initializer=v1.constant_initializer(W[0]), partitioner=parts
        )
        v1.Variable(W.astype("float16"), name="half")
        session.run(v1.global_variables_initializer())
        whole = np.concatenate(session.run(v1.global_variables()[:2]))
        prefix = v1.train.Saver(write_version=version).save(session, str(tmp_path / "m"))
    weights = dd.open_weights(prefix)
    np.testing.assert_array_equal(weights["table"], whole)
    np.testing.assert_array_equal(weights["half"], W.astype("float16"), strict=True)


@pytest.mark.parametrize(
    "part", ["", "m-7", "m-7.index", "m-7.meta", "m-7.data-00000-of-00001", "checkpoint"]
)
def test_a_checkpoint_opens_by_any_of_its_paths_in_a_copied_folder(part, tmp_path):
    saver_file(tmp_path / "é" / "m-3", {"w": W * 0})
    saver_file(tmp_path / "é" / "m-7", {"w": W})
    copy = shutil.copytree(tmp_path / "é", tmp_path / "runs é [1]")
    saver_file(tmp_path / "é" / "m-7", {"w": W + 1})
    np.testing.assert_array_equal(dd.open_weights(copy / part)["w"], W)


def test_a_format_is_known_by_content_whatever_the_extension(tmp_path):
    for path in (npz(tmp_path / "a", w=W), saved(net("w"), tmp_path / "b", "keras")):
        expected = list(dd.open_weights(path))
        assert (
            list(dd.open_weights(shutil.copy(path, tmp_path / Path(path).name.upper()))) == expected
        )


def test_keras_files_open_sharded_unzipped_and_zipped_again(tmp_path):
    model = net("enc", "head", widths={"enc": 64, "head": 4})
    model.save_weights(tmp_path / "s.weights.h5", max_shard_size=1.2e-6)
    assert len(list(tmp_path.glob("s_*.h5"))) > 1
    model.save(tmp_path / "folder", zipped=False)
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path, "folder")
    for path in ("s.weights.json", "s.weights.h5", "s_00001.weights.h5", "folder", again):
        target = net("enc", "head", widths={"enc": 64, "head": 4}, seed=1)
        dd.load_into(target, tmp_path / path)
        assert same(target, model)


def test_a_saved_model_loads_into_the_model_that_exported_it(tmp_path):
    model, target = net("enc", "head"), net("enc", "head", seed=1)
    tf.saved_model.save(model, tmp_path / "export")
    dd.load_into(target, tmp_path / "export")
    assert same(target, model)


def test_an_exported_keras_model_loads(tmp_path):
    model, target = net("enc", "head"), net("enc", "head", seed=1)
    model.export(tmp_path / "export", verbose=False)
    dd.load_into(target, tmp_path / "export")
    assert same(target, model)


@pytest.mark.parametrize("kind", ["weights.h5", "keras", "h5", "npz", "safetensors", "ckpt"])
@pytest.mark.parametrize("fault", ["cut", "empty", "foreign", "Git LFS"])
def test_a_bad_file_is_named(kind, fault, tmp_path):
    if kind == "safetensors":
        dd.merge([npz(tmp_path / "a", w=W)], path := tmp_path / "bad.safetensors")
    else:
        path = saved(
            randomized(keras.Sequential([keras.Input((40,)), keras.layers.Dense(400)]), 0),
            tmp_path / "bad",
            kind,
        )
    file = max(tmp_path.glob("bad*"), key=lambda file: file.stat().st_size)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    content = {
        "cut": file.read_bytes()[: file.stat().st_size * 3 // 4],
        "empty": b"",
        "foreign": b"<html>" * 9,
    }
    file.write_bytes(content.get(fault, pointer))
    with pytest.raises(ValueError, match=f"bad.{kind}.*{fault * (fault == 'Git LFS')}"):
        dd.open_weights(path)


def test_a_header_that_claims_too_much_is_refused_at_once(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    with h5py.File(tmp_path / "a.weights.h5", "w") as root:
        root.create_dataset(
            "layers/dense/vars/0", (10**6, 10**6), "f", chunks=(8, 8), compression="gzip"
        )
    text = json.dumps({"w": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}})
    (tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode())
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=path.name):
            dd.open_weights(path)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_never_leads_to_another_file(way, tmp_path):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as root:
        root["w"] = W
    with h5py.File(tmp_path / "a.weights.h5", "w") as root:
        if way == "link":
            root["vars/0"] = h5py.ExternalLink(other, "w")
        elif way == "storage":
            root.create_dataset("vars/0", (8,), "u1", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout(W.shape, "f")
            layout[:] = h5py.VirtualSource(other, "w", W.shape)
            root.create_virtual_dataset("vars/0", layout)
    with pytest.raises(ValueError, match="link"):
        dd.open_weights(tmp_path / "a.weights.h5")


def test_objects_in_an_npz_are_never_unpickled(tmp_path):
    weights = dd.open_weights(npz(tmp_path / "a", w=W, extra=np.array([{}])))
    np.testing.assert_array_equal(weights["w"], W)
    with pytest.raises(ValueError, match="never unpickled"):
        weights["extra"]


def test_wrong_paths_and_names_get_the_nearest(tmp_path):
    path = npz(tmp_path / "model", kernel=W)
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*model\.npz"):
        dd.open_weights(tmp_path / "modle.npz")
    with pytest.raises(KeyError, match="Did you mean 'kernel'"):
        dd.open_weights(path)["kernal"]
    npz(tmp_path / "second", kernel=W)
    with pytest.raises(ValueError, match="name one"):
        dd.open_weights(tmp_path)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    dd.merge([npz(tmp_path / "a", w=W)], tmp_path / "a.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"distdispatch\[safetensors\]"):
        dd.open_weights(tmp_path / "a.safetensors")
