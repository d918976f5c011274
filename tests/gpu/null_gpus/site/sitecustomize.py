"""Python imports this at its start, in every process on null GPUs.

TensorFlow's gradients of sums and means compute open shapes in a GPU kernel, which here would give
zeros. Once that module is imported, its function is replaced with one that needs no kernel.
"""

import importlib.machinery
import sys


def keep_shapes_on_host(math_ops):
    original = math_ops.reduced_shape

    def reduced_shape(shape, axes):
        import numpy as np
        import tensorflow as tf

        known, rank = tf.get_static_value(axes), tf.convert_to_tensor(shape).shape[0]
        if known is None or not rank or tf.get_static_value(shape) is not None:
            return original(shape, axes)
        return tf.stack([1 if i in np.ravel(known) % rank else shape[i] for i in range(rank)])

    math_ops.reduced_shape = reduced_shape


class PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        keep_shapes_on_host(module)


class PatchingFinder:
    def find_spec(self, name, path, target=None):
        if name != "tensorflow.python.ops.math_ops":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, PatchingFinder())
