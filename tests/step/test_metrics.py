"""Metrics on several devices, against Keras on one."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops

import distdispatch as dd
from tests.marks import slow_but
from tests.step.cut.models import RNG, X, in_batches, is_uncut
from tests.toys import built, strategy_of

CLASSES = RNG.integers(0, 3, 16)
ONE_HOT = np.eye(3, dtype="f")[CLASSES]


def overlap(truth, guess):
    return 2 * ops.sum(truth * guess) / (ops.sum(truth) + ops.sum(guess))


class Kept(metrics.Metric):
    """Keeps `update(its state, the errors)` in a plain tf.Variable."""

    def __init__(self, update, first=0.0, shape=()):
        super().__init__(name="kept")
        self.update, self.first = update, first
        self.state = tf.Variable(first, trainable=False, shape=shape)

    def update_state(self, truth, guess, sample_weight=None):
        self.state.assign(self.update(self.state, abs(truth - guess)[:, 0]))

    def reset_state(self):
        self.state.assign(self.first)

    def result(self):
        return tf.reduce_mean(self.state)


class InPython(metrics.Metric):
    def __init__(self):
        super().__init__(name="median")
        self.seen = []

    def update_state(self, truth, guess, sample_weight=None):
        tf.numpy_function(lambda rows: self.seen.extend(rows[:, 0].tolist()), [guess], [])

    def reset_state(self):
        self.seen.clear()

    def result(self):
        return tf.constant(np.median(self.seen) if self.seen else 0.0, "float32")


def added(total, errors):
    return total + tf.reduce_sum(tf.map_fn(tf.square, errors))


OWN = {
    "function": lambda: overlap,
    "total": lambda: Kept(lambda total, errors: total + tf.reduce_sum(errors)),
    "declared_total": lambda: dd.per_row(Kept(added)),
    "maximum": lambda: Kept(lambda top, errors: tf.maximum(top, tf.reduce_max(errors)), -np.inf),
    "list": lambda: Kept(lambda old, new: tf.concat([old, new], 0), tf.zeros([0]), [None]),
    "python": InPython,
    "multi_label_auc": lambda: metrics.AUC(multi_label=True, name="auc"),
}
ARGUMENTS = {
    "num_classes": 3,
    "target_class_ids": [0, 2],
    **dict.fromkeys(["recall", "precision", "specificity", "sensitivity"], 0.5),
}
BUILT_IN = [
    name
    for name, kind in sorted(vars(metrics).items())
    if inspect.isclass(kind) and name not in ("Metric", "Mean", "Sum", "MeanMetricWrapper")
]


def make(name):
    if name in OWN:
        return OWN[name]()
    kind = getattr(metrics, name)
    known = inspect.signature(kind.__init__).parameters
    settings = {key: ARGUMENTS[key] for key in ARGUMENTS if key in known and name != "BinaryIoU"}
    if name in ("IoU", "MeanIoU"):
        settings["sparse_y_pred"] = False
    return kind(name=name, **settings, **({"k": 2} if "TopK" in name else {}))


@pytest.mark.parametrize(
    "name", slow_but([*OWN, *BUILT_IN], ["function", "maximum", "F1Score", "R2Score"])
)
def test_a_metric_equals_keras_in_training_and_evaluation(name, caplog):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])
        loss = "sparse_categorical_crossentropy" if takes_classes else "mse"
        model.compile(keras.optimizers.SGD(0.0), loss, metrics=[make(name)], run_eagerly=True)
        return model

    takes_classes = name.startswith("Sparse") or name in ("IoU", "MeanIoU")
    batches = in_batches(X, CLASSES if takes_classes else ONE_HOT)
    alone = build()
    for batch in batches:
        expected = alone.test_step(tuple(map(tf.constant, batch)))
    trainer = dd.Trainer({"a": built(strategy_of(3), build)}, batches)
    for found in trainer.evaluate(batches)["a"], trainer.train(3).metrics["a"]:
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-6)
    assert is_uncut(caplog) == (name == "python")
