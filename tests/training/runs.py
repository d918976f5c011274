"""Small runs that the tests of hooks and of saving share."""

import json

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from tests.toys import arrays, built, heads, strategy_of

X, Y = arrays(rows=12)
HELD_OUT = [arrays(1, 6)]


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12, seed=1).batch(4)


def run_of(directory=None, build=heads, strategy=None, **options):
    """Returns a Trainer that picks its entries in turn, and the models."""
    models = built(strategy or strategy_of(1), build)
    data = {name: shuffled() for name in models}
    options.setdefault("policy", dd.policies.cycle())
    return dd.Trainer(models, data, directory=directory, **options), models


def one_head(rate=0.1):
    return heads(lambda: keras.optimizers.SGD(rate), names="a")


def logged(directory):
    return list(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))


def loss_of(model):
    """The held-out loss of a model from `heads`, by NumPy."""
    (x, y), (w1, b1, w2, b2) = HELD_OUT[0], model.get_weights()
    return float(np.mean((np.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2))


class Crash(BaseException):
    """Ends a run as a kill would, when `Checkpoints.rescue` is patched away."""


def crash_at(step):
    def crash(report):
        if report.step == step:
            raise Crash

    return crash
