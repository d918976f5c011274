import keras
import numpy as np
import pytest
import scipy.special

import distdispatch as dd
from distdispatch.recipes import contrastive
from tests.toys import assert_close, built, strategy_of


def trained(devices, steps):
    keras.utils.set_random_seed(0)
    job = built(strategy_of(devices), contrastive.job)
    trainer = dd.Trainer(job.registry, job.data)
    trainer.train(steps)
    return job, job.registry["halves"].trains, trainer.evaluate(job.eval_data)["halves"]


@pytest.mark.slow
def test_four_devices_learn_what_one_does_with_negatives_from_all():
    _, expected, _ = trained(1, 30)
    job, (top, bottom), scores = trained(4, 30)
    for found, wanted in zip((top, bottom), expected, strict=True):
        assert_close(found.get_weights(), wanted.get_weights(), atol=1e-4)
    losses = []
    for pixels in job.eval_data:
        table = top(pixels[:, :32]).numpy() @ bottom(pixels[:, 32:]).numpy().T
        chances = (scipy.special.log_softmax(table / contrastive.TEMPERATURE, i) for i in (0, 1))
        losses.extend(-np.diag(sum(chances)) / 2)
    assert scores["loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.slow
def test_it_matches_held_out_halves_far_better_than_chance():
    assert trained(2, 500)[2]["accuracy"] > 10 / 60
