"""Keras's variables, models and metrics."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from distdispatch.compat import graphs
from distdispatch.compat.patches import replaced, require


def stored_in(
    pairs: Iterable[tuple[keras.Variable, tf.Variable]],
) -> contextlib.AbstractContextManager[None]:
    """Makes Keras variables read and write other TensorFlow variables, for one trace."""
    _check_storage()
    return replaced((variable, "_value", storage) for variable, storage in pairs)


def store_in(variable: keras.Variable, storage: tf.Variable) -> None:
    """Moves a Keras variable to another TensorFlow variable for good."""
    _check_storage()
    vars(variable)["_value"] = storage


def with_methods(
    owner: object, methods: Mapping[str, Callable[..., object]]
) -> contextlib.AbstractContextManager[None]:
    """Replaces an object's methods for a while. Plain assignment could not be undone."""
    return replaced((owner, name, method) for name, method in methods.items())


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metric objects given to `compile`, which `model.metrics` lists only after a step."""
    compiled = model._compile_metrics
    given = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
    return [metric for metric in tf.nest.flatten(given) if hasattr(metric, "update_state")]


def compiled_parts(model: keras.Model) -> list[object]:
    """The objects that `compile` makes anew for the losses and the metrics. Each has a `build`."""
    return [part for part in (model._compile_loss, model._compile_metrics) if part is not None]


def forward(model: keras.Model, x: object, training: bool) -> object:
    """Calls a model as `train_step` does: `call` need not take `training`."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def metrics_besides_losses(model: keras.Model) -> list[keras.Metric]:
    """`model.metrics` without the trackers that Keras adds for the losses."""
    trackers = {id(model._loss_tracker), *map(id, output_loss_trackers(model))}
    return [metric for metric in model.metrics if id(metric) not in trackers]


def compiled_loss_and_metrics(model: keras.Model) -> tuple[object, object]:
    """The containers that `compile` makes. Either may be None."""
    return model._compile_loss, model._compile_metrics


def inner_metrics(metric: keras.Metric) -> list[keras.Metric]:
    """The metrics directly inside a metric, or inside the container that `compile` makes."""
    inner = getattr(metric, "metrics", None)
    return list(metric._metrics if inner is None else inner)


def output_loss_trackers(model: keras.Model) -> list[keras.Metric]:
    return list(model._compile_loss.metrics) if model._compile_loss is not None else []


def count_own_weights(layer: keras.Layer) -> int:
    return len(layer._trainable_variables) + len(layer._non_trainable_variables)


@contextlib.contextmanager
def global_seeds_from(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Makes `keras.random` calls without a seed use `generator`. Keras keeps one per thread."""
    _check_global_seeds()
    with _global_seeds_from(generator):
        yield


@contextlib.contextmanager
def _global_seeds_from(generator: keras.random.SeedGenerator) -> Iterator[None]:
    before = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", before)


@functools.cache
def _check_storage() -> None:
    with graphs.at_top_level(), tf.device("CPU:0"):
        variable, storage = keras.Variable(1.0, name="check"), tf.Variable(2.0)
        with replaced([(variable, "_value", storage)]):
            require(variable.value is storage, "keeps a variable's value where it used to")


@functools.cache
def _check_global_seeds() -> None:
    with graphs.at_top_level(), tf.device("CPU:0"):
        generator = keras.random.SeedGenerator(0, name="check")
        with _global_seeds_from(generator):
            keras.random.uniform([])
        require(generator.state.numpy().any(), "takes unseeded draws from its global generator")
