"""TensorFlow's traced functions, taken apart and called on other devices."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function import atomic_function, attributes
from tensorflow.python.framework import auto_control_deps_utils, func_graph, random_seed

from distdispatch.compat.tensorflow import outside_any_graph

_numbers = itertools.count()
_this_thread = threading.local()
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
        self._outputs = len(graph.outputs)
        self._is_optimized_once = is_optimized_once
        self._is_plain = not (is_compiled or stays_apart)
        attributes.MONOMORPHIC_FUNCTION_ALLOWLIST |= {_ONE_BODY_FOR_ALL_CALLS}
        self._atomic = atomic_function.from_func_graph(
            f"__distdispatch_{next(_numbers)}", graph, {k: v for k, v in marks.items() if v}
        )

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self._is_plain and getattr(_this_thread, "has_one_device", False):
            return self._call_as_op(inputs)
        with _calls_without_grappler() if self._is_optimized_once else contextlib.nullcontext():
            return list(self._atomic.call_flat(*map(tf.convert_to_tensor, inputs)))

    def _call_as_op(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        graph, signature = tf.compat.v1.get_default_graph(), self._atomic.definition.signature
        graph._add_function_recursive(self._atomic)
        tensors = list(map(tf.convert_to_tensor, inputs))
        return list(
            graph._create_op_internal(
                signature.name, tensors, op_def=signature, name="call"
            ).outputs
        )

    def run_unoptimized(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Runs it now. For a call or two, optimizing the graph costs more than it saves."""
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        options = ("executor_type", "", "config_proto", config.SerializeToString())
        name = self._atomic.name.decode()
        return list(execute.execute(name, self._outputs, list(inputs), options, context.context()))


@contextlib.contextmanager
def calls_on_one_device() -> Iterator[None]:
    """Promises that each `Function` that this thread calls needs no device but its caller's.

    In a switch that stays a call, an ordinary call is never inlined, and changes threads twice.
    """
    _this_thread.has_one_device = True
    try:
        yield
    finally:
        _this_thread.has_one_device = False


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
    """Returns the handles of what an op may change, itself or in a function that it calls."""
    if not op._is_stateful:
        return []
    return list(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])


def seeds_handed_out(graph: tf.Graph) -> int:
    """Counts the random ops of a graph that took their seed from their place in it."""
    return int(random_seed._graph_to_seed_dict.get(graph, 0))


def skip_seeds(graph: tf.Graph, count: int) -> None:
    """Makes a new graph number its random ops from `count`."""
    random_seed._graph_to_seed_dict[graph] = count


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Hides the strategy and the replica from the code inside, which then acts as on one device."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def counting_one_replica(holds: bool = True) -> Iterator[None]:
    """Makes `num_replicas_in_sync` 1 on this thread, for every strategy and replica context."""
    _install_count()
    before, _this_thread.counts_one = getattr(_this_thread, "counts_one", False), holds
    try:
        yield
    finally:
        _this_thread.counts_one = before


@functools.cache
def _install_count() -> None:
    original = distribute_lib.StrategyBase.num_replicas_in_sync

    def count(strategy: tf.distribute.Strategy) -> int:
        return 1 if getattr(_this_thread, "counts_one", False) else original.fget(strategy)

    distribute_lib.StrategyBase.num_replicas_in_sync = property(count, doc=original.__doc__)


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


class Meeting(Protocol):
    """What a replica that is traced alone does where it would wait for the others."""

    def all_reduce(self, tensor: tf.Tensor, is_mean: bool) -> tf.Tensor: ...

    def all_gather(self, tensor: tf.Tensor, axis: int) -> tf.Tensor: ...

    def merge(self) -> None: ...


class LoneReplica(tf.distribute.ReplicaContext):
    """The context of a replica that is traced by itself, for every replica.

    Variables resolve to the copies of replica `traced_as`, and its id is the tensor `replica`.
    """

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        traced_as: int,
        replica: tf.Tensor,
        meeting: Meeting,
    ) -> None:
        super().__init__(strategy, traced_as)
        self._replica_id_in_sync_group = replica
        self._meeting = meeting

    def all_reduce(self, reduce_op: object, value: object, options: object = None) -> object:
        is_mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"
        return tf.nest.map_structure(lambda one: self._meeting.all_reduce(one, is_mean), value)

    def all_gather(self, value: object, axis: int, options: object = None) -> object:
        return tf.nest.map_structure(lambda one: self._meeting.all_gather(one, axis), value)

    def _merge_call(
        self, merge_fn: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        self._meeting.merge()
        if not tf.distribute.has_strategy():
            return merge_fn(self.strategy, *args, **kwargs)
        # Every replica is said to bring the same, which is enough to learn what comes back.
        alike = self.strategy.experimental_distribute_values_from_function
        args = tf.nest.map_structure(
            lambda one: alike(lambda _: one) if tf.is_symbolic_tensor(one) else one, args
        )
        result = super()._merge_call(merge_fn, args, kwargs)
        return tf.nest.map_structure(self._own_part, result)

    def _own_part(self, value: object) -> object:
        is_spread = isinstance(value, tf.distribute.DistributedValues)
        return value.values[0] if is_spread and not isinstance(value, tf.Variable) else value  # type: ignore[attr-defined]
