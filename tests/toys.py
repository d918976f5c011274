"""Small models and data that several test files share."""

import functools

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd

KIND = "CPU"  # --real-gpus changes it.


@functools.cache
def strategy_of(count):
    return dd.mirrored_strategy([f"{KIND}:{i}" for i in range(count)])


def arrays(seed=0, rows=11, width=3):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, width)).astype("f"), rng.normal(size=(rows, 1)).astype("f")


def dataset(data=None, batch=5):
    """By default, batches of 5, 5 and 1 rows: uneven shards and empty ones."""
    return tf.data.Dataset.from_tensor_slices(arrays() if data is None else data).batch(batch)


def heads(optimizer="sgd", *, shared=True, names="ab", middle=lambda: [], loss="mse", **options):
    """Compiled models with one trunk. `optimizer` is a name or a function that makes one."""
    keras.utils.set_random_seed(0)
    make = optimizer if callable(optimizer) else lambda: keras.optimizers.get(optimizer)
    features = inputs = keras.Input((3,))
    for layer in [keras.layers.Dense(4, "tanh", name="trunk"), *middle()]:
        features = layer(features)
    common = make()
    models = {}
    for name in names:
        models[name] = keras.Model(inputs, keras.layers.Dense(1, name=f"head_{name}")(features))
        models[name].compile(common if shared else make(), loss, **options)
    return models


def built(strategy, build, *args, **kwargs):
    with strategy.scope():
        return build(*args, **kwargs)


class OneOptimizerEach:
    """The reference for own counts: a Keras optimizer of its own for each variable.

    The schedule and the global norm are those of the whole step.
    """

    def __init__(self, optimizer):
        self._given, self._own, self._step = optimizer, {}, 0

    def apply(self, gradients, variables):
        settings = self._given.get_config()
        gradients = list(map(tf.convert_to_tensor, gradients))
        if limit := settings.pop("global_clipnorm"):
            gradients, _ = tf.clip_by_global_norm(gradients, limit)
        rate = self._given._learning_rate
        settings["learning_rate"] = float(rate(self._step) if callable(rate) else rate.numpy())
        for gradient, variable in zip(gradients, variables, strict=True):
            if id(variable) not in self._own:
                self._own[id(variable)] = type(self._given).from_config(dict(settings))
            self._own[id(variable)].learning_rate = settings["learning_rate"]
            self._own[id(variable)].apply([gradient], [variable])
        self._step += 1


def train_by_tape(models, batches):
    """Takes (name, batch) pairs. The models share one optimizer, and their loss is the MSE."""
    optimizer = OneOptimizerEach(next(iter(models.values())).optimizer)
    for name, (x, y) in batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((models[name](x, training=True) - y) ** 2)
        variables = models[name].trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)


def weights_of(models):
    return [weight.numpy() for model in models.values() for weight in model.weights]


def state_of(models):
    """Weights, seed states and optimizer variables."""
    holders = [holder for model in models.values() for holder in (model, model.optimizer)]
    return [variable.numpy() for holder in holders for variable in holder.variables]


def assert_identical(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


def assert_close(found, expected, atol=1e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=atol, rtol=0)


def count_calls(owner, method):
    """Returns a list that gains the arguments of each later call of the method."""
    calls, original = [], getattr(owner, method)

    @functools.wraps(original)
    def counted(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    vars(owner)[method] = counted
    return calls
