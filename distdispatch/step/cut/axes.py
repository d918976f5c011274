"""Where each axis of an op's inputs ends up in its outputs, as in einsum's notation.

An axis has a label if the op treats each of its places by itself, and None if it mixes them. An op
that is not listed here is taken to mix every axis, which costs speed and never the result.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from distdispatch.step.cut.kinds import MEAN, SUM, Kind

Labels: TypeAlias = Sequence[Hashable | None]


@dataclasses.dataclass(frozen=True)
class Axes:
    """The labels of an op's axes.

    Attributes:
        inputs: By the input's number. An input that is left out must not depend on the shard.
        output: The labels of every output.
        shapes: The inputs that are shapes. Their labels are those of their elements.
        reduces: What an output is whose inputs had the rows on an axis that it lacks.
    """

    inputs: Mapping[int, Labels]
    output: Labels
    shapes: Collection[int] = ()
    reduces: Kind | None = None


class _Unknown(Exception):
    """A rank or a setting is only known when the graph runs."""


_RULES: dict[str, Callable[[tf.Operation], Axes]] = {}


def axes_of(op: tf.Operation) -> Axes | None:
    """Returns None for an op that is not listed, or whose ranks or settings are open."""
    try:
        return _RULES[op.type](op) if op.type in _RULES else None
    except _Unknown:
        return None


def static_elements(vector: tf.Tensor) -> list[int | None] | None:
    """Returns a vector's elements, with None for those that are only known when it runs."""
    if (value := tf.get_static_value(vector)) is not None:
        return list(np.ravel(value).tolist())
    if vector.op.type == "Cast":
        return static_elements(vector.op.inputs[0])
    if vector.op.type in ("Pack", "ConcatV2") and vector.shape.rank == 1:
        parts = list(vector.op.inputs)[: vector.op.get_attr("N")]
        known = [static_elements(part) for part in parts]
        return None if None in known else [one for part in known for one in part or ()]
    return [None] * vector.shape.num_elements() if vector.shape.is_fully_defined() else None


def _rule(names: str) -> Callable[[Callable[[tf.Operation], Axes]], Callable[[tf.Operation], Axes]]:
    def register(rule: Callable[[tf.Operation], Axes]) -> Callable[[tf.Operation], Axes]:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _rank(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise _Unknown
    return int(tensor.shape.rank)


def _value(tensor: tf.Tensor) -> np.ndarray:
    if (value := tf.get_static_value(tensor)) is None:
        raise _Unknown
    return np.asarray(value)


def _elements(vector: tf.Tensor) -> list[int | None]:
    if (elements := static_elements(vector)) is None:
        raise _Unknown
    return elements


def _labels(tensor: tf.Tensor, mixed: Collection[int] = ()) -> list[int | None]:
    """Counts axes from the last, so that those which broadcast together have one label."""
    rank = _rank(tensor)
    return [None if {axis, axis + rank} & {*mixed} else axis for axis in range(-rank, 0)]


def _mixing(op: tf.Operation, mixed: Collection[int], inputs: Sequence[int] = (0,)) -> Axes:
    """For an op that keeps the rank, and mixes along some axes."""
    labels = {index: _labels(op.inputs[index], mixed) for index in inputs}
    return Axes(labels, labels[inputs[0]])


@_rule("""
    Abs Acos Acosh Add AddN AddV2 AsString Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr
    BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh
    Digamma Div DivNoNan Elu EluGrad EnsureShape Equal Erf Erfc Erfinv Exp Expm1
    FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod Greater GreaterEqual Identity Imag Invert
    IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Neg NotEqual OnesLike
    PlaceholderWithDefault Pow PreventGradient Real RealDiv Reciprocal Relu Relu6 Relu6Grad
    ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign
    Sin Sinh Snapshot Softplus SoftplusGrad Softsign Sqrt SqrtGrad Square SquaredDifference
    StaticRegexFullMatch StaticRegexReplace StopGradient StringJoin StringLength StringLower
    StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Sub Tan
    Tanh TanhGrad TruncateDiv Xdivy Xlog1py Xlogy ZerosLike
""")
def _elementwise(op: tf.Operation) -> Axes:
    inputs = dict(enumerate(map(_labels, op.inputs)))
    return Axes(inputs, max(inputs.values(), key=len))


@_rule("Select")
def _select(op: tf.Operation) -> Axes:
    labels = _labels(op.inputs[1])
    return Axes({0: labels[: _rank(op.inputs[0])], 1: labels, 2: labels}, labels)


@_rule("LookupTableFindV2")
def _lookup(op: tf.Operation) -> Axes:
    return _mixing(op, [], inputs=[1])


@_rule("Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB AdjustHue AdjustSaturation")
def _along_last_axis(op: tf.Operation) -> Axes:
    return _mixing(op, [-1])


@_rule("Cholesky MatrixBandPart MatrixInverse FFT2D IFFT2D RFFT2D IRFFT2D")
def _on_matrices(op: tf.Operation) -> Axes:
    return _mixing(op, [-2, -1])


@_rule("""
    AdjustContrastv2 AvgPool AvgPool3D BiasAdd Conv2D Conv3D DepthToSpace DepthwiseConv2dNative
    Dilation2D ExtractImagePatches ExtractVolumePatches LRN MaxPool MaxPool3D MaxPoolV2 ResizeArea
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate SpaceToDepth
""")
def _batch_first(op: tf.Operation) -> Axes:
    if op.type == "BiasAdd" and op.get_attr("data_format") == b"NHWC":
        return _mixing(op, [-1])
    if op.type == "AdjustContrastv2":
        return _mixing(op, [-3, -2, -1])
    return _mixing(op, range(1, _rank(op.inputs[0])))


@_rule("""
    ImageProjectiveTransformV3 InTopKV2 SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits
""")
def _two_inputs_batch_first(op: tf.Operation) -> Axes:
    return Axes({i: ["batch", *[None] * (_rank(op.inputs[i]) - 1)] for i in (0, 1)}, ["batch"])


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: tf.Operation) -> Axes:
    labels = _labels(op.inputs[2], range(1, _rank(op.inputs[2])))
    return Axes({0: labels, 2: labels}, labels, shapes=[0])


