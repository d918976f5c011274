"""Training on several devices against plain Keras `train_on_batch` on one."""

import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import distdispatch as dd
from distdispatch.engines.collectives import Collectives
from tests.marks import slow_but
from tests.toys import (
    arrays,
    assert_close,
    built,
    count_calls,
    dataset,
    heads,
    strategy_of,
    train_by_tape,
    weights_of,
)

STEPS = 30
RNG = np.random.default_rng(1)
X, Y = arrays()
ROW_WEIGHTS = RNG.uniform(0, 2, 11).astype("f")
TOKENS = RNG.integers(1, 5, (11, 4)) * (np.arange(4) <= RNG.integers(0, 4, (11, 1)))
TAGS = RNG.integers(0, 3, (11, 4))


def single(model, optimizer="adam", loss="mse", **options):
    model.compile(optimizer, loss, **options)
    return {"a": model}


def stack(*middle, shape=(3,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *middle])


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


def regularised():
    dense = layers.Dense(
        4,
        kernel_regularizer="l2",
        activity_regularizer="l1",
        kernel_constraint=keras.constraints.MaxNorm(0.8),
    )
    return single(stack(dense, Penalised(), layers.Dense(1)), "sgd")


def tagger(optimizer="adam", mask=True, **loss_options):
    embedding = layers.Embedding(5, 4, mask_zero=mask, name="table")
    model = stack(embedding, layers.Dense(3, kernel_regularizer="l2"), shape=(4,), dtype="int32")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, **loss_options)
    return single(model, optimizer, loss, metrics=["sparse_categorical_accuracy"])


def several_ends():
    x, tokens = keras.Input((3,), name="x"), keras.Input((4,), dtype="int32", name="tokens")
    embedded = layers.Embedding(5, 3, mask_zero=True)(tokens)
    outputs = {
        "tags": layers.Dense(3, "softmax", name="tags")(embedded),
        "y": layers.Dense(1, name="y")(x + layers.GlobalAveragePooling1D()(embedded)),
    }
    losses = {"tags": "sparse_categorical_crossentropy", "y": keras.losses.Huber(reduction="sum")}
    model = keras.Model({"x": x, "tokens": tokens}, outputs)
    return single(model, "sgd", losses, loss_weights={"tags": 2.0, "y": 0.3})


class OwnLoss(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [layers.Dense(2), layers.Dense(1)]

    def call(self, x):
        return self.parts[1](self.parts[0](x))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.losses.MeanAbsoluteError()(y, y_pred) + keras.ops.mean(y_pred**2)


def own_loss():
    model = OwnLoss()
    model(X)
    return single(model, "sgd", None)


def with_optimizer(kind, shared=True, **settings):
    return lambda: heads(lambda: kind(**settings), shared=shared), (X, Y)


SCHEDULE = optimizers.schedules.CosineDecay(0.05, 20)
WARM_UP = optimizers.schedules.CosineDecay(0.0, 20, warmup_target=0.05, warmup_steps=6)
CASES = {
    "shared_adamw": with_optimizer(optimizers.AdamW, learning_rate=SCHEDULE, weight_decay=0.1),
    "warm_up": with_optimizer(
        optimizers.AdamW,
        False,
        learning_rate=WARM_UP,
        weight_decay=0.1,
        gradient_accumulation_steps=2,
    ),
    "clipnorm": with_optimizer(optimizers.SGD, learning_rate=0.1, clipnorm=0.1),
    "global_clipnorm": with_optimizer(optimizers.SGD, learning_rate=0.1, global_clipnorm=0.1),
    "clipvalue": with_optimizer(optimizers.SGD, False, learning_rate=0.1, clipvalue=0.05),
    "accumulation": with_optimizer(optimizers.Adam, False, gradient_accumulation_steps=3),
    "ema": (
        lambda: heads(lambda: optimizers.SGD(use_ema=True, ema_overwrite_frequency=4), names="a"),
        (X, Y),
    ),
    "loss_scaling": with_optimizer(
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(), 2.0**15, dynamic_growth_steps=4)
    ),
    "sample_weights": (
        lambda: heads(loss=keras.losses.Huber(reduction="mean_with_sample_weight"), names="a"),
        (X, Y, ROW_WEIGHTS),
    ),
    "regularisers": (regularised, (X, Y, ROW_WEIGHTS)),
    "masks": (lambda: tagger("sgd"), (TOKENS, TAGS)),
    "ignored_class": (lambda: tagger("sgd", mask=False, ignore_class=0), (TOKENS, TAGS)),
    "several_ends": (several_ends, ({"x": X, "tokens": TOKENS}, {"tags": TAGS, "y": Y})),
    "own_loss": (own_loss, (X, Y)),
    "too_large_to_pack": (lambda: single(stack(layers.Dense(11_000), layers.Dense(1))), (X, Y)),
}
BUILT_IN = [
    kind
    for kind in vars(optimizers).values()
    if isinstance(kind, type)
    and issubclass(kind, optimizers.Optimizer)
    and kind.__name__ not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]
