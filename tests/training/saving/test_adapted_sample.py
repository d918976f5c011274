"""The optional parts of the stored formats: LoRA's scale, several picks, and tf.data's record."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import distdispatch as dd
from tests.toys import assert_close, dataset, heads, state_of, strategy_of

SAMPLES = Path(__file__).parents[2] / "samples"
RUN = SAMPLES / "run-v2-adapted"
ALPHA, RANK = 6, 2


def program(directory):
    """Its `train(6)` wrote the run, with FEWEST_BATCHES_RECORDED at 2."""
    with strategy_of(2).scope():
        models = heads(lambda: keras.optimizers.Adam(0.05))
        models["a"].get_layer("trunk").enable_lora(RANK, ALPHA)
    of_unknown_length = dataset().unbatch().filter(lambda x, y: y[0] < 1)
    data = of_unknown_length.shuffle(4, seed=1).repeat().batch(3)
    options = {"picks_per_step": 2, "combine": "pcgrad", "policy": dd.policies.even()}
    return dd.Trainer(models, data, directory=directory, keep=1, **options), models


def test_the_run_goes_on_as_an_unbroken_one(tmp_path, caplog):
    resumed, models = program(shutil.copytree(RUN, tmp_path / "run"))
    unbroken, expected = program(None)
    assert resumed.step == 6 and resumed.train(10).counts == unbroken.train(10).counts
    assert_close(state_of(models), state_of(expected), 1e-4)
    assert not caplog.records


@pytest.mark.parametrize("path", [RUN, SAMPLES / "notes-v1" / "adapted.npz"], ids=["run", "merge"])
def test_the_adapters_are_folded_at_their_scale(path, caplog):
    with dd.open_weights(RUN) as stored:
        kernel, a, b = (stored[f"trunk/{n}"] for n in ("kernel", "lora_kernel_a", "lora_kernel_b"))
    trunk = heads()["a"].get_layer("trunk")
    dd.load_into(trunk, path)
    assert np.abs(a @ b).max() > 0.01 and not caplog.records
    np.testing.assert_allclose(trunk.kernel, kernel + ALPHA / RANK * a @ b, atol=1e-6)
