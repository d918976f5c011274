"""Checks a group's models, and gives each a device."""

import itertools
import logging
from collections.abc import Callable, Mapping
from typing import TypeAlias

import keras
import tensorflow as tf

from distdispatch.compat import keras as keras_compat
from distdispatch.compat import layers as layers_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.compat import versions
from distdispatch.devices import local
from distdispatch.group.member import Member
from distdispatch.registry import as_registry

Buildable: TypeAlias = keras.Model | Callable[[], keras.Model]

_logger = logging.getLogger("distdispatch")


def place(models: Mapping[str, Buildable], devices: local.Devices) -> dict[str, Member]:
    versions.require_keras_3()
    registry = as_registry(models)
    if devices is None and tf_compat.has_started() and not local.gpu_count():
        devices = [device.name for device in tf.config.list_logical_devices("CPU")]
    placed = {}
    for (name, given), device in zip(
        registry.items(), itertools.cycle(local.set_up_devices(devices))
    ):
        versions.refuse_keras_2(given, f"Model {name!r}")
        with tf.device(device):
            model = given if isinstance(given, keras.Layer) else given()
        _check(name, model)
        placed[name] = model, _usable(name, model, device)
    _refuse_sharing({name: model for name, (model, _) in placed.items()})
    return {name: Member(name, *where) for name, where in placed.items()}


def _check(name: str, model: object) -> None:
    versions.refuse_keras_2(model, f"Model {name!r}")
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"Model {name!r} is a {type(model).__name__}. Give a compiled Keras model, or a "
            "function that returns one."
        )
    if not model.compiled:
        raise ValueError(f"Model {name!r} is not compiled. Call its compile().")
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError(
            f"Model {name!r} was built in a strategy's scope, and a group gives each model one "
            "device. Build it outside the scope, or train it with dd.Trainer."
        )


def _usable(name: str, model: keras.Model, device: str) -> str:
    """Returns the device to run on. On a GPU or under XLA it must be the variables' own."""
    if not model.weights or (device.startswith("CPU") and not model.jit_compile):
        return device
    spec = tf.DeviceSpec.from_string(model.weights[0].value.device)
    home = f"{spec.device_type}:{spec.device_index}"
    if home != device:
        _logger.warning(
            "Model %r stays on %s, where it was built. Pass a function that builds it to use %s.",
            name,
            home,
            device,
        )
    return home


def _refuse_sharing(models: Mapping[str, keras.Model]) -> None:
    owners: dict[int, str] = {}
    for name, model in models.items():
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        parts = {
            "variables": [*model.weights, *layers_compat.sublayers(model), model],
            "an optimizer": [optimizer] if optimizer else [],
            "a metric": keras_compat.compiled_metrics(model),
        }
        for kind, things in parts.items():
            for thing in things:
                is_stateless = (
                    isinstance(thing, keras.Layer) and thing.built and not thing.variables
                )
                if not is_stateless and (owner := owners.setdefault(id(thing), name)) != name:
                    raise ValueError(
                        f"Models {owner!r} and {name!r} share {kind}, which two threads would "
                        "change at once. Give each its own, or train them with dd.Trainer."
                    )
