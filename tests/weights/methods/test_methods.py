"""Task arithmetic, TIES, DARE and SLERP, against mergekit's values and the formulas in NumPy."""

import json
import tracemalloc
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import distdispatch as dd
from distdispatch import fusing
from tests.weights.nets import KERAS_FORMATS, npz, randomized, run_of, saved

MERGEKIT = json.loads(Path(__file__).with_name("mergekit_values.json").read_text())


def files(folder, *contents):
    return [npz(folder / str(index), **values) for index, values in enumerate(contents)]


def merged(folder, sources, method):
    report = dd.merge(sources, folder / "out.safetensors", on_conflict=method, overwrite=True)
    return dict(dd.open_weights(folder / "out.safetensors")), report


def weighted(paths, weights):
    return [dd.Source(path, weight=weight) for path, weight in zip(paths, weights, strict=True)]


@pytest.mark.parametrize("case", MERGEKIT["cases"], ids=lambda case: case["method"])
def test_the_values_are_mergekits(case, tmp_path):
    models = {"base": MERGEKIT["base"], **MERGEKIT["fine_tunes"]}
    base, *tuned = files(tmp_path, *(models[name] for name in case["models"]))
    options = dict(case["settings"])
    if case["method"] == "slerp":
        sources, method = [base, *tuned], fusing.slerp(**options)
    else:
        sources = weighted(tuned, options.pop("weight"))
        method = getattr(fusing, case["method"])(base, **options)
    found, report = merged(tmp_path, sources, method)
    target = {name: tf.Variable(np.zeros_like(value)) for name, value in found.items()}
    dd.load_into(target, sources, on_conflict=method)
    assert report.combined == list(case["output"]) and report.overridden == []
    for name, expected in case["output"].items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-12)
        np.testing.assert_array_equal(target[name], found[name])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([-1.0, 0.5, 1.0, 2.0]), min_size=1, max_size=4),
    st.floats(0.001, 1),
    st.sampled_from([0, 1, 7, 70_000]),
    st.sampled_from([2, 1000]),
)
def test_ties_follows_its_formula(tmp_path_factory, weights, density, size, spread):
    """With a small spread many magnitudes are equal, and the first of those are kept."""
    folder, rng = tmp_path_factory.mktemp("ties"), np.random.default_rng(size)
    base, *changes = rng.integers(-spread, spread + 1, (len(weights) + 1, size)).astype("f")
    first, *tuned = files(folder, {"w": base}, *({"w": base + change} for change in changes))
    method = fusing.ties(first, density=density, scale=0.5)
    found, _ = merged(folder, weighted(tuned, weights), method)
    for change in changes:
        change[np.argsort(-abs(change), kind="stable")[max(1, int(density * size)) :]] = 0
    column = np.array(weights)[:, None]
    votes = column * changes
    agrees = np.sign(votes) == np.where(votes.sum(0) >= 0, 1, -1)
    total = (column * agrees).sum(0)
    expected = base + 0.5 * (votes * agrees).sum(0) / np.where(total == 0, 1, total)
    np.testing.assert_allclose(found["w"], expected, rtol=1e-6)


def test_dare_drops_and_rescales_alike_in_any_order_and_apart_for_each_source(tmp_path):
    zeros, ones = np.zeros(100_000), np.ones(100_000)
    base, a, b, turned = files(
        tmp_path,
        {"v": zeros, "w": zeros},
        {"v": ones, "w": ones},
        {"v": ones * -3, "w": ones * -3},
        {"extra": ones, "w": ones, "v": ones},
    )

    def dare(sources, **options):
        return merged(tmp_path, sources, fusing.dare(base, density=0.25, **options))[0]

    alone = dare([a])
    assert set(alone["w"]) == {0, 4} and alone["w"].mean() == pytest.approx(1, abs=0.02)
    assert all(np.array_equal(dare([turned])[name], alone[name]) for name in "vw")
    assert not np.array_equal(alone["v"], alone["w"])
    assert not np.array_equal(dare([a], seed=1)["w"], alone["w"])
    both = dare([a, b])["w"]
    assert np.mean(both == -8) == pytest.approx(1 / 16, abs=0.005)
    np.testing.assert_array_equal(dare([a, b], elect=True)["w"], np.where(both == -8, -12, both))
    target = {"w": tf.Variable(zeros)}
    dd.load_into(target, [a, b], on_conflict=fusing.dare(base, density=0.25))
    np.testing.assert_array_equal(target["w"], both)


