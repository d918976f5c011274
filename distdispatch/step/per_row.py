"""What a program may say about its rows: that code needs no other row, or that it needs all."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import losses as losses_compat
from distdispatch.compat import rewriting
from distdispatch.step.cut.partition import PER_ROW, WHOLE_BATCH

_Thing = TypeVar("_Thing")
_Result = TypeVar("_Result")
# Keras's own layers that work row by row, through loops, text or reshapes that hide it.
_LAYERS = keras.layers
_PER_ROW_IN_KERAS = (
    *(_LAYERS.Conv1D, _LAYERS.Conv2D, _LAYERS.Conv3D),
    *(_LAYERS.DepthwiseConv1D, _LAYERS.DepthwiseConv2D),
    *(_LAYERS.SeparableConv1D, _LAYERS.SeparableConv2D),
    *(_LAYERS.GRU, _LAYERS.LSTM, _LAYERS.SimpleRNN),
    *(_LAYERS.ConvLSTM1D, _LAYERS.ConvLSTM2D, _LAYERS.ConvLSTM3D),
    *(_LAYERS.CategoryEncoding, _LAYERS.Discretization, _LAYERS.Hashing),
    *(_LAYERS.IntegerLookup, _LAYERS.StringLookup, _LAYERS.TextVectorization),
)


def per_row(loss: _Thing) -> _Thing:
    """Declares that code needs no other row than its own, and returns it.

    Each device then runs it on its own shard. The declaration is trusted; `distdispatch check`
    tests it. A `BatchNormalization` takes its statistics from the shard alone.

    Args:
        loss: A loss, a layer or a model, a metric whose states add up, or an Objective's
            `loss_fn`. The loss of a model's own `train_step` must be a mean over the rows.

    Raises:
        TypeError: `loss` cannot be called.

    Example:
        >>> norm = dd.per_row(keras.layers.BatchNormalization())
    """
    if not callable(loss):
        raise TypeError(f"per_row takes a layer, a loss, a metric or a function; got {loss!r}.")
    if inspect.ismethod(loss):  # A bound method takes no attributes.
        loss = functools.update_wrapper(functools.partial(loss), loss)
    setattr(loss, PER_ROW, True)
    return loss


def whole_batch(nest: _Thing) -> _Thing:
    """Gives every device all rows of each tensor, in the batch's order and with gradients.

    The Trainer does so by itself for a loss that needs them. Call it to choose the place: what
    comes before runs on shards, and what follows on the whole batch, even layers with weights.

    Args:
        nest: Tensors, in any structure.

    Example:
        >>> dd.whole_batch({"scores": tf.constant([1.0, 2.0])})["scores"].numpy()
        array([1., 2.], dtype=float32)
    """
    if tf.executing_eagerly():
        return nest
    with rewriting.marking(WHOLE_BATCH):
        return tf.nest.map_structure(lambda x: tf.identity(x) if _is_dense(x) else x, nest)


def is_declared(thing: object) -> bool:
    return hasattr(thing, PER_ROW)


def on_shards(function: Callable[..., _Result], is_on: bool = True) -> Callable[..., _Result]:
    """Returns `function` with its ops marked as per row, or with that mark lifted."""

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(function)
    def marked(*args: object, **kwargs: object) -> _Result:
        with rewriting.marking(PER_ROW, is_on):
            return function(*args, **kwargs)

    return marked


@contextlib.contextmanager
def marking(things: Iterable[object]) -> Iterator[None]:
    """Marks the ops of those layers, losses and metrics that are per row, for one trace."""
    with contextlib.ExitStack() as stack:
        for thing in things:
            methods = {name: on_shards(getattr(thing, name)) for name in _methods_per_row(thing)}
            stack.enter_context(keras_compat.with_methods(thing, methods))
        yield


def _methods_per_row(thing: object) -> list[str]:
    if isinstance(thing, keras.Layer):
        return ["call", "quantized_call"] if _is_per_row_layer(thing) else []
    is_loss = isinstance(thing, keras.Loss)
    if is_declared(thing):
        return ["call" if is_loss else "update_state"]
    # What Keras does with the function's values, such as masking them, is left to be checked.
    return (
        ["fn" if is_loss else "_fn"] if is_declared(losses_compat.wrapped_function(thing)) else []
    )


def _is_per_row_layer(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Model):  # On these, the declaration is about the loss.
        return is_declared(layer) and type(layer).compute_loss is keras.Model.compute_loss
    if is_declared(layer):
        return True
    is_quantized = layer.quantization_mode and type(layer).__module__.startswith("keras.")
    if not (is_quantized or type(layer) in _PER_ROW_IN_KERAS):
        return False
    if isinstance(layer, _LAYERS.TextVectorization):
        settings = layer.get_config()
        if settings["output_mode"] == "int" and not settings["output_sequence_length"]:
            return False  # It pads to the batch's longest text.
    activation = getattr(layer, "activation", keras.activations.linear)
    is_plain = getattr(activation, "__module__", "").startswith("keras.")
    unusual = ("stateful", "sparse", "ragged", "_sparse", "_ragged")
    return is_plain and not any(getattr(layer, setting, False) for setting in unusual)


def _is_dense(value: object) -> bool:
    return isinstance(value, tf.Tensor)
