"""Many small tensors as one vector, so that a step needs one all-reduce."""

from collections.abc import Sequence

import tensorflow as tf

# Copying a larger tensor into the vector costs more than reducing it by itself.
_LARGEST_PACKED = 32_768


class Packing:
    """A way to pack lists of tensors that have the shapes and dtypes of `examples`."""

    def __init__(self, examples: Sequence[tf.Tensor]) -> None:
        self._shapes = [example.shape for example in examples]
        groups: dict[object, list[int]] = {}
        for index, example in enumerate(examples):
            small = example.shape.num_elements() <= _LARGEST_PACKED
            groups.setdefault(example.dtype.name if small else index, []).append(index)
        self._groups = list(groups.values())

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.concat([_reshaped(tensors[i], [-1]) for i in group], 0)
            if len(group) > 1
            else tensors[group[0]]
            for group in self._groups
        ]

    def unpack(self, packed: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        tensors = {}
        for group, vector in zip(self._groups, packed, strict=True):
            sizes = [self._shapes[index].num_elements() for index in group]
            parts = tf.split(vector, sizes) if len(group) > 1 else [vector]
            for index, part in zip(group, parts, strict=True):
                tensors[index] = _reshaped(part, self._shapes[index])
        return [tensors[index] for index in range(len(tensors))]


def _reshaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tensor if tensor.shape.rank == len(shape) else tf.reshape(tensor, shape)
