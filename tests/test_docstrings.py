"""The examples in the docstrings run."""

import doctest
import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.processes import ROOT

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("distdispatch/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"dd": dd, "keras": keras, "np": np, "tf": tf, "__name__": "example"}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(importlib.import_module(name), globs=names, optionflags=flags)
    assert result.attempted and not result.failed
