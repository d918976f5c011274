"""TensorFlow's traced functions, taken apart and called on other devices."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function, attributes
from tensorflow.python.framework import auto_control_deps_utils, func_graph
from tensorflow.python.ops import handle_data_util

from distdispatch.compat.tensorflow import outside_any_graph

_numbers = itertools.count()
# Grappler knows this attribute, and TensorFlow's Python side does not let it through.
_ONE_BODY_FOR_ALL_CALLS = "_nospecialize"


class Function:
    """A traced graph as a function whose arguments are all of its inputs, captures included.

    Args:
        is_compiled: Whether XLA compiles it.
        stays_apart: Whether it remains a call, where TensorFlow would copy it into the caller.
        is_optimized_once: Whether Grappler optimizes it with its caller alone, and not again for
            each device. It must stay apart.
    """

    def __init__(
        self,
        graph: tf.Graph,
        *,
        is_compiled: bool = False,
        stays_apart: bool = False,
        is_optimized_once: bool = False,
    ) -> None:
        marks = {
            "_XlaMustCompile": is_compiled,
            "_noinline": is_compiled or stays_apart,
            _ONE_BODY_FOR_ALL_CALLS: stays_apart,
        }
        self._is_optimized_once = is_optimized_once
        attributes.MONOMORPHIC_FUNCTION_ALLOWLIST |= {_ONE_BODY_FOR_ALL_CALLS}
        self._atomic = atomic_function.from_func_graph(
            f"__distdispatch_{next(_numbers)}", graph, {k: v for k, v in marks.items() if v}
        )

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with _calls_without_grappler() if self._is_optimized_once else contextlib.nullcontext():
            return list(self._atomic.call_flat(*map(tf.convert_to_tensor, inputs)))


@contextlib.contextmanager
def _calls_without_grappler() -> Iterator[None]:
    """Applies to this thread alone."""
    runtime = context.context()
    before = runtime.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(before.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    runtime.function_call_options = context.FunctionCallOptions(before.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = before


def variables_used(graph: tf.Graph) -> list[tf.Variable]:
    """Those of a trace that is under way. `graph.variables` is empty until it has ended."""
    return list(graph._watched_variables)


def graph_from(
    nodes: tf.compat.v1.GraphDef,
    original: tf.Graph,
    inputs: Sequence[str],
    outputs: Sequence[str],
    effects: Sequence[str],
) -> tf.Graph:
    """Returns a function's graph made of `nodes`, which may call what `original` calls.

    `inputs` and `outputs` name tensors. `effects` names the ops that must run besides.
    """
    graph = func_graph.FuncGraph("stage")
    with graph.as_default():
        for function in original._functions.values():
            graph._add_function_recursive(function)
        tf.graph_util.import_graph_def(nodes, name="")
    graph.inputs = list(map(graph.get_tensor_by_name, inputs))
    graph.outputs = list(map(graph.get_tensor_by_name, outputs))
    graph.control_outputs = list(map(graph.get_operation_by_name, effects))
    return graph


def mirrored_variable(handle: tf.Tensor) -> tf.Variable | None:
    """Returns the variable that has a copy on each replica, given the handle of one copy."""
    container = getattr(handle, "_distributed_container", None)
    return container() if container else None


def written_by(op: tf.Operation) -> list[tf.Tensor]:
    """Returns the handles of the variables that an op may write, also in a function it calls."""
    if not op._is_stateful:
        return []
    handles = auto_control_deps_utils.get_read_write_resource_inputs(op)[1]
    # Only a variable's handle has a shape and a dtype. A lookup table counts as written.
    return [h for h in handles if handle_data_util.get_resource_handle_data(h).shape_and_type]


@contextlib.contextmanager
def as_one_device() -> Iterator[None]:
    """Hides the strategy from this thread. Variables are read and written in their first copy."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        with distribute_lib.UpdateContext(0):
            yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def counting_one_replica() -> Iterator[None]:
    """Makes `num_replicas_in_sync` 1 on this thread, for every strategy. Hold the tracing lock."""
    original, thread = distribute_lib.StrategyBase.num_replicas_in_sync, threading.get_ident()

    def count(strategy: tf.distribute.Strategy) -> int:
        return 1 if threading.get_ident() == thread else original.fget(strategy)

    def unchanged_by_gather(value: object, axis: int, options: object = None) -> object:
        return value

    def unchanged_by_reduce(reduce_op: object, value: object, options: object = None) -> object:
        return value

    # TensorFlow's own give the same for one replica, through a custom gradient that hides that.
    alone = vars(distribute_lib._get_default_replica_context())
    alone.update(all_gather=unchanged_by_gather, all_reduce=unchanged_by_reduce)
    distribute_lib.StrategyBase.num_replicas_in_sync = property(count)
    try:
        yield
    finally:
        distribute_lib.StrategyBase.num_replicas_in_sync = original
        del alone["all_gather"], alone["all_reduce"]


@contextlib.contextmanager
def at_top_level(strategy: tf.distribute.Strategy | None = None) -> Iterator[None]:
    """Leaves any trace and any replica for a while, and enters `strategy`'s scope if given one.

    Under `tf.init_scope` alone, a new variable would still make the `tf.function` trace again.
    """
    graph = tf.compat.v1.get_default_graph()
    before = graph._variable_creator_stack, graph._distribution_strategy_stack
    graph._variable_creator_stack, graph._distribution_strategy_stack = [], []
    try:
        with outside_any_graph(), strategy.scope() if strategy else contextlib.nullcontext():
            yield
    finally:
        graph._variable_creator_stack, graph._distribution_strategy_stack = before
