"""Run directories of every stored format, and their best weights, are sources."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from keras import layers

import distdispatch as dd
from tests import toys

SAMPLES = Path(__file__).parents[2] / "samples"
RUNS = ["run-v1", "run-v2", "run-v2/best"]


def stored(run):
    """The weights of entry "a" by name, read as docs/formats.md describes them."""
    [path] = (SAMPLES / run / "checkpoints").iterdir()
    with zipfile.ZipFile(path) as archive:
        records = json.loads(archive.read("manifest.json"))["variables"]
        return {
            r["name"]: np.frombuffer(archive.read(f"variables/{i}"), r["dtype"]).reshape(r["shape"])
            for i, r in enumerate(records)
            if (r["role"], r["entry"]) == ("model", "a")
        }


def only_a(run):
    return dd.Source(SAMPLES / run, include="a/*")


def entry_a():
    return toys.heads(middle=lambda: [layers.Dropout(0.3), layers.BatchNormalization()])["a"]


@pytest.mark.parametrize("run", RUNS)
def test_a_run_loads_directly_and_through_a_merge(run, tmp_path):
    with pytest.raises(ValueError, match=r"Take one entry, as in include='a/\*'"):
        dd.load_into(entry_a(), SAMPLES / run)
    dd.merge(only_a(run), tmp_path / "m.npz")
    for source in (only_a(run), tmp_path / "m.npz"):
        model = entry_a()
        assert dd.load_into(model, source).untouched == []
        np.testing.assert_equal(model.get_weights(), list(stored(run).values()))


def test_runs_of_different_formats_fuse(tmp_path):
    base, *tuned = map(only_a, RUNS)
    direct, from_merge = entry_a(), entry_a()
    dd.load_into(direct, tuned, on_conflict=dd.fusing.task_arithmetic(base))
    dd.merge(tuned, tmp_path / "m.npz", on_conflict=dd.fusing.task_arithmetic(base))
    dd.load_into(from_merge, tmp_path / "m.npz")
    start, last, best = map(stored, RUNS)
    assert not np.array_equal(last["trunk/kernel"], best["trunk/kernel"])
    for name, *found in zip(start, direct.get_weights(), from_merge.get_weights(), strict=True):
        total = last[name] + best[name]
        expected = total / 2 if "moving" in name else total - start[name]
        np.testing.assert_allclose(found, [expected] * 2, atol=1e-6)
