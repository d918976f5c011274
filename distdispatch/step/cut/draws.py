"""Makes random draws independent of the devices, and of when the run was resumed.

A draw with a batch axis becomes the shard's own part of the whole batch's draw. A draw from
`tf.random`, whose state no checkpoint can hold, becomes a stateless one from the run's seeds.
"""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from typing import TypeAlias

import tensorflow as tf

from distdispatch.compat import rewriting
from distdispatch.compat.rewriting import NodeDef
from distdispatch.step.cut.place import scaled, take

# Each call that leads to an op, with the number of its function, and then the op's own name.
Path: TypeAlias = tuple[str, ...]
_Draw: TypeAlias = Callable[..., tf.Tensor]


def _with_parameters(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


# Each takes a seed, the output's dtype and the op's inputs.
STATEFUL: dict[str, _Draw] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(
        shape, seed, dtype=dtype
    ),
    "RandomUniformInt": lambda seed, dtype, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, dtype
    ),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(
        shape, seed, dtype=dtype
    ),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "RandomGamma": lambda seed, dtype, shape, alpha: tf.random.stateless_gamma(
        _with_parameters(shape, alpha), seed, alpha, dtype=dtype
    ),
    "RandomPoissonV2": lambda seed, dtype, shape, rate: tf.random.stateless_poisson(
        _with_parameters(shape, rate), seed, rate, dtype
    ),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(
        logits, count, seed, dtype
    ),
    "RandomShuffle": lambda seed, dtype, value: tf.random.experimental.stateless_shuffle(
        value, seed
    ),
}
_STATELESS = """
    StatelessRandomBinomial StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomNormal
    StatelessRandomNormalV2 StatelessRandomPoisson StatelessRandomUniform
    StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2 StatelessRandomUniformInt
    StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormal
    StatelessTruncatedNormalV2
""".split()  # noqa: SIM905
# The draws whose first input is the shape.
SHAPED = {*_STATELESS, *STATEFUL} - {"Multinomial", "RandomShuffle"}

CALLERS = ("PartitionedCall", "Case", "If", "While")  # Endings: each has several variants.
_ARGUMENTS = {
    "start": tf.TensorSpec([], tf.int32),
    "own_rows": tf.TensorSpec([], tf.int32),
    "total_rows": tf.TensorSpec([], tf.int32),
    "seed": tf.TensorSpec([2], tf.int32),
}
_VALUES_PER_COUNT = 4  # Philox makes so many, for types of up to 32 bits.
_PHILOX_ALGORITHMS = (1, 3)  # By name, and as the default on CPUs and GPUs.
_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a shard gets its part of a draw.

    Attributes:
        shape: The output's sizes, as far as the graph knows them.
        can_skip: Whether the generator can skip to the shard's values, without making the others.
    """

    axis: int
    shape: tuple[int | None, ...]
    can_skip: bool


def cut_of(op: tf.Operation, axis: int) -> Cut:
    is_philox = op.type == "RandomUniform" or (
        op.type == "StatelessRandomUniformV2"
        and tf.get_static_value(op.inputs[3]) in _PHILOX_ALGORITHMS
    )
    output = op.outputs[0]
    return Cut(axis, tuple(output.shape), is_philox and axis == 0 and output.dtype.size <= 4)


def op_types(graph: tf.Graph) -> set[str]:
    """The types of a graph's ops, and of those in the functions that it calls."""
    types = {op.type for op in graph.get_operations()}
    calls = (op for op in graph.get_operations() if op.type.endswith(CALLERS))
    return types | {node.op for op in calls for node in nodes_inside(graph, op.node_def)}


def nodes_inside(graph: tf.Graph, node: NodeDef) -> Iterator[NodeDef]:
    """Yields a node, and those of the functions that it calls."""
    yield node
    for function in rewriting.called_functions(node) if node.op.endswith(CALLERS) else ():
        for inner in rewriting.definition_of(graph, function.name).node_def:
            yield from nodes_inside(graph, inner)