CASES_ON_TWO = {
    kind.__name__: (lambda kind=kind: heads(lambda: kind(learning_rate=0.01), names="a"), (X, Y))
    for kind in BUILT_IN
}


def seeded(build):
    keras.utils.set_random_seed(0)
    return build()


@functools.cache
def on_one_device(case):
    build, data = {**CASES, **CASES_ON_TWO}[case]
    models = seeded(build)
    for model in models.values():
        sharing = [m for m in models.values() if m.optimizer is model.optimizer]
        if not model.optimizer.built:
            model.optimizer.build(list({id(v): v for m in sharing for v in m.weights}.values()))
    streams = {name: itertools.cycle(dataset(data).as_numpy_iterator()) for name in models}
    batches = [(name, next(streams[name])) for name in dd.plan(models, STEPS)]
    if case == "shared_adamw":  # Keras would correct each head's bias by the steps of both.
        train_by_tape(models, batches)
        return weights_of(models)
    for name, batch in batches:
        models[name].train_on_batch(*batch)
    for model in models.values():
        model.optimizer.finalize_variable_values(model.trainable_variables)
    return weights_of(models)


def check(case, **mode):
    build, data = {**CASES, **CASES_ON_TWO}[case]
    models = built(mode["strategy"], seeded, build)
    before = weights_of(models)
    dd.Trainer(models, dict.fromkeys(models, dataset(data)), **mode).train(STEPS)
    assert_close(weights_of(models), on_one_device(case), atol=2e-5)
    assert max(np.abs(a - b).max() for a, b in zip(before, weights_of(models), strict=True)) > 2e-4
    dd.testing.assert_replicas_equal([[model, model.optimizer] for model in models.values()])


QUICK = ("global_clipnorm", "masks", "ema", "regularisers", "sample_weights", "too_large_to_pack")


@pytest.mark.parametrize("case", slow_but(CASES, QUICK))
def test_weights_equal_those_of_one_device(case, mode):
    check(case, **mode)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES_ON_TWO)
def test_every_built_in_optimizer_equals_one_device(case):
    check(case, strategy=strategy_of(2))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["py_function", "graph"])
def test_a_strategy_with_tensorflows_default_all_reduce_works(engine):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    check("shared_adamw", strategy=strategy, engine=engine)
    check("masks", strategy=strategy, engine=engine)


@pytest.mark.parametrize(
    "strategy", [tf.distribute.get_strategy, lambda: tf.distribute.OneDeviceStrategy("CPU:1")]
)
def test_one_device_needs_no_mirrored_strategy(strategy):
    check("shared_adamw", strategy=strategy())


@pytest.mark.gpu(2)
def test_two_gpus_equal_one_device(dd_engine):
    check("shared_adamw", strategy=dd.mirrored_strategy(2, fallback=False), engine=dd_engine)


@pytest.mark.parametrize("case", ["global_clipnorm", "masks"])
def test_the_all_reduce_that_gpus_use_equals_one_device(case, with_collectives):
    check(case, strategy=strategy_of(2))


