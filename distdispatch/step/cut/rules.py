"""The kinds of an op's outputs, given those of its inputs."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.step.cut.axes import Axes, axes_of, static_elements
from distdispatch.step.cut.kinds import MEAN, SAME, SUM, Kind, Rows, Sizes

# A sum over the shards may wait until after an op that is linear in these inputs together.
ADDITIVE = {"Add", "AddN", "AddV2", "ConcatV2", "Pack", "SelectV2", "Sub"}
_LINEAR_IN_FIRST = """
    Cumsum EnsureShape ExpandDims GatherV2 Identity Mean Neg Reshape ReverseV2 Slice Squeeze
    StopGradient StridedSlice Sum Transpose Unpack
""".split()  # noqa: SIM905
_KEEP_ELEMENTS = ("EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient")


def outputs_of(op: tf.Operation, kinds: Sequence[Kind]) -> list[Kind] | None:
    """Returns None unless the op can run on each shard, with its inputs as they are."""
    if op.type == "IdentityN":
        return list(kinds)
    if op.type in ("Rank", "Shape", "ShapeN", "Size"):
        return _measured(op, kinds)
    if SUM in kinds or MEAN in kinds:
        kind = _linear(op, kinds)
    elif op.type == "Reshape" and isinstance(kinds[0], Rows):
        kind = _reshaped(op, kinds[0], kinds[1])
    elif (counts := _shape_arithmetic(op, kinds)) is not None:
        return [Sizes(tuple(map(bool, np.ravel(one)))) if np.any(one) else SAME for one in counts]
    else:
        kind = _by_axes(op, kinds)
    if kind is None or not all(has_open_rows(output, kind) for output in op.outputs):
        return None
    return [kind] * len(op.outputs)


def has_open_rows(tensor: tf.Tensor, kind: Kind) -> bool:
    """A size that the graph knows, along the rows, is a batch size written into the model."""
    return not (isinstance(kind, Rows) and tensor.shape.rank and tensor.shape[kind.axis])


def terms_of(op: tf.Operation) -> range:
    """The inputs of an additive op that are added, or placed side by side."""
    return range(op.type == "SelectV2", len(op.inputs) - (op.type == "ConcatV2"))


def whole_inputs(op: tf.Operation, kinds: Sequence[Kind]) -> dict[int, int]:
    """Returns the inputs that have the whole batch's rows where others have the shard's.

    Each comes with the axis of its rows.
    """
    axes = axes_of(op)
    if axes is None or (label := _row_label(axes, kinds)) is None:
        return {}
    found = _unsharded(op, axes, kinds, label)
    return {index: axis for index, axis in found.items() if index not in axes.shapes}


def _by_axes(op: tf.Operation, kinds: Sequence[Kind]) -> Kind | None:
    axes = axes_of(op)
    if axes is None or (label := _row_label(axes, kinds)) is None:
        return None
    if _unsharded(op, axes, kinds, label):
        return None
    if label not in axes.output:
        return axes.reduces
    group = max((kind.group for kind in kinds if isinstance(kind, Rows)), default=1)
    return Rows(list(axes.output).index(label), group)


def _row_label(axes: Axes, kinds: Sequence[Kind]) -> Hashable | None:
    """Returns the one label that the rows have in all inputs."""
    labels = set()
    for index, kind in enumerate(kinds):
        if kind is SAME:
            continue
        if not isinstance(kind, Rows | Sizes) or isinstance(kind, Sizes) != (index in axes.shapes):
            return None
        if index not in axes.inputs or kind.axis is None:
            return None
        labels.add(axes.inputs[index][kind.axis])
    return labels.pop() if len(labels) == 1 else None


def _unsharded(
    op: tf.Operation, axes: Axes, kinds: Sequence[Kind], label: Hashable
) -> dict[int, int]:
    found = {}
    for index, labels in axes.inputs.items():
        if kinds[index] is SAME and label in labels:
            axis = list(labels).index(label)
            if index in axes.shapes or op.inputs[index].shape[axis] != 1:
                found[index] = axis
    return found


def _linear(op: tf.Operation, kinds: Sequence[Kind]) -> Kind | None:
    varying = [index for index, kind in enumerate(kinds) if kind is not SAME]
    kind, is_float = kinds[varying[0]], op.outputs and op.outputs[0].dtype.is_floating
    if op.type in ADDITIVE:
        terms = [index for index in terms_of(op) if not _is_zero(op.inputs[index])]
        is_linear = varying == terms and all(kinds[index] is kind for index in terms)
    elif op.type == "Mul":
        is_linear = len(varying) == 1
    elif op.type in ("Cast", "DivNoNan", "Mean", "RealDiv"):
        is_linear = varying == [0] and bool(is_float)
    else:
        is_linear = varying == [0] and op.type in _LINEAR_IN_FIRST
    return kind if is_linear else None


def _is_zero(tensor: tf.Tensor) -> bool:
    value = tf.get_static_value(tensor) if tensor.op.type == "Const" else None
    return value is not None and tensor.dtype != tf.string and not np.any(value)


def _reshaped(op: tf.Operation, rows: Rows, target: Kind) -> Rows | None:
    """Rows stay together if the axes before them are as many places as they were."""
    old, new = op.inputs[0].shape, op.outputs[0].shape
    wanted = static_elements(op.inputs[1]) or []
    if isinstance(target, Sizes):
        axis = target.axis
    else:
        axis = wanted.index(-1) if target is SAME and -1 in wanted else None
    if axis is None or old.rank is None or new.rank is None:
        return None
    before = old[: rows.axis].num_elements()
    if before is None or before != new[:axis].num_elements():
        return None
    had = rows.group * math.prod(size or 1 for size in old[rows.axis + 1 :])
    has = math.prod(size or 1 for size in new[axis + 1 :])
    if had % has:
        return Rows(axis) if isinstance(target, Sizes) else None
    return Rows(axis, had // has if new[axis + 1 :].is_fully_defined() else 1)


def _measured(op: tf.Operation, kinds: Sequence[Kind]) -> list[Kind] | None:
    outputs: list[Kind] = []
    for tensor, kind in zip(op.inputs, kinds, strict=True):
        if op.type == "Rank" or kind in (SAME, SUM, MEAN) or isinstance(kind, Sizes):
            outputs.append(SAME)
        elif not isinstance(kind, Rows) or tensor.shape.rank is None:
            return None
        elif op.type == "Size":
            outputs.append(Sizes((True,)))
        else:
            outputs.append(Sizes(tuple(axis == kind.axis for axis in range(tensor.shape.rank))))
    return outputs


def _shape_arithmetic(op: tf.Operation, kinds: Sequence[Kind]) -> list[np.ndarray] | None:
    """Follows the counts of rows through an op on shapes. Returns each output's `counts`."""
    if not all(kind is SAME or isinstance(kind, Sizes) for kind in kinds):
        return None
    if not all(_is_short_vector(tensor) for tensor in (*op.inputs, *op.outputs)):
        return None
    first, *_ = counts = [
        np.array(kind.counts) if isinstance(kind, Sizes) else np.zeros(_length(tensor), bool)
        for tensor, kind in zip(op.inputs, kinds, strict=True)
    ]
    if op.type in ("ConcatV2", "Pack"):
        return [np.concatenate(counts[: op.get_attr("N")])]
    if op.type == "Mul":
        return None if (first & counts[1]).any() else [first | counts[1]]
    if any(map(np.any, counts[1:])):
        return None
    if op.type == "Cast" or op.type in _KEEP_ELEMENTS:
        return [first]
    if op.type == "Unpack":
        return list(first)
    if op.type == "Prod":
        return [np.array(True)] if first.sum() == 1 and _length(op.outputs[0]) == 1 else None
    places = _selected(op, len(first))
    return None if places is None else [first[places]]


def _selected(op: tf.Operation, length: int) -> np.ndarray | None:
    """Returns the places of a vector that an op takes."""
    settings = [tf.get_static_value(tensor) for tensor in op.inputs[1:]]
    if any(setting is None for setting in settings):
        return None
    places = np.arange(length)
    if op.type == "GatherV2":
        return places[settings[0]]
    if op.type == "Slice":
        return places[settings[0][0] :][: _length(op.outputs[0])]
    if op.type != "StridedSlice" or op.get_attr("new_axis_mask") or op.get_attr("ellipsis_mask"):
        return None
    (begin,), (end,), (stride,) = settings
    if op.get_attr("shrink_axis_mask"):
        return places[begin]
    begin = None if op.get_attr("begin_mask") else begin
    return places[begin : None if op.get_attr("end_mask") else end : stride]


def _is_short_vector(tensor: tf.Tensor) -> bool:
    shape = tensor.shape
    return bool(tensor.dtype.is_integer and shape.is_fully_defined() and shape.rank <= 1)


def _length(tensor: tf.Tensor) -> int:
    return int(tensor.shape.num_elements())