@_rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_given_axes(op: tf.Operation) -> Axes:
    return _mixing(op, _value(op.inputs[-1]).ravel().tolist())


@_rule("All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum")
def _reduction(op: tf.Operation) -> Axes:
    labels = _labels(op.inputs[0])
    kept = _labels(op.inputs[0], _value(op.inputs[1]).ravel().tolist())
    keeps_axes = not op.type.startswith("Arg") and op.get_attr("keep_dims")
    output = kept if keeps_axes else [label for label in kept if label is not None]
    is_mean = op.type == "Mean" and op.inputs[0].dtype.is_floating
    return Axes({0: labels}, output, reduces=SUM if op.type == "Sum" else MEAN if is_mean else None)


@_rule("L2Loss")
def _total(op: tf.Operation) -> Axes:
    return Axes({0: _labels(op.inputs[0])}, [], reduces=SUM)


@_rule("UnsortedSegmentSum")
def _segment_sum(op: tf.Operation) -> Axes:
    ids = list(range(_rank(op.inputs[1])))
    return Axes({0: [*ids, *[None] * (_rank(op.inputs[0]) - len(ids))], 1: ids}, [], reduces=SUM)


@_rule("ScatterNd")
def _scatter(op: tf.Operation) -> Axes:
    places = list(range(_rank(op.inputs[0]) - 1))
    updates = [*places, *[None] * (_rank(op.inputs[1]) - len(places))]
    return Axes({0: [*places, None], 1: updates}, [], reduces=SUM)


@_rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(op: tf.Operation) -> Axes:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    inputs = {
        index: [*_labels(op.inputs[index])[:-2], *(pair[::-1] if op.get_attr(flag) else pair)]
        for index, (pair, flag) in enumerate(zip(("ik", "kj"), flags, strict=True))
    }
    return Axes(inputs, [*max(inputs.values(), key=len)[:-2], *"ij"], reduces=SUM)


@_rule("Einsum")
def _einsum(op: tf.Operation) -> Axes:
    def labels(term: str, tensor: tf.Tensor) -> Labels:
        before, _, after = term.partition("...")
        if len({*before, *after}) < len(before + after):  # A diagonal.
            raise _Unknown
        return [*before, *range(len(before + after) - _rank(tensor), 0), *after]

    terms, _, result = op.get_attr("equation").decode().partition("->")
    inputs = dict(enumerate(map(labels, terms.split(","), op.inputs)))
    return Axes(inputs, labels(result, op.outputs[0]), reduces=SUM)


@_rule("Transpose")
def _transpose(op: tf.Operation) -> Axes:
    labels = _labels(op.inputs[0])
    return Axes({0: labels}, [labels[axis] for axis in _value(op.inputs[1])])


