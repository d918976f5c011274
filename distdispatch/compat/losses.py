"""Keras's losses, computed as on one device."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf
from keras.src.losses import loss as loss_module
from keras.src.losses.losses import LossFunctionWrapper

from distdispatch.compat import graphs
from distdispatch.compat import keras as keras_compat
from distdispatch.compat.patches import replaced, require

# Takes the reduced loss, then the values, sample weights, mask and reduction behind it.
Hook: TypeAlias = Callable[
    [tf.Tensor, tf.Tensor, tf.Tensor | None, tf.Tensor | None, str | None], tf.Tensor
]

_this_thread = threading.local()


def given_losses(model: keras.Model) -> list[object]:
    """The losses given to `compile`: names, functions and objects."""
    given = model._compile_loss._user_loss if model._compile_loss is not None else None
    return [loss for loss in tf.nest.flatten(given) if loss is not None]


def wrapped_function(loss: keras.Loss) -> tuple[object, dict[str, object]] | None:
    """Returns the function that a loss object calls and its settings, if that is all it does."""
    kind = type(loss)
    if kind.call is LossFunctionWrapper.call and kind.__call__ is keras.Loss.__call__:
        return loss.fn, loss._fn_kwargs
    return None


def added_losses(layers: Sequence[keras.Layer]) -> list[tuple[keras.Layer, tf.Tensor]]:
    """What each layer gave to `add_loss` in the last pass."""
    return [(layer, loss) for layer in layers for loss in layer._get_own_losses()]


@contextlib.contextmanager
def keeping_losses(model: keras.Model, losses: Sequence[tf.Tensor]) -> Iterator[None]:
    """Makes `model.losses` give these, though another replica has called the model since."""
    model._losses_override.extend(losses)
    try:
        yield
    finally:
        model._losses_override.clear()


@contextlib.contextmanager
def undivided_losses(model: keras.Model) -> Iterator[None]:
    """Prepares a model for `loss_with_parts`, around the traces of all replicas.

    Keras may divide the regularisers by the replicas, and adds the outputs' losses to trackers
    that weigh all shards alike, whatever their size.
    """

    def undivided(loss: tf.Tensor) -> tf.Tensor:
        loss = tf.reduce_sum(loss)
        return loss if loss.dtype == tf.float64 else tf.cast(loss, tf.float32)

    def record(name: str, value: tf.Tensor, sample_weight: object = None) -> None:
        # Keras has multiplied by the replicas, to undo a division that `reductions_through` stops.
        _this_thread.parts[name] = value / loss_module.unscale_loss_for_distribution(
            tf.ones([], value.dtype)
        )

    def watch_trackers() -> None:
        for tracker in keras_compat.output_loss_trackers(model):
            recorder = functools.partial(record, tracker.name)
            stack.enter_context(replaced([(tracker, "update_state", recorder)]))

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced([(model, "_aggregate_additional_loss", undivided)]))
        watch_trackers()
        if (compiled := model._compile_loss) is not None and not compiled.built:
            build = compiled.build

            def build_and_watch(*shapes: object) -> None:
                build(*shapes)
                watch_trackers()

            stack.enter_context(replaced([(compiled, "build", build_and_watch)]))
        yield


def loss_with_parts(
    model: keras.Model, arguments: Sequence[object], training: bool
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Returns `compute_loss(x, y, prediction, weights)`, and each output's loss."""
    parts = _this_thread.parts = {}
    loss = model._compute_loss(*arguments, training=training)
    if type(model).compute_loss is keras.Model.compute_loss and "compute_loss" not in vars(model):
        trackers = keras_compat.output_loss_trackers(model)
        require(parts or not trackers, "gives each output's loss to its tracker")
    return loss, parts


@contextlib.contextmanager
def reductions_through(hook: Hook) -> Iterator[None]:
    """Reduces each Keras loss on this thread as on one device, and passes it through `hook`.

    `compute_loss` returns one scalar, whose terms each need their own share of the global batch.
    """
    _check_hook()
    with _reductions_through(hook):
        yield


@contextlib.contextmanager
def _reductions_through(hook: Hook) -> Iterator[None]:
    _install_hook()
    before, _this_thread.hook = getattr(_this_thread, "hook", None), hook
    try:
        yield
    finally:
        _this_thread.hook = before


@functools.cache
def _install_hook() -> None:
    require(hasattr(loss_module, "reduce_weighted_values"), "has reduce_weighted_values")
    original = loss_module.reduce_weighted_values

    @functools.wraps(original)
    def reduce(
        values: tf.Tensor,
        sample_weight: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
        reduction: str | None = "sum_over_batch_size",
        **options: object,
    ) -> tf.Tensor:
        if (hook := getattr(_this_thread, "hook", None)) is None:
            return original(values, sample_weight, mask, reduction, **options)
        with graphs.outside_strategy():
            loss = original(values, sample_weight, mask, reduction, **options)
        return hook(loss, values, sample_weight, mask, reduction)

    # A loss with a `__call__` of its own, as the sparse focal one has, imports it by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("keras.src.") and vars(module).get("reduce_weighted_values") is original:
            vars(module)["reduce_weighted_values"] = reduce


@functools.cache
def _check_hook() -> None:
    with graphs.at_top_level(), tf.device("CPU:0"), _reductions_through(lambda loss, *_: 3 * loss):
        loss = keras.losses.MeanSquaredError(dtype="float32")(tf.zeros([2, 1]), tf.ones([2, 1]))
        require(float(loss) == 3, "reduces its losses in reduce_weighted_values alone")
