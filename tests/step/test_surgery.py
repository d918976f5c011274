import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls

from distdispatch.options import checked_combine
from distdispatch.step.surgery import pick_weights

TORCHJD = json.loads(Path(__file__).with_name("torchjd_values.json").read_text())["cases"]
METHODS = ["pcgrad", "upgrad"]


def combined(method, rows, seed=0, step=0):
    rows = np.asarray(rows, np.float64)
    return pick_weights(method, rows @ rows.T, seed=seed, step=step) @ rows


@st.composite
def gradients(draw, most=8):
    """Rows up to a thousandfold apart, among them zero, equal and exactly opposed ones."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.integers(1, most))
    rows = random.standard_normal((count, draw(st.integers(1, 12))))
    rows *= 10 ** random.uniform(0, 3, (count, 1))
    for factor in draw(st.lists(st.sampled_from([0, 1, -1]), max_size=2)):
        rows[random.integers(count)] = factor * rows[random.integers(count)]
    return rows * 10.0 ** draw(st.integers(-20, 20))


@pytest.mark.parametrize("case", TORCHJD, ids=lambda case: case["name"])
def test_the_results_are_torchjds(case):
    for method in set(METHODS) & set(case):
        np.testing.assert_allclose(combined(method, case["gradients"]), case[method], rtol=1e-7)


def upgrad_by_scipy(rows):
    count = len(rows)
    columns = np.vstack([rows.T / (np.linalg.norm(rows) or 1), 1e-6 * np.eye(count)])
    added = sum(nnls(columns, -own, maxiter=9999)[0] for own in columns.T)
    return (1 + added) / count @ rows


@settings(max_examples=100, derandomize=True, deadline=None)
@given(gradients())
def test_upgrad_finds_the_minimum_that_scipy_finds(rows):
    expected = upgrad_by_scipy(rows)
    np.testing.assert_allclose(combined("upgrad", rows), expected, atol=1e-7 * abs(rows).max())


@pytest.mark.parametrize("width", [5, 40, 500])
def test_upgrad_opposes_none_of_64_gradients(width):
    rows = np.random.default_rng(width).standard_normal((64, width))
    rows *= np.geomspace(1, 1000, 64)[:, None]
    products = rows @ combined("upgrad", rows) / np.linalg.norm(rows, axis=1)
    assert products.min() > -1e-7 * np.linalg.norm(rows)
    assert (rows @ rows.mean(axis=0)).min() < 0


def projections(rows, pick):
    """What PCGrad makes of one gradient, in each order of the others."""
    for order in itertools.permutations(np.delete(rows, pick, axis=0)):
        row = rows[pick]
        for other in order:
            if row @ other < 0:
                row = row - (row @ other) / (other @ other) * other
        yield row


@settings(max_examples=60, derandomize=True, deadline=None)
@given(gradients(most=4), st.integers(0, 2**64 - 1), st.integers(0, 10**12))
def test_pcgrad_is_the_papers_projection_in_some_order(rows, seed, step):
    choices = itertools.product(*(projections(rows, pick) for pick in range(len(rows))))
    errors = np.array(list(choices)).sum(axis=1) - combined("pcgrad", rows, seed, step)
    assert abs(errors).max(axis=1).min() <= 1e-9 * abs(rows).max()


def test_pcgrads_order_follows_the_seed_and_the_step():
    rows = np.random.default_rng(0).standard_normal((8, 3))
    places = [(0, 0), (0, 1), (1, 0), (0, 0)]
    results = [tuple(combined("pcgrad", rows, seed, step)) for seed, step in places]
    assert results[0] == results[3] and len(set(results)) == 3


@pytest.mark.parametrize(
    ("rows", "total"),
    [
        ([[0, 0], [0, 0]], [0, 0]),
        ([[1, 2], [0, 0]], [1, 2]),
        ([[1, 2], [1, 2]], [2, 4]),
        ([[1, 2], [-1, -2]], [0, 0]),
        ([[1000, 0], [-1, 1]], [500, 501]),
    ],
)
def test_zero_equal_opposed_and_lopsided_pairs(rows, total):
    np.testing.assert_allclose(combined("pcgrad", rows), total, atol=1e-9)
    np.testing.assert_allclose(2 * combined("upgrad", rows), total, atol=1e-3)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(gradients())
def test_upgrad_bears_products_that_were_rounded_to_float32(rows):
    rows = (rows / (abs(rows).max() or 1)).astype(np.float32)
    found = pick_weights("upgrad", rows @ rows.T, seed=0, step=0) @ rows
    assert np.linalg.norm(found) <= 1.01 * np.linalg.norm(rows, axis=1).mean()


@pytest.mark.parametrize("method", [*METHODS, lambda gram: 1 / 0])
def test_an_overflow_is_passed_on_as_in_a_sum(method):
    gram = np.array([[np.inf, np.nan], [np.nan, 1]])
    assert pick_weights(method, gram, seed=0, step=0).tolist() == [1, 1]


def test_a_users_function_gets_a_copy():
    def spoil(gram):
        gram[:] = 0
        return [1, 2]

    gram = np.eye(2)
    weights = pick_weights(spoil, gram, seed=0, step=0)
    assert weights.dtype == np.float64 and weights.tolist() == [1, 2] and gram.trace() == 2


@pytest.mark.parametrize(
    "result",
    [1.0, [1], [[1, 1]], [1, np.nan], [np.inf, 1], None, ["1", "2"], [1j, 1], [1, [2]], {0: 1}],
)
def test_a_faulty_function_is_refused(result):
    with pytest.raises(ValueError, match=r"combine function returned, at step 7.*the 2 picks"):
        pick_weights(lambda gram: result, np.eye(2), seed=0, step=7)


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'pcgrad'"):
        checked_combine("pc_grad")
    with pytest.raises(TypeError, match="Gram matrix"):
        checked_combine(None)
