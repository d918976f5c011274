"""Real worker processes give what the same number of local devices gives."""

import functools
import itertools
import types

import numpy as np
import pytest

import distdispatch as dd
from tests.cluster import scenarios
from tests.processes import isolated
from tests.toys import assert_close, assert_identical, strategy_of

pytestmark = pytest.mark.slow

CASES = {
    2: [("py_function", "bandit"), ("graph", "weighted")],
    3: list(itertools.product(["py_function", "graph"], scenarios.POLICIES)),
}


@isolated
def on_workers(count, folder):
    return dd.testing.run_workers(
        functools.partial(scenarios.everything, folder=folder, cases=CASES[count]),
        count,
        timeout=110 * count,
    )


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)])
def cluster(request, tmp_path_factory):
    count, folder = request.param, tmp_path_factory.mktemp("cluster")
    scenarios.training(strategy_of(1), *CASES[count][0], folder / "moving", steps=7)
    workers = on_workers(count, folder)
    local = [scenarios.training(strategy_of(count), *case) for case in CASES[count]]
    return types.SimpleNamespace(count=count, folder=folder, workers=workers, local=local)


def test_picks_weights_and_evaluation_equal_those_of_local_devices(cluster):
    for worker in cluster.workers:
        for found, expected in zip(worker["training"], cluster.local, strict=True):
            assert found[1] == expected[1]
            assert_close(found[2], expected[2])


def test_a_checkpoint_moves_from_one_device_to_a_cluster_and_on_to_several(cluster):
    case = CASES[cluster.count][0]
    start, counts, values = scenarios.training(strategy_of(2), *case, cluster.folder / "moving")
    assert (cluster.workers[0]["moved"][0], start, counts) == (7, 14, cluster.local[0][1])
    assert_close(values, cluster.local[0][2])


def test_the_dispatcher_gathers_across_workers(cluster):
    names, values = scenarios.dispatching(strategy_of(1), "py_function")
    for worker in cluster.workers:
        for found in worker["dispatching"]:
            assert found[0] == names
            assert_close(found[1], values)


def test_an_embedding_gets_the_update_of_one_device(cluster):
    assert_close(cluster.workers[1]["table"], scenarios.sparse_table(strategy_of(1)))


def test_workers_draw_different_dropout_masks(cluster):
    assert len(np.unique(cluster.workers[0]["masks"], axis=0)) == cluster.count


def test_losses_on_the_whole_batch_equal_those_of_one_device(cluster):
    expected = scenarios.whole_batch(strategy_of(1))
    for worker in cluster.workers:
        assert_close(worker["whole batch"], expected)


def test_workers_keep_equal_weights_seeds_and_statistics(cluster):
    chief, *others = (worker["state"] for worker in cluster.workers)
    for state in others:
        assert_identical(state, chief)
    assert_close(chief, scenarios.state_after_draws_and_statistics(strategy_of(1)))


def test_own_shards_resume_exactly_and_evaluate_every_example_once(cluster):
    for worker in cluster.workers:
        state, (in_shards, whole) = worker["resumed"]
        assert_identical(state, worker["unbroken"][0])
        assert in_shards == pytest.approx(whole, rel=1e-5)


def test_every_worker_says_what_differs(cluster):
    for worker in cluster.workers:
        for cause in ("seed", "entries", "weights", "policy", "restored step", "other batches"):
            assert cause in worker["refusals"][cause]