@pytest.mark.parametrize(
    "first, second, t, expected",
    [
        ([1, 0], [0, 1], 1 / 3, [3**0.5 / 2, 0.5]),
        ([1, 2], [3, 6], 0.25, [1.5, 3]),
        ([1, 2], [-1, -2], 0.25, [0.5, 1]),
        ([0, 0], [0, 0], 0.5, [0, 0]),
        ([0, 0], [0, 2], 1 / 3, [0, 1]),
        ([1, -np.inf], [3, -np.inf], 0.5, [2, -np.inf]),
        ([1, -np.inf], [3, -np.inf], 0, [1, -np.inf]),
    ],
)
def test_slerp_goes_along_the_arc_or_else_the_line(first, second, t, expected, tmp_path):
    sources = files(tmp_path, {"w": np.float64(first)}, {"w": np.float64(second)})
    np.testing.assert_allclose(merged(tmp_path, sources, fusing.slerp(t))[0]["w"], expected)


def test_tensors_that_the_formula_is_not_meant_for(tmp_path):
    base, a, b = files(
        tmp_path,
        {"w": 1.0, "step": 0, "bn.running_var": 1.0, "mask": -np.inf, "old": 5.0, "half": 1.0},
        {"w": 2.0, "step": 9, "bn.running_var": 0.2, "mask": -np.inf, "a": 6.0, "head": 1.0},
        {"w": 4.0, "step": 7, "bn.running_var": 0.4, "mask": -np.inf, "half": 2.0, "head": 3.0},
    )
    with pytest.raises(ValueError, match=r"'head', which the base .* lacks.*rename"):
        merged(tmp_path, [a, b], fusing.task_arithmetic(base))
    b = dd.Source(b, rename={"head": "other"})
    found, report = merged(tmp_path, [a, b], fusing.task_arithmetic(base, scale=2))
    expected = {
        "w": 9,
        "half": 3,
        "mask": -np.inf,
        "step": 7,
        "old": 5,
        "a": 6,
        "head": 1,
        "other": 3,
    }
    assert found == expected | {"bn.running_var": pytest.approx(0.3)}
    assert (report.averaged, report.combined) == (["bn.running_var"], ["w", "mask", "half"])
    found, _ = merged(tmp_path, dd.Source(a, weight=-1), fusing.task_arithmetic(base))
    assert (found["w"], found["bn.running_var"], found["a"]) == (0, 1, 6)


