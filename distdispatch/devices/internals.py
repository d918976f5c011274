"""Every use of TensorFlow's and Keras's private interfaces.

Each function says why no public call does the job, and tests/devices/test_internals.py fails when
upstream changes.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import converter
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import kernels
from tensorflow.python.ops import cond_v2, control_flow_util

_this_thread = threading.local()

# TensorFlow


def has_kernel(op: str) -> bool:
    """Whether this build can run `op`. Builds without NCCL still export its Python wrappers."""
    return bool(kernels.get_registered_kernels_for_op(op).kernel)


def has_started() -> bool:
    """Whether TensorFlow's devices are fixed. The public way to find out fixes them."""
    return bool(context.context()._initialized)


def limit_cluster_waits(jobs: Mapping[str, Sequence[str]], seconds: float) -> None:
    """Bounds the wait for workers to join, which the strategy sets to an hour."""
    milliseconds = int(seconds * 1000)
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{next(iter(jobs))}/replica:0/task:0",
        cluster_register_timeout_in_ms=milliseconds,
        # Half, because TensorFlow notices a lost heartbeat up to one period late.
        heartbeat_timeout_in_ms=min(milliseconds // 2, 30_000),
        shutdown_barrier_timeout_in_ms=milliseconds,
        coordinated_jobs=[
            context.coordination_config_pb2.CoordinatedJob(name=job, num_tasks=len(addresses))
            for job, addresses in jobs.items()
        ],
    )
    # Otherwise the chief, which has registered at once, waits for the others for ever.
    context.context().coordination_service.cluster_register_with_barrier = True


def reduces_on_one_device(strategy: Any) -> bool:
    """Whether a strategy sums without collectives. It has no getter for its cross-device ops."""
    ops = getattr(strategy.extended, "_cross_device_ops", None)
    return isinstance(ops, tf.distribute.ReductionToOneDevice)


def flat_caller(function: Any) -> Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]:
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


def is_compiled(function: Any) -> bool:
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


def case_by_call(index: tf.Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
    """`tf.switch_case` as one op that calls a branch. The public one is always flattened."""
    return cond_v2.indexed_case(index, branches, lower_using_switch_merge=False)


def flat_reader(iterator: Any) -> Callable[[], Sequence[tf.Tensor]]:
    """Reads a tf.data iterator without rebuilding each batch's nest, the slow part of `next`."""
    return functools.partial(
        tf.raw_ops.IteratorGetNext,
        iterator=iterator._iterator_resource,
        output_types=iterator._flat_output_types,
        output_shapes=iterator._flat_output_shapes,
    )


def save_position(iterator: Any) -> bytes:
    """Returns a tf.data iterator's state. The public way writes files, one set per iterator."""
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.FAIL.value,
    )
    return bytes(tf.io.serialize_tensor(state).numpy())


def restore_position(iterator: Any, state: bytes) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


def dataset_traits(dataset: Any) -> tuple[set[str], bool]:
    """Returns the stateful ops in a dataset's functions, and whether a stage is random by itself.

    The public way is to serialise the dataset, which copies all of its arrays.
    """
    ops, unseeded = set(), False
    for stage in _stages(dataset):
        for wrapper in stage._functions():
            graph = wrapper.function.graph.as_graph_def()
            nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
            ops |= {node.op for node in nodes}
        if hasattr(stage, "_seed2"):
            unseeded |= not (int(stage._seed) or int(stage._seed2))
        unseeded |= getattr(stage, "_deterministic", None) == "false"
    return ops, unseeded or dataset.options().deterministic is False


def shuffles_in(dataset: Any) -> list[Any]:
    """The stages of a dataset that shuffle anew in each epoch."""
    return [s for s in _stages(dataset) if getattr(s, "_reshuffle_each_iteration", False)]


def open_shuffles(position: bytes) -> int:
    """How many shuffles, at least, have their epoch count in a saved position."""
    return position.count(b"epoch_num_random_samples")


def _stages(dataset: Any) -> list[Any]:
    found, waiting = {}, [dataset]
    while waiting:
        if id(stage := waiting.pop()) not in found:
            found[id(stage)] = stage
            waiting += stage._inputs()
    return list(found.values())


# Keras


