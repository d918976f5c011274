"""The comparison passes what is exact, and names what is not."""

import functools
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from tests.toys import arrays, dataset, heads

slow = pytest.mark.slow
BATCH = arrays(rows=7)


def check(build, **options):
    dd.testing.assert_same_on_any_devices(build, **{"devices": ["CPU:0", "CPU:1"], **options})


def job_with(middle=list, optimizer="adam", data=(BATCH,)):
    return lambda: dd.Job(heads(optimizer, names="a", middle=middle), list(data), train=True)


def objective(loss_fn, data=(BATCH,), optimizer=keras.optimizers.Adam):
    """`loss_fn` gets the model and the batch."""

    def build():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1, name="only")], name="net")
        entry = dd.Objective(lambda b: loss_fn(model, *b), trains=model, optimizer=optimizer())
        return dd.Job({"a": entry}, list(data) if isinstance(data, tuple) else data, train=True)

    return build


class Centre(layers.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, 0)


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * keras.ops.sum(x**2))
        return x


class Counter(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight((), "zeros", "int32", trainable=False, name="seen")

    def call(self, x):
        self.seen.assign_add(keras.ops.shape(x)[0])
        return x


def own_step(reduce, declare=lambda model: model):
    class Own(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = reduce((self(batch[0]) - batch[1]) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    def build():
        model = declare(Own([keras.Input((3,)), layers.Dense(1, name="only")], name="own"))
        model.compile("adam")
        return dd.Job({"a": model}, [arrays(rows=8)], train=True)

    return build


def test_random_draws_are_compared_too():
    noisy = tf.function(lambda x: tf.nn.dropout(x, 0.5))

    def middle():
        return [layers.Dropout(0.6), layers.GaussianNoise(1.0), layers.Lambda(noisy, (4,))]

    check(job_with(middle))


@pytest.mark.slow
def test_only_the_entry_at_fault_is_named_although_all_share_a_trunk(caplog):
    def build():
        models = heads("adam", middle=lambda: [layers.Dropout(0.5)])
        centred = layers.Dense(1, name="last")(
            dd.per_row(Centre(name="centre"))(models["a"].layers[1].output)
        )
        models["odd"] = keras.Model(models["a"].input, centred)
        models["odd"].compile(models["a"].optimizer, "mse")
        return dd.Job(models, dataset(batch=6), train=True)

    with caplog.at_level(logging.ERROR, "distdispatch"), pytest.raises(AssertionError) as raised:
        check(build)
    _, entry, cause = str(raised.value).splitlines()
    assert entry.startswith("Entry 'odd' differs") and "'last/kernel'" in entry
    assert "'centre' is declared per_row" in cause


def falsely_per_row(function):
    """Returns a new function, so that the declaration does not stick to a shared one."""
    return dd.per_row(functools.wraps(function)(lambda *arguments: function(*arguments)))


def overlap(truth, guess):
    return keras.ops.sum(truth * guess) / keras.ops.sum(truth**2 + guess**2)


def slightly_centred(truth, guess):
    return (guess - 0.02 * keras.ops.mean(guess, 0) - truth)[:, 0] ** 2


def compiled_with(optimizer="adam", options=(), **settings):
    return lambda: dd.Job(heads(optimizer, **settings), [BATCH], train=True, **dict(options))


def declared(kind, **settings):
    return lambda: [dd.per_row(kind(name="false", **settings))]


DIFFERENT = {
    "statistics": (job_with(declared(layers.BatchNormalization)), "moving_var", "'false'"),
    "summed penalty": (job_with(declared(Penalty), "sgd"), "trunk/kernel", "'false'"),
    "counter": (job_with(declared(Counter)), "seen", "'false'"),
    # Adam moves the weights alike, whatever the gradient's scale.
    "summed own step": (own_step(tf.reduce_sum, dd.per_row), "only/kernel", "'own'"),
    "metric": (compiled_with(metrics=[falsely_per_row(overlap)]), "metric overlap", "'overlap'"),
    "several picks under XLA": (
        compiled_with(options={"picks_per_step": 2, "jit_compile": True}, middle=declared(Centre)),
        "kernel",
        "'false'",
    ),
}


@pytest.mark.parametrize("case", DIFFERENT)
@pytest.mark.slow
def test_a_real_difference_is_named_with_its_cause(case):
    build, variable, cause = DIFFERENT[case]
    with pytest.raises(AssertionError, match=f"'a' differs in .*{variable}.*\n.*{cause}"):
        check(build, steps=1)


@pytest.mark.slow
def test_a_difference_shows_at_a_fine_tuning_rate_and_rtol_can_allow_it():
    build = compiled_with(
        lambda: keras.optimizers.AdamW(1e-7), loss=falsely_per_row(slightly_centred)
    )
    with pytest.raises(AssertionError, match="trunk/kernel"):
        check(build)
    check(build, rtol=0.1)


def cancelling(model, x, y):
    """The bias's gradient is rounding alone, which Adam makes a step of."""
    return (model(x) * (y + 1.7) - model(2 * x) * y - 1.7 * model(-x))[:, 0]


def unseeded_data():
    rows = np.random.default_rng().normal(size=(5, 4)).astype("f")
    return job_with(data=[(rows[:, :3], rows[:, 3:])])()


def squared(model, x, y):
    return (model(x) - y)[:, 0] ** 2


def with_static_rows(model, x, y):
    return tf.reshape(model(x) ** 2, [x.shape[0]])


def mixed():
    return [layers.Dense(8, dtype="mixed_bfloat16"), layers.Dense(8, dtype="mixed_bfloat16")]


def attention():
    class Attend(layers.Layer):
        def build(self, shape):
            self.inner = layers.MultiHeadAttention(2, 2, dropout=0.1)
            self.inner.build((None, 2, 2), (None, 2, 2))

        def call(self, x, training=False):
            x = keras.ops.reshape(x, (-1, 2, 2))
            return keras.ops.reshape(self.inner(x, x, training=training), (-1, 4))

    return [Attend()]


SAME = {
    "cancelling": objective(cancelling),
    "own step": own_step(tf.reduce_sum),
    "unseeded data": unseeded_data,
    "own shards": objective(squared, data=lambda context: dataset(batch=3)),
    "static rows": objective(with_static_rows, tf.data.Dataset.from_tensors(arrays(rows=8))),
}
SLOW_AND_SAME = {
    "synchronised": job_with(lambda: [layers.BatchNormalization(synchronized=True)]),
    "statistics": job_with(lambda: [layers.BatchNormalization(), Centre(), Penalty(), Counter()]),
    "surgery": compiled_with(options={"picks_per_step": 3, "combine_gradients": "pcgrad"}),
    "XLA": compiled_with(options={"jit_compile": True}, middle=attention, metrics=[overlap]),
    "less memory": compiled_with(options={"micro_batch": 2, "shard_optimizer": True}),
    "bfloat16": job_with(mixed),
    "attention": job_with(attention),
    "lion": job_with(attention, "lion"),
    "averaged": job_with(attention, lambda: keras.optimizers.Adam(use_ema=True)),
}


@pytest.mark.parametrize("case", [*SAME, *(pytest.param(c, marks=slow) for c in SLOW_AND_SAME)])
def test_an_exact_job_passes(case):
    check((SAME | SLOW_AND_SAME)[case])


@pytest.mark.parametrize(
    ("build", "options", "error", "message"),
    [
        (lambda: None, {}, TypeError, "Return a dd.Job"),
        (lambda: dd.Job({"f": tf.sin}, [BATCH]), {}, ValueError, "does not train"),
        (job_with(), {"devices": ["CPU:0"]}, ValueError, "only one device"),
        (job_with(), {"steps": 0}, ValueError, "steps"),
        (job_with(), {"rtol": float("nan")}, ValueError, "rtol"),
        (
            objective(squared, lambda context: [arrays(width=3), arrays(width=4)]),
            {},
            ValueError,
            "not padded alike",
        ),
    ],
)
def test_what_cannot_be_compared_is_refused(build, options, error, message):
    with pytest.raises(error, match=message):
        check(build, **options)
