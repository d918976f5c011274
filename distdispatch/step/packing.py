"""Many small tensors as a few vectors, so that a step needs few all-reduces."""

from collections.abc import Hashable, Sequence

import tensorflow as tf

# Copying a larger tensor into a vector costs more than reducing it by itself.
_LARGEST_PACKED = 32_768
# A vector and its parts are held at once, so none may be a large share of a large model.
_SMALL_VECTOR, _MOST_SHARE = 2 * _LARGEST_PACKED, 1 / 16
# Between hosts each all-reduce waits for several round trips, which cost more than any copy.
_NETWORK_VECTOR = 1 << 22


class Packing:
    """A way to pack lists of tensors that have the shapes and dtypes of `examples`.

    Args:
        owners: For each example, a value that all the tensors in one vector have in common.
        for_network: Whether the vectors travel between hosts, and so should be few and long.

    Attributes:
        groups: For each packed tensor, the places of the examples in it.
    """

    def __init__(
        self,
        examples: Sequence[tf.Tensor],
        owners: Sequence[Hashable] = (),
        for_network: bool = False,
    ) -> None:
        self._shapes = [example.shape for example in examples]
        sizes = [shape.num_elements() for shape in self._shapes]
        largest, limit = _LARGEST_PACKED, max(_SMALL_VECTOR, sum(sizes) * _MOST_SHARE)
        if for_network:
            largest = limit = _NETWORK_VECTOR
        self.groups: list[list[int]] = []
        filling: dict[Hashable, list[int]] = {}
        filled: dict[Hashable, int] = {}
        for index, (example, size) in enumerate(zip(examples, sizes, strict=True)):
            kind = example.dtype, owners[index] if owners else None
            if size > largest:
                self.groups.append([index])
                continue
            if kind not in filling or filled[kind] + size > limit:
                filling[kind], filled[kind] = [], 0
                self.groups.append(filling[kind])
            filling[kind].append(index)
            filled[kind] += size

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.concat([_reshaped(tensors[i], [-1]) for i in group], 0)
            if len(group) > 1
            else tensors[group[0]]
            for group in self.groups
        ]

    def unpack(self, packed: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        tensors = {}
        for group, vector in zip(self.groups, packed, strict=True):
            sizes = [self._shapes[index].num_elements() for index in group]
            parts = tf.split(vector, sizes) if len(group) > 1 else [vector]
            for index, part in zip(group, parts, strict=True):
                tensors[index] = _reshaped(part, self._shapes[index])
        return [tensors[index] for index in range(len(tensors))]


def _reshaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tensor if tensor.shape.rank == len(shape) else tf.reshape(tensor, shape)
