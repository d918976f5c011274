"""TensorFlow's runtime and graphs."""

import contextlib
import ctypes
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.autograph.core import converter
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import kernels
from tensorflow.python.ops import control_flow_util

_this_thread = threading.local()
# A strategy that the user makes, and a cluster's, number their groups from 1.
_key_bases = itertools.count(1000, 100)

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction


def has_kernel(op: str) -> bool:
    """Whether this build can run `op`. Builds without NCCL still export its Python wrappers."""
    return bool(kernels.get_registered_kernels_for_op(op).kernel)


def has_started() -> bool:
    """Whether TensorFlow's devices are fixed. The public way to find out fixes them."""
    return bool(context.context()._initialized)


def mirrored_with_own_keys(devices: Sequence[str]) -> tf.distribute.MirroredStrategy:
    """Returns a strategy that sums with collectives. By default all strategies share their keys."""
    strategy = tf.distribute.MirroredStrategy.__new__(tf.distribute.MirroredStrategy)
    strategy._collective_key_base = next(_key_bases)
    strategy.__init__(devices)
    return strategy


def launches_collectives(graph: tf.Graph) -> bool:
    """Whether devices wait for each other in a function's graph, or in one that it calls."""
    # A collective op captures a new key at each call, through any depth of functions.
    return bool(getattr(graph, "deferred_external_captures", ())) or any(
        op.type.startswith("Nccl") for op in graph.get_operations()
    )


def hold_while_replicas_meet(lock: contextlib.AbstractContextManager[object]) -> None:
    """Makes this replica hold `lock` in each `merge_call`, until its `strategy.run` ends."""
    replica = tf.distribute.get_replica_context()
    merge_call = replica.merge_call

    def locked_merge_call(merge_fn: Callable[..., object], *args: object, **kwargs: object) -> Any:
        def locked(*values: object, **named: object) -> object:
            with lock:
                return merge_fn(*values, **named)

        return merge_call(locked, *args, **kwargs)

    replica.merge_call = locked_merge_call


def takes_lock(function: ConcreteFunction, section: tf.CriticalSection) -> bool:
    """Whether `function`, or one that it calls, enters the critical section."""
    return any(capture is section._handle for capture in function.graph.external_captures)


def reduces_on_one_device(strategy: tf.distribute.Strategy) -> bool:
    """Whether a strategy sums without collectives. It has no getter for its cross-device ops."""
    ops = getattr(strategy.extended, "_cross_device_ops", None)
    return isinstance(ops, tf.distribute.ReductionToOneDevice)


def flat_caller(function: ConcreteFunction) -> Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]:
    """Calls a concrete function on flat tensors. The public call costs as much as a small step."""
    atomic, runtime = function.inference_fn, context.context()
    # A collective takes a new key at each call, without which its shapes could not vary.
    fixed = None if function.graph.deferred_external_captures else function.captured_inputs
    name, outputs = atomic.name.decode(), len(function.outputs)
    options = tuple(itertools.chain(*runtime.function_call_options.as_attrs().items()))

    def call(tensors: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        captures = function.captured_inputs if fixed is None else fixed
        try:
            return execute.execute(name, outputs, tensors + captures, options, runtime) or ()
        except tf.errors.OpError:
            with atomic_function.InterpolateRuntimeError(atomic):  # Adds where the op was made.
                raise

    return call


def keep_outputs_on_their_devices() -> None:
    """Call it last in a function being traced.

    TensorFlow passes each output through an Identity without a device. That lands on the default
    one, so an output of GPU:1 would be copied there and back.
    """

    def device_of(op: tf.Operation) -> str:
        return str(op.device or (op.inputs[0].device if op.type == "Identity" else ""))

    tf.compat.v1.get_default_graph()._add_device_to_stack(device_of)


def keep_thread_state() -> None:
    """Lets the calling pool thread keep its Python thread state after a py_function returns.

    Otherwise every call rebuilds TensorFlow's thread-local state, which doubles its cost.
    """
    if not hasattr(_this_thread, "is_kept"):
        _this_thread.is_kept = True
        ctypes.pythonapi.PyGILState_Ensure()


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts Python control flow on tensors. The public ways change the type of exceptions."""
    options = converter.ConversionOptions(recursive=True, optional_features=None)

    def converted(*args: Any, **kwargs: Any) -> Any:
        status = tf.__internal__.autograph.control_status_ctx()
        with type(status)(type(status.status).ENABLED):
            return autograph.converted_call(function, args, kwargs, options=options)

    return converted


def is_compiled(function: tf.types.experimental.PolymorphicFunction) -> bool:
    """Whether a `tf.function` was made with `jit_compile=True`, which has no public getter."""
    return bool(function._jit_compile)


def tape_is_recording() -> bool:
    """Whether a gradient tape is open on this thread."""
    return bool(record.could_possibly_record())


@contextlib.contextmanager
def outside_any_graph() -> Iterator[None]:
    """`tf.init_scope`, but tapes opened inside it still record, as a gradient penalty needs."""
    with tf.init_scope():
        record.pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        try:
            yield
        finally:
            record.pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def inside_xla() -> bool:
    """Whether the graph being traced will be compiled."""
    graph = tf.compat.v1.get_default_graph()
    return bool(control_flow_util.GraphOrParentsInXlaContext(graph))
