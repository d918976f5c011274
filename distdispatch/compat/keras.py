"""Keras's variables, optimizers, losses and metrics."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

_this_thread = threading.local()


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
