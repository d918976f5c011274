"""Finds out whether an entry's rows depend on each other, by running its trace on made-up rows.

Only the forward pass runs, on one device, and every variable that it writes is put back.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import keras as keras_compat
from distdispatch.devices import batches, randomness
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines.replicated import Recording
from distdispatch.engines.wiring import Stage
from distdispatch.step.dry_run import FRACTION
from distdispatch.step.gradients import Layout, ShardPass
from distdispatch.step.tasks import Measurement

_ROWS, _OPEN_SIZE = 4, 32
_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class Mixing:
    """What a probe found.

    Attributes:
        layer: The path of the first op whose rows depend on each other, or None if none does.
        is_mean: For each scalar that it could compute, whether that is a mean over the rows.
    """

    layer: str | None = None
    is_mean: Mapping[str, bool] = dataclasses.field(default_factory=dict)


def probe(recording: Recording[Layout], code: ShardPass) -> Mixing:
    """Finds nothing where made-up rows cannot tell: for text, ragged or sparse input, say."""
    specs, measured = recording.specs[0], recording.facts.measurement
    leaves = [spec for spec in tf.nest.flatten(specs) if spec is not None]
    if not leaves or not all(map(_can_make_up, leaves)):
        return Mixing()
    traced: Recording[Layout] | Recording[Measurement] = recording
    rows = leaves[0].shape[0]
    try:
        if rows == 1 or (rows and measured.means):
            opened = _with_any_rows(code, specs)
            traced, measured, rows = opened, opened.facts, None
        made_up = [_made_up(leaves, rows or _ROWS, seed) for seed in (0, 1)]
        means = {name: _Runner(traced, [value.name]) for name, value in measured.means.items()}
        is_mean = {name: _is_mean(one, made_up[0]) for name, one in means.items() if one.can_run}
        return Mixing(_mixing_layer(traced, measured.rows, *made_up), is_mean)
    except (tf.errors.OpError, TypeError, ValueError):
        return Mixing()  # The model refuses the made-up rows, which is no fault of the real ones.


class _Runner:
    """Computes tensors of a recording for a batch.

    Attributes:
        can_run: False if they need other replicas, or Python code that may have effects.
    """

    def __init__(self, recording: Recording[Layout] | Recording[Measurement], names: list[str]):
        wiring, self._recording = recording.wiring, recording
        self.body = wiring.ancestors(names, data_only=True)
        kinds = {wiring.nodes[name].op for name in self.body}
        calls_python = any("PyFunc" in node.op for node in wiring.every_node)
        self.can_run = self.body.isdisjoint(wiring.meetings) and not calls_python
        self.is_random = any("Random" in kind or "While" in kind for kind in kinds)
        self.repeats = not any(map(randomness.is_stateful_random, kinds))
        self.names = names

    @functools.cached_property
    def _stage(self) -> Stage:
        return self._recording.wiring.part(self.body, self.names)

    @functools.cached_property
    def _function(self) -> graphs.Function:
        return graphs.Function(self._stage.graph)

    def __call__(self, batch: Sequence[np.ndarray]) -> list[np.ndarray]:
        recording, function = self._recording, self._function
        with batches.on_host():
            given = map(tf.constant, [np.int32(0), *batch, np.float64(1)])
            values = {t.name: v for t, v in zip(recording.graph.inputs, given, strict=False)}
        values.update(recording.captures)
        ops = map(recording.graph.get_operation_by_name, self.body)
        handles = (values.get(handle.name) for op in ops for handle in graphs.written_by(op))
        variables = (graphs.mirrored_variable(handle) for handle in handles if handle is not None)
        with recording.replicas.on(0):
            copies = [variable.values[0] for variable in variables if variable is not None]
            before = [tf.identity(copy) for copy in copies]
            try:
                outputs = function.run_unoptimized([values[name] for name in self._stage.inputs])
            finally:
                for copy, value in zip(copies, before, strict=True):
                    copy.assign(value)
        return [output.numpy().astype(np.float64) for output in outputs]


def _mixing_layer(
    recording: Recording[Layout] | Recording[Measurement],
    rows: Sequence[tf.Tensor],
    batch: Sequence[np.ndarray],
    other: Sequence[np.ndarray],
) -> str | None:
    """Keeps the second row, replaces the others, and looks for a second row that has changed."""
    # Up to `whole_batch`, rows must keep to themselves.
    joined = [meeting.sent for meeting in recording.meetings.held if meeting.kind == "join"]
    candidates = (_Runner(recording, [t.name]) for t in (*rows, *joined) if t.dtype.is_floating)
    names = [name for r in candidates if r.can_run and r.repeats for name in r.names]
    changed = [np.concatenate([b[:1], a[1:2], b[2:]]) for a, b in zip(batch, other, strict=True)]

    def mixed(names: list[str]) -> Iterator[str]:
        runner = _Runner(recording, names)
        for name, one, two in zip(names, runner(batch), runner(changed), strict=True):
            has_rows = one.shape == two.shape and one.shape[:1] == (len(batch[0]),)
            if has_rows and _differ(one[1], two[1]):
                yield name

    if not names or (found := next(mixed(names), None)) is None:
        return None
    body = recording.wiring.ancestors([found], data_only=True)
    ops = [op for op in recording.graph.get_operations() if op.name in body and op.inputs]
    inner = [
        tensor.name
        for op in ops
        for tensor in op.outputs
        if tensor.dtype.is_floating and tensor.shape[:1].is_compatible_with([len(batch[0])])
    ]
    return next(mixed(inner), found).rpartition("/")[0]


def _is_mean(runner: _Runner, batch: Sequence[np.ndarray]) -> bool:
    halves = [[leaf[: _ROWS // 2] for leaf in batch], [leaf[_ROWS // 2 :] for leaf in batch]]
    whole, mean = runner(batch)[0], np.mean([runner(half)[0] for half in halves])
    if runner.is_random:  # Other draws give other values, but a sum is twice as large.
        return not abs(whole) > 1.5 * abs(mean)
    return not _differ(whole, mean)


def _differ(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(one.size and np.abs(one - other).max() > _TOLERANCE * np.abs(one).max() + 1e-12)


def _with_any_rows(code: ShardPass, specs: Specs) -> Recording[Measurement]:
    def forward(slot: int, shard: Batch, fraction: tf.Tensor) -> tuple[None, Measurement]:
        with keras_compat.global_seeds_from(code.seeds):
            return None, code.measure(shard, fraction)

    with code.being_traced():
        return Recording(code.replicas, forward, [batches.with_any_rows(specs), FRACTION])


def _can_make_up(spec: tf.TypeSpec) -> bool:
    is_number = spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_bool
    return isinstance(spec, tf.TensorSpec) and is_number


def _made_up(specs: Sequence[tf.TensorSpec], rows: int, seed: int) -> list[np.ndarray]:
    """Floats between 0 and 1, and whole numbers that any table of two rows can look up."""
    random = np.random.default_rng(seed)
    leaves = []
    for spec in specs:
        shape = [rows, *(size or _OPEN_SIZE for size in spec.shape[1:])]
        values = random.random(shape) if spec.dtype.is_floating else random.integers(0, 2, shape)
        leaves.append(values.astype(spec.dtype.as_numpy_dtype))
    return leaves
