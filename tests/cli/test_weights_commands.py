import numpy as np
import pytest
import tensorflow as tf

from tests.weights import peft_files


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
    table = cli(
        "merge", "a.npz", "b.npz", "--output=d", "--on_conflict=mean", "--verbose"
    ).out.splitlines()
    rows = [line.split() for line in table[1:4]]
    assert rows == [["w1", "a.npz"], ["w2", "(mean)"], ["w3", "b.npz"]]


def test_merge_prints_a_summary_and_a_dry_run_each_tensor(cli):
    assert [
        line.split()
        for line in cli("merge", "a.npz", "b.npz", "--output=d.npz").out.splitlines()[1:3]
    ] == [["a.npz", "1"], ["b.npz", "2"]]
    assert "w2" not in cli("merge", "a.npz", "b.npz", "--output=e.npz").out
    assert ["w2", "b.npz", "overrides"] in [
        line.split() for line in cli("merge", "a.npz", "b.npz", "--dry_run").out.splitlines()
    ]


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


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("task_arithmetic --base=base.npz --scale=2 --weight=2:-1", -7),
        ("task_arithmetic --base=base.npz --weight=0.5", 4),
        ("task_arithmetic --base=old.npz --rename=0:old=w2", 7),
        ("ties --base=base.npz --density=1", 4),
        ("dare --base=base.npz --density=1 --seed=3 --elect", 7),
        ("slerp --t=0.25", 3),
    ],
)
def test_merge_takes_methods(cli, flags, expected):
    np.savez("base.npz", w2=np.ones((3, 1), "f"))
    np.savez("old.npz", old=np.ones((3, 1), "f"))
    shown = cli("merge", "a.npz", "b.npz", "--output=d.npz", *f"--on_conflict={flags}".split()).out
    assert np.load("d.npz")["w2"].ravel().tolist() == [expected] * 3
    assert [f"({flags.split()[0]})", "1"] in [line.split() for line in shown.splitlines()]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--on_conflict=ties --base=a.npz", "needs --density"),
        ("--on_conflict=dare --density=0.5", "needs --base"),
        ("--on_conflict=ties --base=a.npz --density=2", "density must be"),
        ("--on_conflict=task_arithmetic --base=c.npz", "no weights at"),
        ("--on_conflict=slerp --t=0.5 --scale=1", "takes no --scale"),
        ("--base=a.npz", "takes no --base"),
        ("--on_conflict=mean --weight=-1", "weight must be"),
        ("--layout=2:pytorch", "Did you mean 'torch'"),
        ("--rename=0:a=b", "from 1 to 2"),
    ],
)
def test_wrong_settings_are_wrong_usage(cli, flags, message, tmp_path):
    assert message in cli("merge", "a.npz", "b.npz", "--output=d.npz", *flags.split(), status=2).err
    assert not (tmp_path / "d.npz").exists()


def test_ties_joins_adapters_in_one_command(cli, tmp_path):
    peft_files.model(tmp_path / "base", {"fc.weight": np.ones((2, 2), "f")})
    for name, change in {"a": [1, 0], "b": [3, -1]}.items():
        factors = np.array([change, [0, 0]], "f"), np.eye(2, dtype="f")
        head = {"classifier.weight": np.array(change, "f")}
        peft_files.adapter(tmp_path / name, {"fc": factors}, head)
    flags = "--on_conflict=ties --density=0.5 --base=base --layout=torch --rename=2:classifier=b"
    cli("merge", "a", "b", *flags.split(), "--output=d.npz")
    found = {name: array.tolist() for name, array in np.load("d.npz").items()}
    heads = {"classifier/weight": [1, 0], "b/weight": [3, -1]}
    assert found == {"fc/weight": [[5, -1], [1, 1]], **heads}


def test_the_torch_layout_turns_dots_into_slashes(cli):
    np.savez("t.npz", **{"enc.fc.weight": 1.0, "head.weight": 2.0})
    cli("merge", "t.npz", "a.npz", "--output=d.npz", "--layout=1:torch", "--include=1:enc/*")
    assert list(np.load("d.npz")) == ["enc/fc/weight", "w1", "w2"]