@_rule("ExpandDims Pack OneHot")
def _new_axis(op: tf.Operation) -> Axes:
    labels = _labels(op.inputs[0])
    axis = _value(op.inputs[1]).item() if op.type == "ExpandDims" else op.get_attr("axis")
    axis %= len(labels) + 1
    inputs = range(len(op.inputs) if op.type == "Pack" else 1)
    return Axes(dict.fromkeys(inputs, labels), [*labels[:axis], None, *labels[axis:]])


@_rule("Squeeze Unpack")
def _fewer_axes(op: tf.Operation) -> Axes:
    gone = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    if not gone:  # It would also squeeze the rows of a shard that has one.
        raise _Unknown
    labels = _labels(op.inputs[0], gone)
    return Axes({0: labels}, [label for label in labels if label is not None])


@_rule("ConcatV2")
def _concat(op: tf.Operation) -> Axes:
    return _mixing(op, [_value(op.inputs[-1]).item()], inputs=range(len(op.inputs) - 1))


@_rule("Split SplitV")
def _split(op: tf.Operation) -> Axes:
    value, axis = (1, 0) if op.type == "Split" else (0, 2)
    return _mixing(op, [_value(op.inputs[axis]).item()], inputs=[value])


@_rule("Pad PadV2 MirrorPad")
def _pad(op: tf.Operation) -> Axes:
    paddings = op.inputs[1]
    if paddings.op.type == "Pack":
        pairs = list(map(_elements, paddings.op.inputs))
    else:
        pairs = _value(paddings).tolist()
    return _mixing(op, [axis for axis, pair in enumerate(pairs) if pair != [0, 0]])


@_rule("Slice")
def _slice(op: tf.Operation) -> Axes:
    begins, sizes = _elements(op.inputs[1]), _elements(op.inputs[2])
    bounds = zip(begins, sizes, strict=True)
    return _mixing(op, [axis for axis, bound in enumerate(bounds) if bound != (0, -1)])


@_rule("StridedSlice")
def _strided_slice(op: tf.Operation) -> Axes:
    begins, strides = _elements(op.inputs[1]), _elements(op.inputs[3])

    def has(mask: str, index: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> index & 1)

    named = sum(not (has("new_axis", i) or has("ellipsis", i)) for i in range(len(strides)))
    labels, axis = _labels(op.inputs[0]), 0
    output: list[int | None] = []
    for index, stride in enumerate(strides):
        if has("ellipsis", index):
            output += labels[axis : axis + len(labels) - named]
            axis += len(labels) - named
        elif has("new_axis", index):
            output.append(None)
        else:
            is_all = (has("begin", index) or begins[index] == 0) and has("end", index)
            if has("shrink_axis", index) or not is_all or stride != 1:
                labels[axis] = None
            if not has("shrink_axis", index):
                output.append(labels[axis])
            axis += 1
    return Axes({0: labels}, output + labels[axis:])


@_rule("Fill")
def _fill(op: tf.Operation) -> Axes:
    labels = _labels(op.outputs[0])
    return Axes({0: labels}, labels, shapes=[0])


@_rule("BroadcastTo")
def _broadcast(op: tf.Operation) -> Axes:
    labels = _labels(op.outputs[0])
    return Axes({0: _labels(op.inputs[0]), 1: labels}, labels, shapes=[1])


@_rule("Tile")
def _tile(op: tf.Operation) -> Axes:
    labels, multiples = _labels(op.inputs[0]), _elements(op.inputs[1])
    sizes = op.inputs[0].shape.as_list()
    kept = [label if times == 1 else None for label, times in zip(labels, multiples, strict=True)]
    grown = [label if size == 1 else None for label, size in zip(labels, sizes, strict=True)]
    return Axes({0: kept, 1: grown}, labels, shapes=[1])


@_rule("GatherV2 ResourceGather")
def _gather(op: tf.Operation) -> Axes:
    shared, indices = op.get_attr("batch_dims"), list(range(_rank(op.inputs[1])))
    if op.type == "ResourceGather":
        return Axes({1: [None] * shared + indices[shared:]}, indices)
    shared += len(indices) * (shared < 0)
    table: list[int | None] = [*indices[:shared], *_labels(op.inputs[0])[shared:]]
    axis = _value(op.inputs[2]).item() % len(table)
    output = [*table[:axis], *indices[shared:], *table[axis + 1 :]]
    table[axis] = None
    return Axes({0: table, 1: indices}, output)


@_rule("GatherNd")
def _gather_nd(op: tf.Operation) -> Axes:
    places = list(range(_rank(op.inputs[1]) - 1))
    return Axes({1: [*places, None]}, places)
