"""A dispatched call as part of the user's own `tf.function`."""

import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from distdispatch.calling.entry import Branch, Shared
from distdispatch.calling.outputs import Leaf, Output, as_outputs
from distdispatch.devices import batches, thread_pool
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines import py_function, switch
from distdispatch.engines.tracing import Trace, specs_of

ALTERNATIVES = (
    "Train the entries with dd.Trainer, or make the choice inside a model with dd.RandomChoice."
)
TAPE_MESSAGE = (
    "A Dispatcher cannot run under a gradient tape: gradients do not cross its py_function or "
    f"its replicas. {ALTERNATIVES}"
)

Call = Callable[[Branch, Batch, Shared], Output]
Arguments = tuple[Batch, Shared]


class EmbeddedCall:
    """Builds the switch over the entries, and checks that their outputs agree.

    Args:
        call: Runs a branch on `(batch, shared)`, eagerly or while tracing.
        signature: The specs of the output, or None to take them from the entries.
        run_plain_eagerly: Whether plain functions go through a py_function.
    """

    def __init__(self, call: Call, signature: Specs, run_plain_eagerly: bool) -> None:
        self._call = call
        self._specs = signature
        self._origin = None if signature is None else "output_signature states"
        self._is_stated = signature is not None
        self._run_plain_eagerly = run_plain_eagerly
        self._nesting = 0

    def build(
        self, index: tf.Tensor, branches: Mapping[int, Branch], arguments: Arguments
    ) -> Output:
        plain = {i: b for i, b in branches.items() if b.is_plain and self._run_plain_eagerly}
        for branch in plain.values():
            self._inspect(branch, arguments)
        cases: dict[int, Callable[[], list[Leaf]]] = {
            i: functools.partial(self._traced, branch, arguments) for i, branch in branches.items()
        }
        cases |= dict.fromkeys(plain, functools.partial(self._eager, index, plain, arguments))
        flat = switch.switch(index, cases)
        supply = iter(tf.nest.flatten(flat))
        return tf.nest.map_structure(lambda spec: spec and next(supply), self._specs)

    def _traced(self, branch: Branch, arguments: Arguments) -> list[Leaf]:
        return self._checked(self._call(branch, *arguments), branch.name)

    def _inspect(self, branch: Branch, arguments: Arguments) -> None:
        """Traces a plain function, only to learn its output and whether it can deadlock."""
        has_spare_thread = thread_pool.size() > 1
        if self._is_stated and has_spare_thread:
            return
        hang = (
            f"Entry {branch.name!r} runs eagerly inside your tf.function, and would deadlock if "
            "it called a tf.function, because TensorFlow's pool has one thread. Make the strategy "
            'with dd.mirrored_strategy() first, or use engine="graph".'
        )
        try:
            trace = Trace(functools.partial(self._call, branch), specs_of(arguments))
        except Exception as error:
            advice = (
                f"Entry {branch.name!r} was traced to find the shape of its output. If it only "
                "runs eagerly, give the Dispatcher an output_signature."
            )
            error.add_note(hang if self._is_stated else advice)
            raise
        if not has_spare_thread and trace.concrete.graph.as_graph_def().library.function:
            raise RuntimeError(hang)
        self._nesting = max(self._nesting, py_function.nesting_in(trace.concrete))
        self._agree(trace.output_specs, branch.name)

    def _eager(
        self, index: tf.Tensor, plain: Mapping[int, Branch], arguments: Arguments
    ) -> list[Leaf]:
        leaves = tf.nest.flatten(arguments)
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, batches.TENSORS)]

        # A py_function's body runs outside the device scope that it was traced in.
        device = tf.constant(0).device

        def run(pick: tf.Tensor, *tensors: Leaf) -> list[Leaf]:
            given = dict(zip(places, tensors, strict=True))
            now = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
            branch = plain[int(pick)]
            with tf.device(device):
                output = self._call(branch, *tf.nest.pack_sequence_as(arguments, now))
                return self._checked(output, branch.name)

        specs = [spec for spec in tf.nest.flatten(self._specs) if spec is not None]
        kinds = [spec.dtype if isinstance(spec, tf.TensorSpec) else spec for spec in specs]
        inputs = [index, *(leaves[i] for i in places)]
        outputs = py_function.call_from_graph(run, inputs, kinds, self._nesting)
        return list(map(_with_static_shape, outputs, specs))

    def _checked(self, output: Output, name: str) -> list[Leaf]:
        output = as_outputs(output, name)
        self._agree(specs_of(output), name)
        pairs = zip(tf.nest.flatten(output), tf.nest.flatten(self._specs), strict=True)
        return [_with_static_shape(value, spec) for value, spec in pairs if spec is not None]

    def _agree(self, specs: Specs, name: str) -> None:
        if self._origin is None:
            self._specs, self._origin = specs, f"entry {name!r} returns"
        elif not _compatible(specs, self._specs):
            raise ValueError(
                f"Entry {name!r} returns {specs}, but {self._origin} {self._specs}. Inside a "
                "tf.function the outputs must agree: make them equal, allow for the difference "
                "with None in an output_signature, or call the Dispatcher eagerly."
            )


def without_gradient(value: Output, anchor: tf.Variable, inputs: Arguments) -> Output:
    """Returns `value`, with a gradient that raises.

    `anchor` is a trainable variable, which any tape watches. Without it, a tape would not see the
    variables that a py_function uses, and would return None.
    """

    @tf.custom_gradient
    def guarded(tensor: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, Callable[..., None]]:
        def refuse(*_: object) -> None:
            raise RuntimeError(TAPE_MESSAGE)

        return tf.identity(tensor), refuse

    def is_float(leaf: object) -> bool:
        return isinstance(leaf, tf.Tensor) and (leaf.dtype.is_floating or leaf.dtype.is_complex)

    sources = [anchor.read_value(), *filter(is_float, tf.nest.flatten(inputs))]
    return tf.nest.map_structure(
        lambda leaf: guarded(leaf, *sources) if is_float(leaf) else leaf,
        value,
        expand_composites=True,
    )


def _compatible(found: Specs, wanted: Specs) -> bool:
    try:
        tf.nest.assert_same_structure(found, wanted, check_types=False)
    except (TypeError, ValueError):
        return False
    pairs = zip(tf.nest.flatten(found), tf.nest.flatten(wanted), strict=True)
    return all(a is b or (a and b and b.is_compatible_with(a)) for a, b in pairs)


def _with_static_shape(value: Leaf, spec: tf.TypeSpec) -> Leaf:
    return tf.ensure_shape(value, spec.shape) if isinstance(value, tf.Tensor) else value
