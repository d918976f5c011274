"""Follows the rows of a shard through a forward pass, and adds what makes its result exact.

The pass was traced as for one device. Each op is left alone if it works row by row. A sum over the
rows waits for the other shards only where its total is needed, and any other op gets the whole
batch. The backward pass is taken from the edited graph, and so is exact too.
"""

import graphlib
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from distdispatch.compat import graphs, rewriting
from distdispatch.step.cut import draws, rules
from distdispatch.step.cut.kinds import (
    LOCAL,
    MEAN,
    SAME,
    SUM,
    Kind,
    NotRowByRow,
    Rows,
    Sizes,
    describe,
)
from distdispatch.step.cut.place import Place

# Marks on ops: code that is declared per row, and the results of `whole_batch`.
PER_ROW, WHOLE_BATCH = "distdispatch_per_row", "distdispatch_whole_batch"

ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("Case", "If", "StatelessCase", "StatelessIf")
# Every shard may run these. Any other op with state or effects, such as Python code, runs once.
_REPEATABLE = (
    *("Assert", "CheckNumerics", "LookupTableFind", "LookupTableSize", "PrintV2"),
    *("ReadVariableOp", "Resource", "VariableShape", "While"),
    *ASSIGNMENTS,
    *_CALLS,
    *_BRANCHES,
    *draws.STATEFUL,
)
_WITH_WEIGHTS = ("BatchMatMul", "Conv", "DepthwiseConv", "Einsum", "MatMul", "ResourceGather")