@pytest.mark.parametrize("optimizer", slow_but(["adam", "sgd"], ["adam"]))
def test_repeated_ids_get_the_dense_update(optimizer, mode):
    models = built(mode["strategy"], seeded, lambda: tagger(optimizer, mask=False))
    table, kernel, bias = models["a"].get_weights()
    dense = stack(
        layers.Dense(4, use_bias=False), layers.Dense(3, kernel_regularizer="l2"), shape=(4, 5)
    )
    dense.set_weights([table, kernel, bias])
    dense.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for tokens, tags in dataset((TOKENS, TAGS)).repeat(3):
        dense.train_on_batch(np.eye(5, dtype="f")[tokens], tags)
    dd.Trainer(models, dataset((TOKENS, TAGS)), **mode).train(9)
    assert_close(weights_of(models), dense.get_weights())


def test_a_large_table_is_not_summed_across_devices(monkeypatch):
    sizes, total = [], Collectives.all_sum

    def watched(self, values):
        sizes.extend(tensor.shape.num_elements() for tensor in values[0])
        return total(self, values)

    monkeypatch.setattr(Collectives, "all_sum", watched)
    with strategy_of(2).scope():
        models = single(stack(layers.Embedding(100_000, 1), layers.Flatten(), shape=(4,)))
    dd.Trainer(models, dataset((TOKENS, TAGS.astype("f")))).train(1)
    assert 0 < sum(sizes) < 10


def test_evaluation_equals_keras_and_counts_every_example_once(mode):
    build, data = CASES["several_ends"]
    expected = seeded(build)["a"].evaluate(dataset(data), return_dict=True, verbose=0)
    trainer = dd.Trainer(built(mode["strategy"], seeded, build), dataset(data), **mode)
    found = trainer.evaluate(dataset(data))["a"]
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert found["loss"] == pytest.approx(2 * found["tags_loss"] + 0.3 * found["y_loss"], rel=1e-5)

    models = built(mode["strategy"], heads, metrics=["mae"])
    errors = {name: np.asarray(model(X)) - Y for name, model in models.items()}
    found = dd.Trainer(models, dataset(), **mode).evaluate(iter(dataset()))
    for name, error in errors.items():
        expected = {"loss": (error**2).mean(), "mae": np.abs(error).mean()}
        assert found[name] == pytest.approx(expected, rel=1e-5)


def test_an_objective_equals_a_hand_written_step(mode):
    def build():
        return stack(layers.Dense(1, kernel_initializer="ones")), tf.Variable(0.5)

    def loss_fn(model, scale, batch):
        error = model(batch[0]) * scale - batch[1]
        return {"loss": error[:, 0] ** 2, "size": tf.abs(error)}

    (model, scale), optimizer = build(), optimizers.Adam(0.05)
    for batch in dataset().repeat(4):
        with tf.GradientTape() as tape:
            values = loss_fn(model, scale, batch)
            loss = tf.reduce_mean(values["loss"])
        optimizer.apply(tape.gradient(loss, [*model.weights, scale]), [*model.weights, scale])

    with mode["strategy"].scope():
        trains = build()
        function = functools.partial(loss_fn, *trains)
        objective = dd.Objective(function, trains=trains, optimizer=optimizers.Adam(0.05))
    report = dd.Trainer({"a": objective}, dataset(), steps_per_loop=11, **mode).train(12)
    assert_close([*trains[0].get_weights(), trains[1]], [*model.get_weights(), scale])
    last = {"loss": float(loss), "size": float(values["size"][0, 0])}
    assert report.metrics == {"a": pytest.approx(last, rel=1e-4)}


@pytest.mark.slow
def test_a_masked_recurrent_model_is_traced_once_and_equals_one_device():
    def build():
        middle = layers.Embedding(5, 2), layers.SimpleRNN(3, return_sequences=True)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
        return single(stack(*middle, shape=(4,), dtype="int32"), "sgd", loss)

    data = dataset((TOKENS, TAGS))
    models, expected = built(strategy_of(2), seeded, build), seeded(build)
    calls = count_calls(models["a"].layers[1], "call")
    dd.Trainer(models, data).train(3)
    for batch in data:
        expected["a"].train_on_batch(*batch)
    assert_close(weights_of(models), weights_of(expected))
    assert len(calls) == 1
