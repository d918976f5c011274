"""The recipes that need no files, run through the launcher."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from distdispatch.recipes import handwriting


def test_functions_returns_whole_results(cli):
    tensor = np.linspace(0, 1, 125).reshape(5, 5, 5)
    sums = {"double": 2 * tensor, "square": tensor**2, "sine": np.sin(tensor)}
    sums["matmul"] = tensor @ tensor
    lines = cli("functions", "--devices=GPU:0,GPU:1", "--policy=cycle").out.splitlines()
    for line, (name, expected) in zip(lines[:4], sums.items(), strict=True):
        assert f"{name} gave (5, 5, 5)" in line
        assert float(line.split()[-1]) == pytest.approx(expected.sum(), abs=1e-3)


@pytest.mark.slow
def test_augment_learns(cli):
    assert cli("augment", "--steps=500", "--json").json["eval"]["plain"]["accuracy"] > 0.93


@pytest.mark.slow
def test_each_member_of_the_ensemble_labels_well(cli):
    scores = cli("ensemble", "--json").json["eval"]
    assert len(scores) == 3 and all(score["accuracy"] > 0.93 for score in scores.values())


@pytest.mark.slow
def test_the_gan_draws_varied_digits(cli):
    report = cli("gan", "--run_dir=gan", "--json").json
    assert report["counts"] == {"critic": 7500, "generator": 1500}
    sheet = 1 - np.asarray(Image.open("gan/samples.png"))[::5, ::5] / 255
    images = sheet.reshape(10, 10, 10, 10)[:, 1:-1, :, 1:-1].transpose(0, 2, 1, 3).reshape(100, 64)
    (pixels, labels), _ = handwriting.load()
    distances = tf.norm(images[:, None] - pixels, axis=2).numpy()
    from_the_mean = np.linalg.norm(pixels.mean(0) - pixels, axis=1).min()
    assert distances.min(1).mean() < from_the_mean
    assert len(set(labels[distances.argmin(1)])) >= 9


@pytest.mark.slow
def test_the_supernet_trains_every_path_alike_and_ranks_them(cli):
    report = cli("supernet", "--json").json
    assert list(report["counts"].values()) == [50] * 64
    accuracies = [path["accuracy"] for path in report["eval"].values()]
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[0] > 0.95