class Reader:
    """Finds the kinds of a graph's tensors, without editing it.

    Attributes:
        cuts: The draws that have a batch axis, also those in functions.

    Raises:
        NotRowByRow: From any method, if the graph cannot run on shards.
    """

    def __init__(
        self,
        kinds: dict[str, Kind],
        cuts: dict[draws.Path, draws.Cut],
        path: draws.Path = (),
        is_declared: bool = False,
    ) -> None:
        self.cuts = cuts
        self._kinds, self._path, self._is_declared = kinds, path, is_declared

    def kind(self, tensor: tf.Tensor) -> Kind:
        return self._kinds[tensor.name]

    def read(self, ends: Iterable[tf.Operation]) -> None:
        """Reads these ops and those that they take values from."""
        for op in self._in_order(ends):
            node = op.node_def
            is_declared = self._is_declared or rewriting.is_marked(node, PER_ROW)
            if not is_declared:
                _require_repeatable(op, node)
            outputs = self._outputs(op, node, is_declared)
            self._kinds[op.name] = SAME  # An op without outputs has been read too.
            self._kinds.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))

    def _in_order(self, ends: Iterable[tf.Operation]) -> Iterable[tf.Operation]:
        inputs: dict[tf.Operation, list[tf.Operation]] = {}
        waiting = [op for op in ends if not self._is_read(op)]
        while waiting:
            if (op := waiting.pop()) not in inputs:
                inputs[op] = [one.op for one in op.inputs if not self._is_read(one.op)]
                waiting += inputs[op]
        return graphlib.TopologicalSorter(inputs).static_order()

    def _is_read(self, op: tf.Operation) -> bool:
        return op.name in self._kinds or f"{op.name}:0" in self._kinds

    def _outputs(self, op: tf.Operation, node: rewriting.NodeDef, is_declared: bool) -> list[Kind]:
        if rewriting.is_marked(node, WHOLE_BATCH) and self.kind(op.inputs[0]) is not SAME:
            raise NotRowByRow.at(op, "asks for the whole batch inside a tf.function or a branch")
        if rewriting.has_custom_gradient(node) and self._path and not is_declared:
            raise NotRowByRow.at(op, "has a custom gradient inside a tf.function or a branch")
        if (outputs := self._as_it_is(op, node, is_declared)) is not None:
            return outputs
        if not is_declared:
            raise NotRowByRow.at(op)
        return self._local(op, node)

    def _as_it_is(
        self, op: tf.Operation, node: rewriting.NodeDef, is_declared: bool
    ) -> list[Kind] | None:
        """Returns the outputs' kinds, if the op is exact with its inputs as they are."""
        kinds = [self.kind(t) if is_declared else self._outside(t) for t in op.inputs]
        if all(kind is SAME for kind in kinds):
            return [SAME] * len(op.outputs)
        if op.type in draws.SHAPED:
            return self._drawn(op, kinds, is_declared)
        if op.type in _CALLS or op.type in _BRANCHES:
            return self._called(op, node, kinds, is_declared)
        outputs = rules.outputs_of(op, kinds)
        if is_declared and outputs and (SUM in outputs or MEAN in outputs):
            return None
        return outputs

    def _outside(self, tensor: tf.Tensor) -> Kind:
        """Takes the user's word for a tensor that leaves declared code: rows, or their mean."""
        kind = self.kind(tensor)
        if kind is not LOCAL:
            return kind
        if tensor.op.type == "Placeholder" or tensor.shape.rank is None:
            raise NotRowByRow.at(tensor.op, "is ragged, sparse or of unknown rank")
        if tensor.shape.rank and tensor.shape[0] is None:
            return Rows(0)
        if not tensor.dtype.is_floating:
            raise NotRowByRow.at(
                tensor.op, "is declared per row, and gives neither rows nor a mean"
            )
        return MEAN

    def _local(self, op: tf.Operation, node: rewriting.NodeDef) -> list[Kind]:
        inside = draws.nodes_inside(op.graph, node)
        if any(one.op in draws.SHAPED or one.op in draws.STATEFUL for one in inside):
            raise NotRowByRow.at(op, "draws random numbers that cannot be shared out by row")
        return [LOCAL] * len(op.outputs)

    def _drawn(self, op: tf.Operation, kinds: list[Kind], is_declared: bool) -> list[Kind] | None:
        (shape, *others), output = kinds, op.outputs[0]
        if any(kind is not SAME for kind in others) or output.shape.rank is None:
            return None
        if shape is LOCAL and is_declared:
            if not output.shape.rank or output.shape[0] is not None:
                return [SAME]
            axis: int | None = 0
        else:
            axis = shape.axis if isinstance(shape, Sizes) else None
        if axis is None:
            return None
        self.cuts[(*self._path, op.name)] = draws.cut_of(op, axis)
        return [Rows(axis)]

    def _called(
        self, op: tf.Operation, node: rewriting.NodeDef, kinds: list[Kind], is_declared: bool
    ) -> list[Kind] | None:
        first = int(op.type in _BRANCHES)  # All shards must take the same branch.
        if first and kinds[0] is not SAME:
            return None
        results, cuts = [], dict[draws.Path, draws.Cut]()
        for number, function in enumerate(rewriting.called_functions(node)):
            graph = rewriting.graph_of(op, function.name, op.inputs[first:])
            given = dict(zip((one.name for one in graph.inputs), kinds[first:], strict=True))
            reader = Reader(given, cuts, (*self._path, op.name, str(number)), is_declared)
            writes = writes_of(graph)
            try:
                reader.read([*(output.op for output in graph.outputs), *writes])
                if any(reader.kind(one) is not SAME for write in writes for one in write.inputs):
                    return None
                known = reader.kind if is_declared else reader._outside
                results.append(list(map(known, graph.outputs)))
            except NotRowByRow:
                return None
        if any(result != results[0] for result in results):
            return None
        self.cuts.update(cuts)
        return results[0]