@contextlib.contextmanager
def _replaced(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets attributes for a while, unseen by Keras's attribute tracking."""
    missing, before = object(), []
    try:
        for owner, name, value in changes:
            before.append((vars(owner), name, vars(owner).get(name, missing)))
            vars(owner)[name] = value
        yield
    finally:
        for attributes, name, value in reversed(before):
            if value is missing:
                del attributes[name]
            else:
                attributes[name] = value


def stored_in(pairs: Iterable[tuple[Any, tf.Variable]]) -> contextlib.AbstractContextManager[None]:
    """Makes Keras variables read and write other TensorFlow variables, for one trace."""
    return _replaced((variable, "_value", storage) for variable, storage in pairs)


def outside_strategy(optimizers: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """Makes optimizers act as on one device, for one trace. Keras fixes the strategy at birth."""
    default = tf.distribute.get_strategy()
    return _replaced((optimizer, "_distribution_strategy", default) for optimizer in optimizers)


def with_methods(model: Any, methods: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Replaces a model's methods for a while. Plain assignment could not be undone."""
    return _replaced((model, name, method) for name, method in methods.items())


def compiled_metrics(model: Any) -> list[Any]:
    """The metric objects given to `compile`, which `model.metrics` lists only after a step."""
    compiled = model._compile_metrics
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    return [metric for metric in tf.nest.flatten(given) if hasattr(metric, "update_state")]


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that a wrapper, such as loss scaling, hands its work to."""
    single = getattr(optimizer, "inner_optimizer", None)
    return [single] if single is not None else list(getattr(optimizer, "_inner_optimizers", ()))


def optimized_variables(optimizer: Any) -> list[Any]:
    """The variables that an optimizer was built with."""
    return list(optimizer._trainable_variables)


def sublayers(layer: Any) -> list[Any]:
    """The layers directly inside a layer. Only models list theirs in public."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: Any) -> list[Any]:
    """A layer's weights without those of its sublayers, in the order that Keras stores them."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def forward(model: Any, x: Any, training: bool) -> Any:
    """Calls a model as `train_step` does: `call` need not take `training`."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def loss_with_parts(model: Any, *arguments: Any, training: bool) -> tuple[Any, dict[str, Any]]:
    """Returns `compute_loss` with regularisers as on one device, and each output's loss.

    Keras would divide the regularisers by the replicas, and add the outputs' losses to trackers
    that weigh all shards alike, whatever their size.
    """
    if model._compile_loss is not None and not model._compile_loss.built:
        model._compute_loss(*arguments, training=training)  # Makes the trackers.
    parts = {}
    replicas = tf.distribute.get_strategy().num_replicas_in_sync

    def recorder(name: str) -> Callable[..., None]:
        return lambda value, sample_weight=None: parts.update({name: value / replicas})

    def undivided(loss: Any) -> tf.Tensor:
        loss = tf.reduce_sum(loss)
        return loss if loss.dtype == tf.float64 else tf.cast(loss, tf.float32)

    changes = [(t, "update_state", recorder(t.name)) for t in _loss_trackers(model)[1:]]
    with _replaced([*changes, (model, "_aggregate_additional_loss", undivided)]):
        return model._compute_loss(*arguments, training=training), parts


def metrics_besides_losses(model: Any) -> list[Any]:
    """`model.metrics` without the trackers that Keras adds for the losses."""
    trackers = set(map(id, _loss_trackers(model)))
    return [metric for metric in model.metrics if id(metric) not in trackers]


def _loss_trackers(model: Any) -> list[Any]:
    compiled = model._compile_loss
    return [model._loss_tracker, *(compiled.metrics if compiled is not None else ())]


@contextlib.contextmanager
def global_seeds_from(generator: Any) -> Iterator[None]:
    """Makes `keras.random` calls without a seed use `generator`. Keras keeps one per thread."""
    from keras.src.backend.common import global_state

    before = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", before)


@contextlib.contextmanager
def loss_reductions_through(hook: Callable[..., Any] | None) -> Iterator[None]:
    """Passes each Keras loss on this thread through `hook(loss, values, weight, mask, reduction)`.

    `compute_loss` returns one scalar, whose terms each need their own share of the global batch.
    """
    _install_reduction_hook()
    before = getattr(_this_thread, "loss_hook", None)
    _this_thread.loss_hook = hook
    try:
        yield
    finally:
        _this_thread.loss_hook = before


@functools.cache
def _install_reduction_hook() -> None:
    from keras.src.losses import loss as module

    original = module.reduce_weighted_values

    @functools.wraps(original)
    def reduce(
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: Any = "sum_over_batch_size",
        **options: Any,
    ) -> Any:
        loss = original(values, sample_weight, mask, reduction, **options)
        hook = getattr(_this_thread, "loss_hook", None)
        return hook(loss, values, sample_weight, mask, reduction) if hook else loss

    module.reduce_weighted_values = reduce


def saved_layout(model: Any) -> tuple[dict[str, str | None], dict[int, str]]:
    """Returns what `save_weights` would store: layers' names by key, and keys by variable id."""
    from keras.src.saving import saving_lib

    names: dict[str, str | None] = {}
    groups: dict[str, dict[str, Any]] = {}

    class Store(saving_lib.H5IOStore):
        def __init__(self) -> None:
            """Opens no file."""

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Mapping[str, str] | None = None) -> dict[str, Any]:
            key = path.replace("\\", "/")
            names[key] = (metadata or {}).get("name")
            return groups.setdefault(key, {})

    saving_lib._save_state(model, Store(), None, "", set())
    return names, {
        id(variable): f"{key}/vars/{position}".lstrip("/")
        for key, group in groups.items()
        for position, variable in group.items()
    }
