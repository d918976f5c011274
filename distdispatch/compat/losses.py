"""The parts of a compiled model's loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat.patches import replaced, require


def compiled_losses(model: keras.Model) -> list[keras.Loss]:
    """The objects that compute each output's loss, once the model's loss is built."""
    compiled = model._compile_loss
    return [part.loss for part in compiled._flat_losses] if compiled and compiled.built else []


def wrapped_function(wrapper: keras.Loss | keras.Metric) -> Callable[..., object] | None:
    """The function that Keras has made a loss object or a metric object of."""
    return getattr(wrapper, "fn" if isinstance(wrapper, keras.Loss) else "_fn", None)


@contextlib.contextmanager
def once_built(part: object, enter: Callable[[contextlib.ExitStack], None]) -> Iterator[None]:
    """Calls `enter` as soon as a model's compiled loss or metrics are built, at their first use."""
    with contextlib.ExitStack() as stack:
        build = getattr(part, "build", None)

        def build_and_enter(*arguments: object) -> None:
            assert build is not None
            build(*arguments)
            enter(stack)

        if getattr(part, "built", True):
            enter(stack)
        else:
            stack.enter_context(replaced([(part, "build", build_and_enter)]))
        yield


def loss_with_parts(
    model: keras.Model, arguments: Sequence[object], training: bool
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Returns `compute_loss(x, y, prediction, weights)`, and each output's loss."""
    parts: dict[str, tf.Tensor] = {}

    def record(name: str, value: tf.Tensor, sample_weight: object = None) -> None:
        parts[name] = value

    def watch_trackers(stack: contextlib.ExitStack) -> None:
        for tracker in keras_compat.output_loss_trackers(model):
            recorder = functools.partial(record, tracker.name)
            stack.enter_context(replaced([(tracker, "update_state", recorder)]))

    with once_built(model._compile_loss, watch_trackers):
        loss = model._compute_loss(*arguments, training=training)
    if type(model).compute_loss is keras.Model.compute_loss and "compute_loss" not in vars(model):
        trackers = keras_compat.output_loss_trackers(model)
        require(parts or not trackers, "gives each output's loss to its tracker")
    return loss, parts
