"""A random choice inside a Keras model or an input pipeline."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.checks import one_of
from distdispatch.compat import versions
from distdispatch.devices import randomness, scopes
from distdispatch.devices.batches import Batch
from distdispatch.policies.planning import probabilities
from distdispatch.registry import as_registry

__all__ = ["RandomChoice"]

_MODES = ("identity", "mean", "sample")

_Choice: TypeAlias = Callable[[Batch], Batch]
_Weights: TypeAlias = Mapping[str, float] | Sequence[float] | None
# What an output must agree with, by the words that introduce it in an error.
_Expected: TypeAlias = dict[str, list[tf.TensorSpec]]


@keras.saving.register_keras_serializable(package="distdispatch")
class RandomChoice(keras.Layer):
    """Applies one of several layers or functions, picked by weight.

    Args:
        choices: A `Registry`, a dict or a list. A list's entries are named "0", "1", ...
        weights: A list, or a dict by name. `None` means the registry's, or equal ones.
        per_example: Whether each example has its own pick. Every entry then runs on the whole
            batch; otherwise only the picked one runs.
        seed: Seeds the layer's Keras seed state.
        inference: What applies unless `training=True`: "identity", "mean" (by weight), "sample"
            or an entry's name.

    Raises:
        ValueError: `weights` or `inference` does not fit the entries. In a call: the entries'
            outputs differ in shape or dtype, or the layer was made outside the strategy's scope.

    Example:
        >>> flip = dd.RandomChoice({"same": tf.identity, "negate": tf.negative}, weights=[0, 1])
        >>> flip(tf.ones(2), training=True).numpy().tolist()
        [-1.0, -1.0]
        >>> flip(tf.ones(2)).numpy().tolist()
        [1.0, 1.0]
    """

    def __init__(
        self,
        choices: Mapping[str, _Choice] | Sequence[_Choice],
        *,
        weights: _Weights = None,
        per_example: bool = False,
        seed: int | None = None,
        inference: str = "identity",
        **kwargs: object,
    ) -> None:
        versions.require_keras_3()
        super().__init__(**kwargs)
        if not isinstance(choices, Mapping):
            choices = {str(index): choice for index, choice in enumerate(choices)}
        registry = as_registry(choices)
        for name, choice in registry.items():
            versions.refuse_keras_2(choice, f"Entry {name!r}")
        self._names = tuple(registry)
        self._chances = tuple(probabilities(_by_name(weights, registry.weights)).values())
        self.choices = list(registry.values())
        self.per_example = per_example
        self.seed = seed
        self.inference = one_of("inference", inference, (*_MODES, *self._names))
        self.seed_generator = keras.random.SeedGenerator(
            seed, name=randomness.SAME_ON_EVERY_REPLICA
        )
        self.supports_masking = all(getattr(c, "supports_masking", False) for c in self.choices)

    def build(self, input_shape: object) -> None:
        # Variables cannot be made inside a branch, and an optimizer must know them all.
        inputs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, self.compute_dtype), input_shape
        )
        for choice in self.choices:
            if isinstance(choice, keras.Layer) and not choice.built:
                choice(inputs)

    def call(self, inputs: Batch, training: bool | None = False) -> Batch:
        mode = "sample" if training else self.inference
        if mode == "identity":
            return inputs
        if mode not in _MODES:
            return self.choices[self._names.index(mode)](inputs)
        possible = [index for index, chance in enumerate(self._chances) if chance]
        expected = {"the input is": _specs(inputs)} if self.inference == "identity" else {}
        branches = [functools.partial(self._apply, i, inputs, expected) for i in possible]
        chances = [self._chances[index] for index in possible]
        if mode == "mean":
            outputs = [branch() for branch in branches]
            return tf.nest.map_structure(functools.partial(_weighted_sum, chances), *outputs)
        if not self.per_example:
            return tf.switch_case(self._draw([], chances), branches)
        picks = self._draw(tf.shape(tf.nest.flatten(inputs)[0])[:1], chances)
        outputs = [branch() for branch in branches]
        return tf.nest.map_structure(functools.partial(_rows_by_pick, picks), *outputs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "names": list(self._names),
            "choices": [keras.saving.serialize_keras_object(c) for c in self.choices],
            "weights": list(self._chances),
            "per_example": self.per_example,
            "seed": self.seed,
            "inference": self.inference,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "RandomChoice":
        options = dict(config)
        choices = map(keras.saving.deserialize_keras_object, options.pop("choices"))
        return cls(dict(zip(options.pop("names"), choices, strict=True)), **options)

    def _draw(self, shape: "Sequence[int] | tf.Tensor", chances: Sequence[float]) -> tf.Tensor:
        context = tf.distribute.get_replica_context()
        seed = tf.cast(self.seed_generator.next(), tf.int64)
        if context is not None and context.num_replicas_in_sync > 1:
            state = [self.seed_generator.state]
            scopes.require_in_scope(context.strategy, state, f"RandomChoice {self.name!r}")
            if self.per_example:
                replica = tf.cast(context.replica_id_in_sync_group, tf.int64)
                seed += replica * [randomness.REPLICA_STRIDE, 0]
        # Philox and whole numbers give the same draws with and without XLA.
        bits = tf.random.stateless_uniform(shape, seed, None, None, tf.uint32, alg="philox")
        bounds = np.cumsum(chances)[:-1] * 2**32
        return tf.reduce_sum(tf.cast(tf.cast(bits, tf.float64)[..., None] >= bounds, tf.int32), -1)

    def _apply(self, index: int, inputs: Batch, expected: _Expected) -> Batch:
        output = tf.nest.map_structure(tf.convert_to_tensor, self.choices[index](inputs))
        found, name = _specs(output), self._names[index]
        if not expected:
            expected[f"entry {name!r} returns"] = found
        ((origin, wanted),) = expected.items()
        if len(found) != len(wanted) or not all(
            map(tf.TensorSpec.is_compatible_with, found, wanted)
        ):
            raise ValueError(
                f"Entry {name!r} returns {found}, but {origin} {wanted}. The entries must agree in "
                'shape and dtype, and with the input too if inference="identity".'
            )
        leaves = zip(tf.nest.flatten(output), wanted, strict=True)
        return tf.nest.pack_sequence_as(output, [tf.ensure_shape(x, s.shape) for x, s in leaves])


def _by_name(weights: _Weights, defaults: dict[str, float]) -> dict[str, float]:
    if weights is None:
        return defaults
    if len(weights) != len(defaults) or (
        isinstance(weights, Mapping) and {*weights} != {*defaults}
    ):
        raise ValueError(f"weights={weights!r} must have one number for each of {[*defaults]}.")
    if isinstance(weights, Mapping):
        return {name: weights[name] for name in defaults}
    return dict(zip(defaults, weights, strict=True))


def _specs(nest: Batch) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in tf.nest.flatten(nest)]


def _weighted_sum(chances: Sequence[float], *outputs: tf.Tensor) -> tf.Tensor:
    floats = [x if x.dtype.is_floating else tf.cast(x, tf.float32) for x in outputs]
    return tf.add_n([chance * x for chance, x in zip(chances, floats, strict=True)])


def _rows_by_pick(picks: tf.Tensor, *outputs: tf.Tensor) -> tf.Tensor:
    chosen = outputs[0]
    picks = tf.reshape(picks, [-1] + [1] * (chosen.shape.rank - 1))
    for index, output in enumerate(outputs[1:], 1):
        chosen = tf.where(picks == index, output, chosen)
    return tf.ensure_shape(chosen, outputs[0].shape)
