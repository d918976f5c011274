"""Functions that are traced once for each kind of batch."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch, Specs

# Tracing redirects Keras variables for a moment, so two traces must not overlap.
tracing_lock = threading.RLock()
_Made = TypeVar("_Made")


class Trace:
    """`function(*arguments)` as a graph. In `signature`, what is not a spec is a constant."""

    def __init__(
        self,
        function: Callable[..., Batch],
        signature: tuple[Specs, ...],
        *,
        jit_compile: bool = False,
    ) -> None:
        self.signature = Signature(signature)
        self._leaves = tf.nest.flatten(signature)
        self._output: Batch = None

        def flat_function(*tensors: Batch) -> list[tf.Tensor]:
            supply = iter(tensors)
            leaves = [next(supply) if _is_spec(leaf) else leaf for leaf in self._leaves]
            self._output = function(*tf.nest.pack_sequence_as(signature, leaves))
            tf_compat.keep_outputs_on_their_devices()
            return tensors_in(self._output)

        with tracing_lock:
            traced = tf.function(flat_function, autograph=False, jit_compile=jit_compile or None)
            self.concrete = traced.get_concrete_function(*filter(_is_spec, self._leaves))
        self.run_flat = tf_compat.flat_caller(self.concrete)
        self._output_leaves = tf.nest.flatten(self._output, expand_composites=True)

    @property
    def output_specs(self) -> Specs:
        return specs_of(self._output)

    def __call__(self, *arguments: Batch) -> Batch:
        return self.as_output(self.run_flat(tensors_in(arguments)))

    def as_output(self, outputs: Sequence[tf.Tensor]) -> Batch:
        """Gives flat tensors the structure that the function returned."""
        if isinstance(self._output, tf.Tensor):
            return outputs[0]
        supply = iter(outputs)
        leaves = [None if leaf is None else next(supply) for leaf in self._output_leaves]
        return tf.nest.pack_sequence_as(self._output, leaves, expand_composites=True)


class BySignature(Generic[_Made]):
    """Calls `make(signature)` once for each kind of batch. A size that has varied is left open."""

    def __init__(self, make: Callable[[tuple[Specs, ...]], _Made]) -> None:
        self._make = make
        self._made: list[tuple[Signature, _Made]] = []

    def find(self, *arguments: Batch) -> _Made:
        """Returns what was made for these arguments, of which the first is the batch."""
        for signature, made in self._made:
            if signature.accepts(arguments):
                return made
        with tracing_lock:
            near = next((m for m in self._made if m[0].accepts(arguments, any_sizes=True)), None)
            if near and near[0].accepts(arguments):
                return near[1]  # Another thread has just made it.
            specs = specs_of(arguments)
            made = self.add(
                *(tf.nest.map_structure(widened, specs, near[0].specs) if near else specs)
            )
            self._made = [other for other in self._made if other is not near]
            return made

    def add(self, batch: Specs, *others: Specs) -> _Made:
        """Makes one for these specs, and any batch size."""
        specs = (batches.with_any_rows(batch), *others)
        made = self._make(specs)
        self._made = [(Signature(specs), made), *self._made]
        return made


class Traces(BySignature[Trace]):
    """Traces `function(batch, *others)` on demand."""

    def __init__(self, function: Callable[..., Batch]) -> None:
        super().__init__(functools.partial(Trace, function))

    def __call__(self, *arguments: Batch) -> Batch:
        return self.find(*arguments)(*arguments)


class Signature:
    """The specs of a function's arguments."""

    def __init__(self, specs: tuple[Specs, ...]) -> None:
        self.specs, self._leaves = specs, tf.nest.flatten(specs)

    def accepts(self, arguments: tuple[Batch, ...], *, any_sizes: bool = False) -> bool:
        try:
            tf.nest.assert_same_structure(self.specs, arguments)
        except (TypeError, ValueError):
            return False
        pairs = zip(self._leaves, tf.nest.flatten(arguments), strict=True)
        return all(_fits(leaf, value, any_sizes) for leaf, value in pairs)


class TraceCache:
    """Lets the same code build one graph, or run from Python with a graph for each of its parts."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, Trace] = {}

    def call(
        self,
        key: Hashable,
        function: Callable[..., Batch],
        *arguments: Batch,
        specs: Callable[[tuple[Batch, ...]], tuple[Specs, ...]] | None = None,
    ) -> Batch:
        """Adds `function` to the graph being traced. Outside one, runs its trace under `key`.

        `specs` gives the signature for the arguments, where their shapes vary under one key.
        """
        if not tf.executing_eagerly():
            return function(*arguments)
        if key not in self._traces:
            self._traces[key] = Trace(function, (specs or specs_of)(arguments))
        return self._traces[key](*arguments)


def specs_of(nest: Batch) -> Specs:
    """Returns `nest` with a spec in place of each tensor."""
    return tf.nest.map_structure(
        lambda x: tf.type_spec_from_value(x) if isinstance(x, batches.TENSORS) else x, nest
    )


def blame_entry(error: BaseException, name: str, jit_compile: bool) -> None:
    """Names the entry on its exception. Raises a plainer one where XLA is at fault."""
    text = error.message if isinstance(error, tf.errors.OpError) else ""
    if jit_compile and any(sign in text for sign in _XLA_SIGNS):
        reason = next(line for line in text.splitlines() if any(s in line for s in _XLA_SIGNS))
        raise xla_error(name, reason.strip()[:400]) from error
    error.add_note(f"Raised in entry {name!r}.")
    if "RecvAsync is cancelled" in text and "root error" not in text:
        error.add_note(
            "An operation failed on one device, and this is only another that waited for it. "
            "With TF_CPP_MIN_LOG_LEVEL=1, TensorFlow logs the cause: 'aborting with status'."
        )


def xla_error(name: str, reason: str) -> ValueError:
    return ValueError(
        f"XLA cannot compile entry {name!r}. Use jit_compile=False, or replace what it cannot "
        f"handle: {reason}"
    )


_XLA_SIGNS = ("XLA_CPU_JIT", "XLA_GPU_JIT", "XLA compilation", "tf2xla", "XLA can't", "XLA has")


def _is_spec(leaf: object) -> bool:
    return isinstance(leaf, tf.TypeSpec)


def tensors_in(nest: Batch) -> list[tf.Tensor]:
    """Returns the plain tensors of a nest, with ragged and sparse ones taken apart."""
    tensors: list[tf.Tensor] = []
    for leaf in tf.nest.flatten(nest):
        if isinstance(leaf, tf.Tensor):
            tensors.append(leaf)
        elif isinstance(leaf, batches.TENSORS):
            tensors += tf.nest.flatten(leaf, expand_composites=True)
    return tensors


def _fits(leaf: Specs, value: Batch, any_sizes: bool) -> bool:
    if not _is_spec(leaf):
        plain = isinstance(leaf, (str, bytes, int, float)) and type(leaf) is type(value)
        return bool(leaf is value or (plain and leaf == value))
    if not isinstance(value, leaf.value_type) or value.dtype != leaf.dtype:
        return False
    wanted: Sequence[int | None] = leaf.shape.as_list()
    found = value.shape.as_list()
    return len(wanted) == len(found) and (
        any_sizes or all(size in (None, other) for size, other in zip(wanted, found, strict=True))
    )


def widened(new: Specs, old: Specs) -> Specs:
    """Returns a spec that leaves open the sizes in which two differ."""
    if not _is_spec(new):
        return new
    return batches.with_shape(new, new.shape.most_specific_compatible_shape(old.shape))