class Normalised(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(3)
        self.norm = keras.layers.BatchNormalization(name="norm")

    def call(self, x):
        return self.norm(self.dense(x))


def normalised(seed, is_subclassed):
    parts = [keras.layers.Dense(3), keras.layers.BatchNormalization()]
    model = Normalised() if is_subclassed else keras.Sequential([keras.Input((3,)), *parts])
    model(np.ones((1, 3)))
    return randomized(model, seed)


@pytest.mark.parametrize(
    "kinds",
    [
        *([kind] * 3 for kind in [*KERAS_FORMATS, "subclassed.weights.h5"]),
        ["keras", "h5", "weights.h5"],
        ["weights.h5", "run", "run"],
    ],
    ids="+".join,
)
def test_keras_models_fuse_in_every_format_and_keep_sound_statistics(kinds, tmp_path):
    *models, from_merge, direct = (normalised(seed, "subclassed" in kinds[0]) for seed in range(5))
    base, *tuned = (
        run_of(model, tmp_path / str(i))
        if kind == "run"
        else saved(model, tmp_path / f"{i}.{kind}", kind.removeprefix("subclassed."))
        for i, (model, kind) in enumerate(zip(models, kinds, strict=True))
    )
    dd.merge(tuned, tmp_path / "out", on_conflict=fusing.task_arithmetic(base))
    dd.load_into(from_merge, tmp_path / "out")
    dd.load_into(direct, tuned, on_conflict=fusing.task_arithmetic(base))
    for start, a, b, *found in zip(
        *(m.weights for m in (*models, from_merge, direct)), strict=True
    ):
        expected = (a + b) / 2 if "moving" in a.name else a + b - start
        np.testing.assert_allclose(found, [expected] * 2, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_one_source_comes_back_exactly_in_its_own_dtype(dtype, tmp_path):
    base, tuned = np.random.default_rng(0).uniform(0.1, 9, (2, 50)).astype(dtype)
    save_file({"w": base}, tmp_path / "base.safetensors")
    save_file({"w": tuned}, path := tmp_path / "tuned.safetensors")
    for make in (fusing.ties, fusing.dare):
        found, _ = merged(tmp_path, [path], make(tmp_path / "base.safetensors", density=1))
        np.testing.assert_array_equal(found["w"], tuned, strict=True)


def test_ties_holds_a_few_tensors_however_many_sources_there_are(tmp_path):
    rng = np.random.default_rng(0)
    base, *tuned = files(tmp_path, *({n: rng.random(1 << 19, "f") for n in "vw"} for _ in range(7)))
    tracemalloc.start()
    try:
        dd.merge(tuned, tmp_path / "out.npz", on_conflict=fusing.ties(base, density=0.5))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * (4 << 19)


@pytest.mark.parametrize(
    "make, weights, message",
    [
        (lambda base: fusing.ties(base, density=0), [1], "density must be above 0"),
        (lambda base: fusing.dare(base, density=1.5), [1], "at most 1"),
        (lambda base: fusing.dare(base, density=0.5, seed=-1), [1], "seed"),
        (lambda base: fusing.task_arithmetic(base, scale=np.nan), [1], "scale"),
        (lambda base: fusing.task_arithmetic(dd.Source(base, weight=2)), [1], "takes no weight"),
        (lambda base: fusing.task_arithmetic(dd.Source(base, prefix="x")), [1], "in common"),
        (lambda base: fusing.task_arithmetic(base.replace("0.npz", "2.npz")), [1], r"\(3,\) in"),
        (fusing.task_arithmetic, [0, 0], "weight 0"),
        (lambda base: fusing.slerp(1.5), [1, 1], "t must be from 0 to 1"),
        (lambda base: fusing.slerp(0.5), [1, 1, 1], "exactly two"),
        (lambda base: fusing.slerp(0.5), [1, 2], "takes no weight"),
        (lambda base: "mean", [1, -1], "Only methods with a base"),
        (lambda base: "ties", [1], r"dd\.fusing\.ties\("),
        (lambda base: fusing.dare, [1], r"dd\.fusing\.dare\("),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(make, weights, message, tmp_path):
    base, tuned, _ = files(tmp_path, {"w": np.ones(2)}, {"w": np.zeros(2)}, {"w": np.ones(3)})
    with pytest.raises(ValueError, match=message):
        sources = weighted([tuned] * len(weights), weights)
        dd.merge(sources, tmp_path / "new" / "out.npz", on_conflict=make(base))
    assert not (tmp_path / "new").exists()


def test_the_base_is_never_overwritten(tmp_path):
    base, tuned = files(tmp_path, {"w": 1.0}, {"w": 2.0})
    with pytest.raises(ValueError, match="also a source"):
        dd.merge([tuned], base, on_conflict=fusing.task_arithmetic(base), overwrite=True)
