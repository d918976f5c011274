"""Python imports this at its start, in every process on null GPUs.

A few of TensorFlow's functions compute or check open shapes in a GPU kernel, which here would give
zeros. Once its module is imported, each is replaced with one that needs no kernel for that.
"""

import importlib.machinery
import sys


def reduced_shape_on_host(original):
    """For the gradients of sums and means."""

    def reduced_shape(shape, axes):
        import numpy as np
        import tensorflow as tf

        known, rank = tf.get_static_value(axes), tf.convert_to_tensor(shape).shape[0]
        if known is None or not rank or tf.get_static_value(shape) is not None:
            return original(shape, axes)
        return tf.stack([1 if i in np.ravel(known) % rank else shape[i] for i in range(rank)])

    return reduced_shape


def tensordot_on_host(original):
    """For `Dense` on sequences."""

    def tensordot(a, b, axes, name=None):
        import tensorflow as tf

        a, b = tf.convert_to_tensor(a), tf.convert_to_tensor(b)
        if not isinstance(axes, list) or axes != [[-1], [0]] or b.shape.rank != 2:
            return original(a, b, axes, name)
        rows = tf.matmul(tf.reshape(a, [-1, b.shape[0]]), b)
        result = tf.reshape(rows, tf.concat([tf.shape(a)[:-1], [b.shape[1]]], 0))
        result.set_shape([*a.shape[:-1], b.shape[1]])
        return result

    return tensordot


def assert_equal_on_host(original):
    """For the cross-entropy of sequences, which compares two shapes."""

    def assert_equal(x, y, *arguments, **options):
        import tensorflow as tf

        spec = tf.TensorSpec([None], tf.int32)
        are_vectors = all(tf.is_tensor(v) and spec.is_compatible_with(v) for v in (x, y))
        if not (are_vectors and x.shape.is_fully_defined() and x.shape == y.shape):
            return original(x, y, *arguments, **options)
        return tf.group([tf.Assert(x[i] == y[i], [x, y]) for i in range(x.shape[0])])

    return assert_equal


PATCHES = {
    "tensorflow.python.ops.math_ops": {
        "reduced_shape": reduced_shape_on_host,
        "tensordot": tensordot_on_host,
    },
    "tensorflow.python.ops.check_ops": {"assert_equal": assert_equal_on_host},
}


class PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        for name, patch in PATCHES[self.name].items():
            setattr(module, name, patch(getattr(module, name)))


class PatchingFinder:
    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, PatchingFinder())
