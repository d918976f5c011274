import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.weights.nets import net, npz, same, saved


def sources(folder, *values):
    return [npz(folder / str(index), w=value) for index, value in enumerate(values)]


def test_a_source_is_kept_only_if_the_uniform_mean_scores_strictly_higher(tmp_path):
    far, best, twin, other, third, broken = sources(tmp_path, 9.0, 1.0, 1.0, -2.0, 2.0, np.nan)
    w, tried = tf.Variable(0.0, dtype="float64"), []

    def score():
        tried.append(float(w))
        return -abs(w)

    third = dd.Source(third)
    kept = dd.fusing.greedy_soup({"w": w}, [far, broken, best, twin, other, third], score)
    assert kept == [best, other, third] and float(w) == pytest.approx(1 / 3)
    assert tried[6:] == pytest.approx([1, -0.5, 1 / 3, 2.5])


def test_what_a_rejected_source_alone_holds_is_not_left_behind(tmp_path, caplog):
    good, target = net("a"), net("a", "b", seed=1)
    paths = [saved(good, tmp_path / "good"), saved(net("a", "b", seed=2), tmp_path / "bad", "h5")]

    def score(model):
        return -np.abs(model.weights[0] - good.weights[0]).sum()

    assert dd.fusing.greedy_soup(target, paths, score) == paths[:1]
    assert same(target.layers[0], good) and same(target.layers[1], net("a", "b", seed=1).layers[1])


@pytest.mark.parametrize(
    "score, error, message",
    [
        (lambda: float("nan"), ValueError, "every source is NaN"),
        (lambda: [0.3, 0.9], TypeError, "one number"),
        (lambda: 1 / 0, ZeroDivisionError, "zero"),
        (0.5, TypeError, "score is a function"),
    ],
)
def test_a_failure_leaves_the_target_as_it_was(score, error, message, tmp_path):
    target = {"w": tf.Variable(7.0)}
    with pytest.raises(error, match=message):
        dd.fusing.greedy_soup(target, sources(tmp_path, 1.0, 2.0), score)
    assert target["w"] == 7
