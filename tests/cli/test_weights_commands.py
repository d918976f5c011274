import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def _sources(tmp_path):
    np.savez(tmp_path / "a.npz", w1=np.full((3, 1), 1, "f"), w2=np.full((3, 1), 2, "f"))
    np.savez(tmp_path / "b.npz", w2=np.full((3, 1), 6, "f"), w3=np.full((3, 1), 3, "f"))


def test_inspect_lists_and_totals(cli):
    found = cli("inspect", "a.npz", "--json").json
    assert [(t["name"], t["shape"]) for t in found["tensors"]] == [("w1", [3, 1]), ("w2", [3, 1])]
    assert set(found) == {"format", "tensors", "values", "bytes"}
    assert set(found["tensors"][0]) == {"name", "layer_name", "shape", "dtype", "optimizer_state"}
    assert "2 tensors, 6 values, 24 bytes" in cli("inspect", "a.npz").out


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", {"w1": 1, "w2": 6, "w3": 3}),
        ("--exclude=2:w2", {"w1": 1, "w2": 2, "w3": 3}),
        ("--include=w2 --on_conflict=mean --weight=1:3", {"w2": 3}),
        ("--rename=1:w2=old --prefix=2:b/", {"w1": 1, "old": 2, "b/w2": 6, "b/w3": 3}),
    ],
)
def test_merge_follows_its_flags(cli, flags, expected):
    cli("merge", "a.npz", "b.npz", "--output=d", *flags.split())
    names = [name for name, _ in tf.train.list_variables("d")]
    assert {name: tf.train.load_variable("d", name).mean() for name in names} == expected


def test_a_mean_is_not_shown_as_coming_from_one_source(cli):
    table = cli("merge", "a.npz", "b.npz", "--output=d", "--on_conflict=mean").out.splitlines()
    rows = [line.split() for line in table[1:4]]
    assert rows == [["w1", "a.npz"], ["w2", "(mean)"], ["w3", "b.npz"]]


def test_a_dry_run_writes_nothing_and_an_output_is_kept(cli, tmp_path):
    report = cli("merge", "a.npz", "b.npz", "--output=d.npz", "--dry_run", "--json").json
    assert report["origin"] == {"w1": "a.npz", "w2": "b.npz", "w3": "b.npz"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npz", "b.npz"]
    cli("merge", "a.npz", "--output=d.npz")
    assert "--overwrite" in cli("merge", "b.npz", "--output=d.npz", status=1).err
    assert list(np.load("d.npz")) == ["w1", "w2"]
    cli("merge", "b.npz", "--output=d.npz", "--overwrite")
    assert list(np.load("d.npz")) == ["w2", "w3"]


def test_a_damaged_file_gets_one_line(cli, tmp_path):
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:100])
    message = cli("inspect", "a.npz", status=1).err
    assert "a.npz" in message and message.count("\n") == 1
