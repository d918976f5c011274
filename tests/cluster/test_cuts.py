"""Random models on two workers, against Keras on one device."""

import numpy as np
import pytest

import distdispatch as dd
from tests.processes import isolated
from tests.step.cut.models import (
    BATCHES,
    KINDS,
    STAY_CUT,
    assert_same,
    by_keras,
    by_trainer,
    net,
    random_net,
)
from tests.step.cut.test_layers import OwnStep, clipped_adam
from tests.toys import built

RANDOM = np.random.default_rng(0)
CASES = [
    *((random_net(RANDOM.choice(sorted(STAY_CUT), 3)), {}) for _ in range(4)),
    (random_net(["batch_norm", "dropout", "rolled_rows"]), {}),
    (net(KINDS["dropout"], kind=OwnStep, optimizer=clipped_adam), {}),
    (net(KINDS["dropout"], loss="dice"), {"micro_batch": 2, "shard_optimizer": True}),
]


def train_all(strategy):
    uncut = built(strategy, net(KINDS["rolled_rows"]))
    with pytest.raises(ValueError, match="each worker reads its own shards"):
        dd.Trainer({"a": uncut}, lambda context: BATCHES[:1]).train(1)
    return [by_trainer(build, strategy, **options) for build, options in CASES]


@isolated
def on_workers():
    return dd.testing.run_workers(train_all, 2, timeout=150)


@pytest.mark.slow
def test_every_way_to_cut_equals_keras_on_each_worker():
    expected = [by_keras(build) for build, _ in CASES]
    for worker in on_workers():
        for found, wanted in zip(worker, expected, strict=True):
            assert_same(found if "loss" in wanted[1] else (found[0], {}), wanted)