class Draws:
    """Replaces draws, in a graph's definition, with calls of functions that it adds to the graph.

    Draws have no gradient, so this can follow the backward pass, and reach into loops and branches.
    """

    def __init__(self, graph: tf.Graph, cuts: Mapping[Path, Cut], for_xla: bool) -> None:
        self._graph, self._for_xla = graph, for_xla
        self._cuts = cuts
        self._functions: dict[object, str] = {}
        self._stateful = itertools.count()

    def rewrite(
        self, nodes: MutableSequence[NodeDef], arguments: Sequence[str], path: Path = ()
    ) -> bool:
        """Returns whether it changed any. `arguments` name the tensors of `_ARGUMENTS`."""
        has_changed = False
        for node in nodes:
            cut = self._cuts.get((*path, node.name))
            if cut is not None or node.op in STATEFUL:
                self._replace(node, cut, arguments)
                has_changed = True
            elif node.op.endswith(CALLERS):
                has_changed |= self._rewrite_call(node, arguments, (*path, node.name))
        return has_changed

    def _replace(self, node: NodeDef, cut: Cut | None, arguments: Sequence[str]) -> None:
        types = rewriting.input_types(node)
        number = next(self._stateful) if node.op in STATEFUL else None
        key = node.op, tuple(types), _output_type(node), cut, number
        original = NodeDef()
        original.CopyFrom(node)

        def draw(*inputs: tf.Tensor) -> tf.Tensor:
            own, place = inputs[: len(types)], inputs[len(types) :]
            # Inlined, its ops are named after the call, as those that led up to the draw are.
            with tf.name_scope("part_of_draw"):
                return self._draw(original, cut, number, own, *place)

        if key not in self._functions:
            specs = [*(tf.TensorSpec(None, dtype) for dtype in types), *_ARGUMENTS.values()]
            traced = tf.function(draw, autograph=False).get_concrete_function(*specs)
            traced.add_to_graph(self._graph)
            self._functions[key] = traced.function_def.signature.name
        node.op = "PartitionedCall"
        node.attr.clear()
        node.attr["f"].func.name = self._functions[key]
        node.attr["Tin"].list.type.extend(dtype.as_datatype_enum for dtype in types)
        node.attr["Tout"].list.type.append(_output_type(original).as_datatype_enum)
        _pass_arguments(node, arguments)

    def _draw(
        self,
        node: NodeDef,
        cut: Cut | None,
        number: int | None,
        inputs: Sequence[tf.Tensor],
        start: tf.Tensor,
        own_rows: tf.Tensor,
        total_rows: tf.Tensor,
        seed: tf.Tensor,
    ) -> tf.Tensor:
        dtype = _output_type(node)
        if number is not None:
            seed += [zlib.crc32(str(number).encode()) >> 1, 0]

        def draw(first: tf.Tensor) -> tf.Tensor:
            if number is None:
                return rewriting.copy_of(node, [first, *inputs[1:]])[0]
            return STATEFUL[node.op](seed, dtype, first, *inputs[1:])

        if cut is None:
            return draw(inputs[0])
        size = inputs[0][cut.axis]
        skipped = scaled(size, start, own_rows)
        if cut.can_skip:
            key, counter = (
                inputs[1:3]
                if number is None
                else tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
            )
            return self._uniform_part(inputs[0], cut, skipped, key, counter, dtype)
        growth = scaled(size, total_rows, own_rows) - size
        whole = tf.concat([inputs[0][: cut.axis], [size + growth], inputs[0][cut.axis + 1 :]], 0)
        return take(draw(whole), cut.axis, skipped, size, roll=self._for_xla)

    def _uniform_part(
        self,
        shape: tf.Tensor,
        cut: Cut,
        skipped_rows: tf.Tensor,
        key: tf.Tensor,
        counter: tf.Tensor,
        dtype: tf.DType,
    ) -> tf.Tensor:
        """Advances Philox's counter past the earlier shards' values, and draws only this one's."""
        rows, *widths = tf.unstack(shape, len(cut.shape))
        width = math.prod(widths, start=tf.ones([], shape.dtype))
        skipped = tf.cast(skipped_rows, tf.int64) * tf.cast(width, tf.int64)
        counts = tf.stack([skipped // _VALUES_PER_COUNT, 0])
        counter = tf.bitcast(tf.bitcast(counter, tf.int64) + counts, tf.uint64)

        def draw(shape: Sequence[tf.Tensor] | tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.StatelessRandomUniformV2(
                shape=shape, key=key, counter=counter, alg=_PHILOX_ALGORITHMS[0], dtype=dtype
            )

        if math.prod(size or 1 for size in cut.shape[1:]) % _VALUES_PER_COUNT == 0:
            return draw(shape)
        # In the shape's own type, which a GPU keeps on the host.
        offset = skipped_rows % _VALUES_PER_COUNT * (width % _VALUES_PER_COUNT) % _VALUES_PER_COUNT
        values = draw([rows * width + _VALUES_PER_COUNT - 1])
        return tf.reshape(take(values, 0, offset, rows * width, roll=self._for_xla), shape)

    def _rewrite_call(self, node: NodeDef, arguments: Sequence[str], path: Path) -> bool:
        has_cuts = any(known[: len(path)] == path for known in self._cuts)
        if not (has_cuts or any(n.op in STATEFUL for n in nodes_inside(self._graph, node))):
            return False
        is_loop = node.op.endswith("While")
        for number, reference in enumerate(rewriting.called_functions(node)):
            function = rewriting.FunctionDef()
            function.CopyFrom(rewriting.definition_of(self._graph, reference.name))
            is_body = is_loop and reference.name == node.attr["body"].func.name
            inner = _take_arguments(function, is_body)
            if is_body:
                inner[-1] = self._add_seed_of_iteration(function, inner[-1])
            self.rewrite(function.node_def, inner, (*path, str(number)))
            reference.name = function.signature.name = f"__distdispatch_draws_{next(_numbers)}"
            rewriting.add_function(self._graph, function)
        _pass_arguments(node, arguments)
        return True

    def _add_seed_of_iteration(self, body: rewriting.FunctionDef, seed: str) -> str:
        """Returns the name of a seed that differs in each turn of a loop."""

        def mix(seed: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
            bits = tf.random.stateless_uniform([2], seed, None, None, tf.int32, alg="philox")
            return bits + tf.stack([0, turn])

        turn = body.signature.input_arg[0]  # TensorFlow's own counter.
        specs = _ARGUMENTS["seed"], tf.TensorSpec([], tf.int32)
        traced = tf.function(mix, autograph=False).get_concrete_function(*specs)
        traced.add_to_graph(self._graph)
        node = body.node_def.add(name=f"{seed}_of_turn", op="PartitionedCall")
        node.input.extend([seed, turn.name])
        node.attr["f"].func.name = traced.function_def.signature.name
        node.attr["Tin"].list.type.extend([turn.type] * 2)
        node.attr["Tout"].list.type.append(turn.type)
        return f"{node.name}:output:0"


def _output_type(node: NodeDef) -> tf.DType:
    name = next(key for key in ("output_dtype", "Tout", "dtype", "T") if key in node.attr)
    return tf.as_dtype(node.attr[name].type)


def _pass_arguments(call: NodeDef, arguments: Sequence[str]) -> None:
    data = [name for name in call.input if not name.startswith("^")]
    call.input[:] = [*data, *arguments, *call.input[len(data) :]]
    is_loop = call.op.endswith("While")
    for spec in _ARGUMENTS.values():
        call.attr["T" if is_loop else "Tin"].list.type.append(spec.dtype.as_datatype_enum)
        if is_loop:
            call.attr["output_shapes"].list.shape.append(spec.shape.as_proto())
    call.attr.pop("_output_shapes", None)


def _take_arguments(function: rewriting.FunctionDef, returns_them: bool) -> list[str]:
    names = [f"distdispatch_{name}" for name in _ARGUMENTS]
    for name, spec in zip(names, _ARGUMENTS.values(), strict=True):
        dtype = spec.dtype.as_datatype_enum
        function.signature.input_arg.add(name=name, type=dtype)
        if "_input_shapes" in function.attr:
            function.attr["_input_shapes"].list.shape.append(spec.shape.as_proto())
        if returns_them:
            function.signature.output_arg.add(name=f"{name}_result", type=dtype)
            function.ret[f"{name}_result"] = name
    return names
