"""How Keras's `fit` reads a `PyDataset`."""

import tensorflow as tf
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter


class OpenShapes(PyDatasetAdapter):
    """Takes batches of any length. Keras's own adapter fixes what its first two have in common."""

    _output_signature: object

    def get_tf_dataset(self) -> tf.data.Dataset:
        super().get_tf_dataset()  # This finds the signature.
        self._output_signature = tf.nest.map_structure(_opened, self._output_signature)
        return super().get_tf_dataset()


def _opened(spec: tf.TypeSpec) -> tf.TypeSpec:
    if isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec):
        return type(spec)([None] * spec.shape.rank, spec.dtype)
    return spec
