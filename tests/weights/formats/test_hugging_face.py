"""Folders as Hugging Face has them: shards with an index, several formats, and pickles."""

import json
import pickle
import zipfile

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import distdispatch as dd

VALUES = {"a.weight": np.ones((2, 3), "f"), "b.weight": np.arange(4.0), "b.count": np.array(7)}
HOMES = {"a.weight": "m-1.safetensors", "b.weight": "m-2.safetensors", "b.count": "m-2.safetensors"}
INDEX = "model.safetensors.index.json"


def write_index(folder, homes, encoding="utf-8"):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}), encoding)


@pytest.fixture
def folder(tmp_path):
    """As in the hub's cache, each shard is a link to a file elsewhere."""
    (folder := tmp_path / "snapshot").mkdir()
    for home in set(HOMES.values()):
        own = {name: array for name, array in VALUES.items() if HOMES[name] == home}
        save_file(own, tmp_path / home, {"format": "pt"})
        (folder / home).symlink_to(tmp_path / home)
    write_index(folder, HOMES)
    (folder / "config.json").write_text("{}")
    (folder / "tf_model.h5").write_text("The same weights in another format.")
    return folder


@pytest.mark.parametrize("part, encoding", [("", "utf-8"), (INDEX, "utf-8-sig"), ("", "utf-16")])
def test_shards_are_read_and_merged_by_their_index_or_folder(folder, part, encoding, tmp_path):
    write_index(folder, HOMES, encoding)
    np.testing.assert_equal(dict(dd.open_weights(folder / part)), VALUES)
    dd.merge(folder / part, tmp_path / "one.safetensors")
    with safe_open(tmp_path / "one.safetensors", "numpy") as file:
        np.testing.assert_equal({name: file.get_tensor(name) for name in VALUES}, VALUES)
        assert file.metadata() == {"format": "pt"}
    with pytest.raises(ValueError, match="also a source"):
        dd.merge(folder / part, folder / "m-1.safetensors", overwrite=True)


def test_a_models_folder_means_its_safetensors(folder):
    (folder / INDEX).unlink()
    (folder / "m-1.safetensors").rename(folder / "model.safetensors")
    assert list(dd.open_weights(folder)) == ["a.weight"]


@pytest.mark.parametrize(
    "home, message",
    [
        ("../m-1.safetensors", "outside its folder"),
        ("sub/../../m-1.safetensors", "outside its folder"),
        ("..\\m-1.safetensors", "outside its folder"),
        ("{parent}/m-1.safetensors", "outside its folder"),
        ("m-3.safetensors", "shard 'm-3.safetensors' is missing"),
        ("m-2.safetensors", "'a.weight' in 'm-2.safetensors', which lacks it"),
        ("config.json", r"config\.json: it is damaged"),
    ],
)
def test_a_bad_index_is_refused(folder, home, message):
    write_index(folder, HOMES | {"a.weight": home.format(parent=folder.parent)})
    with pytest.raises(ValueError, match=message):
        dd.open_weights(folder)


def test_an_index_without_a_map_is_refused(folder):
    write_index(folder, ["m-1.safetensors"])
    with pytest.raises(ValueError, match="no weight_map"):
        dd.open_weights(folder)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_pickle_is_refused_with_the_way_to_convert_it(name, is_zipped, tmp_path):
    content = pickle.dumps({"w": [1.0]}, protocol=2)
    (tmp_path / name).write_bytes(content)
    if is_zipped:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("archive/data.pkl", content)
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": {"w": name}})
    )
    for path in (tmp_path / name, tmp_path, index):
        with pytest.raises(ValueError, match=rf"pickle.*torch\.load\(.*{name}.*save_file"):
            dd.open_weights(path)


@pytest.mark.parametrize("start", [b"\x80\x02", b"PK"])
def test_a_header_whose_length_looks_like_another_format_is_read(start, tmp_path):
    length = int.from_bytes(start, "little")
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).ljust(length)
    (tmp_path / "m.safetensors").write_bytes(length.to_bytes(8, "little") + header.encode() + b"\7")
    assert dd.open_weights(tmp_path / "m.safetensors")["w"].tolist() == [7]
