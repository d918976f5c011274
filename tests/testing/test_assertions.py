import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from distdispatch.testing.assertions import chi_square_tail
from tests.toys import built, heads, strategy_of


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(0, 3), st.integers(1, 2000))
def test_the_chi_square_tail_equals_scipys(scale, freedom):
    expected = scipy.stats.chi2.sf(scale * freedom, freedom)
    assert chi_square_tail(scale * freedom, freedom) == pytest.approx(expected, abs=1e-9)


def test_frequencies_tell_a_right_sampler_from_a_wrong_one():
    names = np.random.default_rng(0).choice(["a", "b"], 3000, p=[0.75, 0.25])
    dd.testing.assert_frequencies(names, {"a": 3, "b": 1, "rare": 1e-6})
    for picks, weights, message in [
        (names, {"a": 2, "b": 1}, "do not follow"),
        (names, {"a": 1, "b": 0}, "'b' cannot be picked"),
        (names[:3], {"a": 3, "b": 1}, "too few"),
    ]:
        with pytest.raises(AssertionError, match=message):
            dd.testing.assert_frequencies(picks, weights)


def test_a_replica_that_drifts_is_named():
    strategy = strategy_of(2)
    models = built(strategy, heads)
    dd.testing.assert_replicas_equal(models)
    models["b"].layers[-1].bias.value.values[1].assign([0.5])
    with pytest.raises(AssertionError, match="head_b/bias differs"):
        dd.testing.assert_replicas_equal(models)
    ids = strategy.run(lambda: tf.distribute.get_replica_context().replica_id_in_sync_group)
    with pytest.raises(AssertionError, match="replica 1"):
        dd.testing.assert_replicas_equal({"ids": ids})
    with pytest.raises(AssertionError, match="nothing to compare"):
        dd.testing.assert_replicas_equal([])
