"""The epoch count in the state of an iterator over a tf.data shuffle.

A state is a vector of variants, one for each stage. Each holds its keys, joined by "@@" after the
stage's name, and one compressed tensor that holds a value for each key.
"""

import re

import tensorflow as tf
from google.protobuf.internal.decoder import _DecodeVarint
from tensorflow.core.framework.dataset_pb2 import CompressedElement
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto

_KEY = b"epoch_num_random_samples"
_SLOT = re.compile(rb"Shuffle\w*:buffer::(\d+)@@")
_DRAWS_PER_EPOCH = 2


def open_shuffles(position: bytes) -> int:
    """How many shuffles, at least, have their epoch count in a saved position."""
    return position.count(_KEY)


def largest_buffer(position: bytes) -> int:
    """The slots in the largest shuffle buffer of a saved position, or 0 if none is open."""
    return max((int(slot[1]) + 1 for slot in _SLOT.finditer(position)), default=0)


def epoch_in(position: bytes) -> int:
    """The epochs that the one shuffle in `position` has begun."""
    part, index = _find_count(_variants(TensorProto.FromString(position)))
    return int(_values(part)[index]) // _DRAWS_PER_EPOCH


def with_epoch(position: bytes, epoch: int) -> bytes:
    """Returns `position` with another count for its one shuffle."""
    state = TensorProto.FromString(position)
    parts = _variants(state)
    part, index = _find_count(parts)
    values = _values(part)
    values[index] = tf.constant(epoch * _DRAWS_PER_EPOCH, tf.int64)
    del part.tensors[:]
    part.tensors.extend(tf.make_tensor_proto(value.numpy(), value.dtype) for value in values)
    changed = TensorProto(dtype=state.dtype, tensor_shape=state.tensor_shape, variant_val=parts)
    return bytes(changed.SerializeToString())


def _find_count(parts: list[VariantTensorDataProto]) -> tuple[VariantTensorDataProto, int]:
    for part in parts:
        for index, key in enumerate(part.metadata.split(b"@@")[1:]):
            if key.endswith(_KEY):
                return part, index
    raise RuntimeError(
        f"TensorFlow {tf.__version__} saves its shuffles in a way that distdispatch does not know. "
        "Upgrade distdispatch, or install an older TensorFlow."
    )


def _values(part: VariantTensorDataProto) -> list[tf.Tensor]:
    [compressed] = part.tensors
    components = CompressedElement.FromString(_variants(compressed)[0].metadata).component_metadata
    return tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(compressed.SerializeToString(), tf.variant),
        output_types=[component.dtype for component in components],
        output_shapes=[None] * len(components),
    )


def _variants(tensor: TensorProto) -> list[VariantTensorDataProto]:
    """A tensor's content is the length of each variant, and then the variants."""
    if tensor.variant_val:
        return list(tensor.variant_val)
    content, start, lengths = tensor.tensor_content, 0, []
    for _ in range(tf.TensorShape(tensor.tensor_shape).num_elements()):
        length, start = _DecodeVarint(content, start)
        lengths.append(length)
    parts = []
    for length in lengths:
        parts.append(VariantTensorDataProto.FromString(content[start : start + length]))
        start += length
    return parts
