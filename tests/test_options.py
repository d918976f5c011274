import dataclasses
import inspect

import numpy as np
import pytest

import distdispatch as dd
from distdispatch.options import Options


def test_every_option_is_a_documented_keyword_of_the_trainer():
    keywords = inspect.signature(dd.Trainer).parameters
    for field in dataclasses.fields(Options):
        assert keywords[field.name].default == field.default
        assert f" {field.name}: " in dd.Trainer.__doc__


def test_whole_numbers_of_any_type_become_ints():
    options = Options.from_values({"checkpoint_every": 1e3, "seed": np.int64(7), "other": 1})
    assert (repr(options.checkpoint_every), repr(options.seed)) == ("1000", "7")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("keep", 0),
        ("steps_per_loop", 1.5),
        ("engine", "grahp"),
        ("combine", None),
        ("seed", -1),
        ("profile", 5),
        ("profile", (5, 4)),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Options(**{name: value})
