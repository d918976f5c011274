"""Models and files for the tests of fusing."""

import ast
import re

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd

KERAS_FORMATS = ["weights.h5", "keras", "h5", "ckpt", "npz"]


def net(*names, seed=0, widths=None, name=None):
    """Dense layers of one shape, so that only names can tell them apart. None is automatic."""
    layers = [keras.layers.Dense((widths or {}).get(n, 3), name=n) for n in names]
    return randomized(keras.Sequential([keras.Input((3,)), *layers], name=name), seed)


def randomized(model, seed):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(rng.uniform(0.1, 1, weight.shape).astype(weight.dtype))
    return model


def saved(model, path, kind="weights.h5"):
    path = f"{path}.{kind}"
    if kind == "weights.h5":
        model.save_weights(path)
    elif kind == "ckpt":
        tf.train.Checkpoint(model=model).write(path)
    elif kind == "npz":
        np.savez(path, **{weight.path: weight.numpy() for weight in model.weights})
    else:
        model.save(path)
    return path


def saver_file(path, values, **options):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        for name, value in values.items():
            tf.compat.v1.Variable(value, name=name)
        session.run(tf.compat.v1.global_variables_initializer())
        return tf.compat.v1.train.Saver(**options).save(session, str(path))


def npz(path, **arrays):
    np.savez(path, **arrays)
    return f"{path}.npz"


def same(one, other):
    pairs = zip(one.get_weights(), other.get_weights(), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


def run_of(model, folder):
    """A run directory with the weights of a model of three inputs and any outputs, unchanged."""
    model.compile(keras.optimizers.SGD(0.0), lambda y, found: keras.ops.mean(found, -1))
    rows = np.ones((2, 3), "f")
    dd.Trainer({"a": model}, [(rows, rows)], directory=folder).train(1)
    return folder


def suggested_rename(error):
    """The rename in an error's message, as pasting it would give it."""
    return ast.literal_eval(re.search(r"rename=(\{.*?\})", str(error))[1])
