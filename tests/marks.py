"""Keeps `make test` short."""

import pytest


def slow_but(quick, cases):
    """Marks all but the `quick` cases as slow."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
