"""Keeps `make test` short."""

import pytest


def slow_but(cases, quick):
    """Marks all but the `quick` cases as slow."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