class Partition(Reader):
    """Reads the graph being traced, and edits it where an op needs other shards' values.

    Args:
        batch: The shard's tensors.
        metrics: The names of the handles of the metrics' variables.

    Attributes:
        changes: Handles, each with this shard's term of the variable's next value.
        waits_midway: The first op after which layers with weights wait for the other shards.
    """

    def __init__(self, batch: Sequence[object], place: Place, metrics: Collection[str]) -> None:
        kinds: dict[str, Kind] = {}
        for leaf in batch:
            for tensor in filter(tf.is_symbolic_tensor, tf.nest.flatten(leaf, True)):
                kinds[tensor.name] = Rows(0) if tensor is leaf else LOCAL
        super().__init__(kinds, {})
        self.changes: list[tuple[tf.Tensor, tf.Tensor]] = []
        self.waits_midway: str | None = None
        self._place, self._metrics = place, metrics
        self._from_batch = set(kinds)
        self._wholes: dict[str, tf.Tensor] = {}
        # For each tensor, the op before it that needed the whole batch, or a sum over it.
        self._after_join: dict[str, tf.Operation] = {}
        self._after_sum: dict[str, tf.Operation] = {}
        self._last_uses: dict[str, tf.Operation] = {}
        self._is_checking = False

    def terms(self, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Edits the graph, and returns this shard's term of each result's sum over the shards."""
        graph = tf.compat.v1.get_default_graph()
        order = {op: number for number, op in enumerate(graph.get_operations())}
        ends = [*(result.op for result in results), *writes_of(graph)]
        for op in sorted(self._in_order(ends), key=order.__getitem__):
            self._last_uses.update((t.name, op) for t in op.inputs if t.dtype == tf.resource)
        self.read(ends)
        # What is left only checks or prints values, which it may do on the shard's own.
        self._is_checking = True
        self.read(op for op in order if _has_effects(op))
        self._is_checking = False
        return [self._place.counted(self._term(result)) for result in results]

    def _outputs(self, op: tf.Operation, node: rewriting.NodeDef, is_declared: bool) -> list[Kind]:
        if rewriting.is_marked(node, WHOLE_BATCH):
            self._set_input(op, 0, self._whole(op.inputs[0], None))
            outputs: list[Kind] = [SAME]
        elif op.type in ASSIGNMENTS and self.kind(op.inputs[1]) is not SAME:
            self._assign(op, is_declared)
            outputs = []
        elif is_declared and not graphs.written_by(op):
            self._make_whole(op, (SUM, MEAN))
            outputs = super()._outputs(op, node, is_declared)
        else:
            outputs = self._made_exact(op, node, is_declared)
        if rewriting.has_custom_gradient(node) and not is_declared:
            rewriting.wrap_gradient(op, self._checked)
        self._follow(op)
        return outputs

    def _made_exact(self, op: tf.Operation, node: rewriting.NodeDef, declared: bool) -> list[Kind]:
        """Tries ever dearer edits of the inputs, up to giving the op the whole batch."""
        declared |= self._is_checking and LOCAL in map(self.kind, op.inputs)
        edits = (self._use_known_wholes, self._add_terms, self._wait_for_sums, self._take_own_rows)
        for edit in edits:
            if (outputs := self._as_it_is(op, node, declared)) is not None:
                return outputs
            edit(op)
        if (outputs := self._as_it_is(op, node, declared)) is not None:
            return outputs
        if self._is_checking or (declared and LOCAL in map(self.kind, op.inputs)):
            if graphs.written_by(op):
                raise NotRowByRow.at(op, "is declared per row, and writes variables in a loop")
            return self._local(op, node)
        for index, tensor in enumerate(op.inputs):
            self._set_input(op, index, self._whole(tensor, op))
        return [SAME] * len(op.outputs)

    def _use_known_wholes(self, op: tf.Operation) -> None:
        """Uses what needs no further all-reduce: the batch's sizes, and earlier totals."""
        for index, tensor in enumerate(op.inputs):
            kind = self.kind(tensor)
            if isinstance(kind, Sizes) or (kind in (SUM, MEAN) and tensor.name in self._wholes):
                self._set_input(op, index, self._whole(tensor, op))

    def _add_terms(self, op: tf.Operation) -> None:
        """Lets a sum over the shards wait, as when a regulariser is added to the loss."""
        if op.type not in rules.ADDITIVE or self._is_checking:
            return
        kinds = [self._outside(tensor) for tensor in op.inputs]
        terms = rules.terms_of(op)
        if all(k is SAME or (i in terms and k in (SUM, MEAN)) for i, k in enumerate(kinds)):
            for index in terms:
                self._set_input(op, index, self._term(op.inputs[index]))

    def _wait_for_sums(self, op: tf.Operation) -> None:
        kinds = [self._known(tensor) for tensor in op.inputs]
        is_ratio = op.type in ("DivNoNan", "RealDiv") and all(k in (SUM, MEAN) for k in kinds)
        for index, kind in enumerate(kinds):
            if kind in (SUM, MEAN) and not (is_ratio and index == 0):
                self._set_input(op, index, self._whole(op.inputs[index], op))

    def _take_own_rows(self, op: tf.Operation) -> None:
        for index, axis in rules.whole_inputs(op, list(map(self._known, op.inputs))).items():
            if (whole := op.inputs[index]).shape[axis] is None and _is_numeric(whole):
                self._set_input(op, index, self._new(self._place.own_part(whole, axis), Rows(axis)))

    def _make_whole(self, op: tf.Operation, kinds: Collection[Kind]) -> None:
        for index, tensor in enumerate(op.inputs):
            if self.kind(tensor) in kinds:
                self._set_input(op, index, self._whole(tensor, op))

    def _known(self, tensor: tf.Tensor) -> Kind:
        return self.kind(tensor) if self._is_checking else self._outside(tensor)

    def _assign(self, op: tf.Operation, is_declared: bool) -> None:
        """A variable's last write waits for the step's own all-reduce, and so needs none itself."""
        handle, value = op.inputs
        if is_declared and self.kind(value) is LOCAL:
            value = self._new(self._declared_term(op), SUM)
        if self._outside(value) not in (SUM, MEAN) or self._last_uses[handle.name] is not op:
            self._set_input(op, 1, self._whole(value, op))
            return
        term = self._term(value)
        if op.type != "AssignVariableOp":
            rewriting.set_input(op, 1, tf.zeros_like(term))
            old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=term.dtype)
            term = self._place.same_as_term(old) + (term if "Add" in op.type else -term)
        self.changes.append((handle, self._place.counted(term)))

    def _declared_term(self, op: tf.Operation) -> tf.Tensor:
        """What shards write alone is added up in a metric, and otherwise averaged."""
        (handle, value), place = op.inputs, self._place
        if handle.name not in self._metrics:
            return (place.mean_as_term if value.dtype.is_floating else place.same_as_term)(value)
        reads = (one for one in without_copies(value).op.inputs if is_read_of(one, handle))
        old = next(reads, None) if op.type == "AssignVariableOp" else tf.zeros_like(value)
        if old is None:
            raise NotRowByRow.at(op, "is declared per row, and does not add to the metric's state")
        return value - old + place.same_as_term(old)

    def _term(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns a tensor whose sum over the shards is `tensor`'s value on the whole batch."""
        kind, place = self._outside(tensor), self._place
        if kind is SUM:
            return tensor
        if not _is_numeric(tensor):
            raise NotRowByRow.at(
                tensor.op, f"gives {tensor.dtype.name}, which devices cannot share"
            )
        if isinstance(kind, Rows):
            term = place.rows_as_term(tensor, kind.axis)
        elif kind is MEAN:
            term = place.mean_as_term(tensor)
        else:
            term = place.same_as_term(self._whole(tensor, None))
        return self._new(term, SUM, like=tensor)

    def _whole(self, tensor: tf.Tensor, user: tf.Operation | None) -> tf.Tensor:
        """Returns `tensor`'s value on the whole batch. `user` is None for `whole_batch`."""
        kind = self._outside(tensor)
        if kind is SAME:
            return tensor
        if tensor.name not in self._wholes:
            if isinstance(kind, Sizes):
                self._wholes[tensor.name] = self._new(self._whole_sizes(tensor, kind), SAME)
                return self._wholes[tensor.name]
            if user is not None and not _is_numeric(tensor):
                raise NotRowByRow.at(user)
            if not isinstance(kind, Rows):
                self._place.has_open_width |= not tensor.shape.is_fully_defined()
            whole = self._new(self._place.total(self._term(tensor)), SAME, like=tensor)
            self._wholes[tensor.name] = whole
            if user is not None:
                after = self._after_join if isinstance(kind, Rows) else self._after_sum
                after.setdefault(whole.name, user if isinstance(kind, Rows) else tensor.op)
        return self._wholes[tensor.name]

    def _whole_sizes(self, sizes: tf.Tensor, kind: Sizes) -> tf.Tensor:
        op = sizes.op
        # A GPU computes a product in its own memory, from where the host would have to read it.
        if op.type in ("Cast", "Prod"):
            return rewriting.copy_of(op.node_def, [self._whole(t, op) for t in op.inputs])[0]
        grows = tf.constant(list(map(int, kind.counts)), sizes.dtype, sizes.shape)
        return sizes + grows * (self._place.whole_size(sizes) - sizes)

    def _new(self, tensor: tf.Tensor, kind: Kind, like: tf.Tensor | None = None) -> tf.Tensor:
        self._kinds[tensor.name] = kind
        if not isinstance(kind, Sizes) and like is not None:
            self._inherit([like], [tensor])
        return tensor

    def _set_input(self, op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
        if (old := op.inputs[index]) is not tensor:
            if self.kind(tensor) is not SAME or not isinstance(self.kind(old), Sizes):
                self._inherit([old], [tensor])
            rewriting.set_input(op, index, tensor)

    def _follow(self, op: tf.Operation) -> None:
        """Notices layers with weights that would run on the whole batch, on every device."""
        if op.type in ("Shape", "ShapeN", "Size"):
            return
        is_call = op.type.endswith(draws.CALLERS)
        has_weights = (is_call or op.type.startswith(_WITH_WEIGHTS)) and any(
            one.dtype == tf.resource or (not is_call and one.name not in self._from_batch)
            for one in op.inputs
        )
        for tensor in op.inputs if has_weights and not self._is_checking else ():
            if tensor.name in self._after_join and self.kind(tensor) is SAME:
                raise NotRowByRow.at(self._after_join[tensor.name])
            if tensor.name in self._after_sum and self.waits_midway is None:
                self.waits_midway = describe(self._after_sum[tensor.name])
        self._inherit(op.inputs, op.outputs)

    def _inherit(self, sources: Sequence[tf.Tensor], results: Sequence[tf.Tensor]) -> None:
        for source in (tensor.name for tensor in sources):
            for result in (tensor.name for tensor in results):
                if source in self._from_batch:
                    self._from_batch.add(result)
                for after in (self._after_join, self._after_sum):
                    if source in after:
                        after.setdefault(result, after[source])

    def _checked(self, gradient_of: rewriting.GradientFunction) -> rewriting.GradientFunction:
        """A custom gradient may mix rows where its forward pass does not."""

        def checked(op: tf.Operation, *given: tf.Tensor | None) -> Sequence[tf.Tensor | None]:
            upstream = [None if g is None else tf.identity(tf.convert_to_tensor(g)) for g in given]
            for tensor, gradient in zip(op.outputs, upstream, strict=True):
                if gradient is not None:
                    self._kinds[gradient.name] = _kind_of_gradient(self._outside(tensor))
            gradients = gradient_of(op, *upstream)
            reader = Reader(self._kinds, self.cuts)
            for tensor, found in zip(op.inputs, gradients, strict=True):
                if found is not None and tf.get_static_value(tensor) is None:
                    dense = tf.convert_to_tensor(found)
                    reader.read([dense.op])
                    if reader.kind(dense) != _kind_of_gradient(self._outside(tensor)):
                        raise NotRowByRow.at(op, "has a custom gradient that may mix rows")
            return gradients

        return checked


def writes_of(graph: tf.Graph) -> list[tf.Operation]:
    return [op for op in graph.get_operations() if graphs.written_by(op)]


def without_copies(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor that this one is a copy or a cast of."""
    while tensor.op.type in ("Cast", "Identity"):
        tensor = tensor.op.inputs[0]
    return tensor


def is_read_of(tensor: tf.Tensor, handle: tf.Tensor) -> bool:
    read = without_copies(tensor).op
    return bool(read.type == "ReadVariableOp" and read.inputs[0] is handle)


def _kind_of_gradient(kind: Kind) -> Kind:
    return kind if isinstance(kind, Rows) else SUM if kind is SAME else SAME


def _has_effects(op: tf.Operation) -> bool:
    is_pure = op.type == "ReadVariableOp" or op.type in draws.STATEFUL
    return (rewriting.is_stateful(op.type) and not is_pure) or "PyFunc" in op.type


def _require_repeatable(op: tf.Operation, node: rewriting.NodeDef) -> None:
    for inner in draws.nodes_inside(op.graph, node):
        if "PyFunc" in inner.op:
            raise NotRowByRow.at(op, "calls Python, which may look at any row")
        if rewriting.is_stateful(inner.op) and not inner.op.startswith(_REPEATABLE):
            raise NotRowByRow.at(op, f"has state or effects of its own ({inner.op})")
        if inner is not node and inner.device and "_class" in inner.attr:
            raise NotRowByRow.at(op, f"ties an op to the first device ({inner.name})")


def _is_numeric(tensor: tf.Tensor) -> bool:
    dtype = tensor.dtype
    is_number = dtype.is_floating or dtype.is_integer or dtype.is_bool
    return bool(is_number and tensor.shape.rank is not None)
