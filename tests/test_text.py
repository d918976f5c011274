import pytest

from distdispatch.text import nearest_path, suggestion


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("modle.npz", "model.npz"),
        ("jbo.py", "job.py"),
        ("a.npy", "a.npz"),
        ("model", "model.npz"),
        ("Digits", "digits"),
        ("maximum", "max"),
        ("--fiar", "--fair"),
    ],
)
def test_a_slip_gets_the_name_that_was_meant(typed, meant, tmp_path):
    (tmp_path / meant).touch()
    assert suggestion(typed, ["other", meant]) == f"Did you mean {meant!r}?"
    assert nearest_path(tmp_path / typed) == f"Did you mean {str(tmp_path / meant)!r}?"


@pytest.mark.parametrize(
    ("typed", "other"),
    [
        ("a.npz", "c.npz"),
        ("base.weights.h5", "tuned.weights.h5"),
        ("--x", "--y"),
        ("train", "main"),
    ],
)
def test_a_name_that_only_looks_alike_is_not_offered(typed, other, tmp_path):
    (tmp_path / other).touch()
    assert suggestion(typed, [other]) == f"Choose from {other!r}."
    assert nearest_path(tmp_path / typed) == ""
