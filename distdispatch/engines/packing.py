"""Many small tensors as a few vectors, so that a step needs few all-reduces."""

from collections.abc import Hashable, Sequence

import tensorflow as tf

# Copying a larger tensor into a vector costs more than reducing it by itself.
_LARGEST_PACKED = 32_768
# A vector and its parts are held at once, so none may be a large share of a large model.
_SMALL_VECTOR, _MOST_SHARE = 2 * _LARGEST_PACKED, 1 / 16
# Between hosts each all-reduce waits for several round trips, which cost more than any copy.
_NETWORK_VECTOR = 1 << 22


def groups(
    examples: Sequence[tf.Tensor], owners: Sequence[Hashable] = (), for_network: bool = False
) -> list[list[int]]:
    """Returns, for each packed tensor, the places of the examples in it.

    Args:
        owners: For each example, a value that all the tensors in one vector have in common.
        for_network: Whether the vectors travel between hosts, and so should be few and long.
    """
    sizes = [example.shape.num_elements() for example in examples]
    largest, limit = _LARGEST_PACKED, max(_SMALL_VECTOR, sum(filter(None, sizes)) * _MOST_SHARE)
    if for_network:
        largest = limit = _NETWORK_VECTOR
    found: list[list[int]] = []
    filling: dict[Hashable, list[int]] = {}
    filled: dict[Hashable, int] = {}
    for index, (example, size) in enumerate(zip(examples, sizes, strict=True)):
        kind = example.dtype, owners[index] if owners else None
        if size is None or size > largest:
            found.append([index])
            continue
        if kind not in filling or filled[kind] + size > limit:
            filling[kind], filled[kind] = [], 0
            found.append(filling[kind])
        filling[kind].append(index)
        filled[kind] += size
    return found


def pack(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """A tensor that is alone keeps its shape."""
    return tf.concat([_reshaped(one, [-1]) for one in tensors], 0) if tensors[1:] else tensors[0]


def unpack(packed: tf.Tensor, shapes: Sequence[tf.TensorShape]) -> list[tf.Tensor]:
    if len(shapes) == 1:
        return [packed]
    parts = tf.split(packed, [shape.num_elements() for shape in shapes])
    return list(map(_reshaped, parts, shapes))


def _reshaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tensor if tensor.shape.rank == len(shape) else tf.reshape(tensor, shape)
