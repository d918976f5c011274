"""`rename` as a function, and `transform`."""

import numpy as np
import pytest

import distdispatch as dd
from tests.weights.nets import KERAS_FORMATS, net, npz, same, saved

W = np.arange(6, dtype="f").reshape(2, 3)


@pytest.mark.parametrize("kind", KERAS_FORMATS)
def test_a_function_renames_layers_in_every_format(kind, tmp_path):
    source, target = net("old_a", "old_b"), net("new_b", "new_a", seed=1)
    path = saved(source, tmp_path / "m", kind)
    dd.load_into(target, dd.Source(path, rename=lambda name: name.replace("old_", "new_")))
    assert same(target.layers[0], source.layers[1]) and same(target.layers[1], source.layers[0])


@pytest.mark.parametrize("output", ["out", "out.npz", "out.safetensors"])
def test_a_transform_runs_once_on_the_new_name_and_may_change_shape_and_dtype(output, tmp_path):
    seen = []

    def transform(name, array):
        seen.append(name)
        if name == "x/DOUBLED":
            array *= 2
        return array.T.astype("float16") if name == "x/A/TURNED" else array

    path = npz(tmp_path / "m", **{"a.turned": W, "doubled": W, "same": W, "left.out": W})
    options = {"layout": "torch", "exclude": "left/*", "rename": str.upper, "prefix": "x/"}
    dd.merge(dd.Source(path, transform=transform, **options), tmp_path / output)
    expected = {"x/A/TURNED": W.T.astype("float16"), "x/DOUBLED": W * 2, "x/SAME": W}
    assert seen == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(dd.open_weights(tmp_path / output)[name], array, strict=True)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"rename": lambda name: None}, TypeError, "rename of 'a' returned None"),
        ({"rename": lambda name: "one"}, ValueError, "both 'a' and 'b'"),
        ({"rename": {"a": "c"}.__getitem__}, KeyError, "In the rename of 'b'"),
        ({"rename": "a=b"}, TypeError, "a dict or a function"),
        ({"transform": lambda name, array: None}, TypeError, "'a' .* returned NoneType"),
        ({"transform": lambda name, array: array[5]}, IndexError, "In the transform of 'a'"),
        ({"transform": 3}, TypeError, "transform is a function"),
        ({"layout": "pytorch"}, ValueError, "Did you mean 'torch'"),
        ({"weight": float("nan")}, ValueError, "weight must be a finite number"),
    ],
)
def test_a_bad_option_is_named_and_nothing_is_written(options, error, message, tmp_path):
    path = npz(tmp_path / "m", a=W, b=W)
    with pytest.raises(error, match=message):
        dd.merge(dd.Source(path, **options), tmp_path / "out.npz")
    assert [file.name for file in tmp_path.iterdir()] == ["m.npz"]
