"""What the Trainer does with entries, sources and faults, within one process."""

import collections
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import distdispatch as dd
from tests.toys import (
    arrays,
    assert_close,
    assert_identical,
    built,
    dataset,
    heads,
    state_of,
    strategy_of,
    weights_of,
)

X, Y = arrays()
BATCHES = [(X[i : i + 5], Y[i : i + 5]) for i in (0, 5, 10)]
CYCLE = dd.policies.cycle()


def recorder(record):
    """An Objective that writes down what `record(batch)` gives on each replica."""
    weight, seen = tf.Variable(1.0), []

    def loss_fn(batch):
        tf.numpy_function(lambda value: seen.append(value.copy()) or 0, [record(batch)], tf.int64)
        return weight * batch[1][:, 0]

    return dd.Objective(loss_fn, trains=weight, optimizer=keras.optimizers.SGD()), seen


@pytest.mark.slow
def test_an_idle_entry_does_not_move_and_trains_when_first_picked_at_step_1000(mode):
    class Late(dd.policies.Policy):
        def probabilities(self, weights, step):
            return np.array([step < 1000, step >= 1000])

    models = built(mode["strategy"], heads, "adamw")
    trainer = dd.Trainer(models, dataset(), policy=Late(), **mode)
    slots = models["a"].optimizer.variables

    def own(name):
        return [v.numpy() for v in (*models[name].weights, *slots) if f"head_{name}" in v.path]

    before = own("b")
    assert len(before) == 6 and set(trainer.train(1000).metrics) == {"a"}
    assert_identical(own("b"), before)
    trained = own("a")
    assert trainer.train(1003).counts == {"a": 1000, "b": 3}
    assert_identical(own("a"), trained)
    assert not any(map(np.array_equal, own("b"), before))
    dd.testing.assert_replicas_equal([models, models["a"].optimizer])


def test_rows_and_steps_draw_different_dropout_masks(mode):
    with mode["strategy"].scope():
        dropout = layers.Dropout(0.5, seed=1)
        replicas = mode["strategy"].num_replicas_in_sync
        table = tf.Variable(tf.zeros((replicas, 64)))
        objective = dd.Objective(
            lambda rows: -tf.reduce_sum(dropout(tf.gather(table, rows), training=True), 1),
            trains=table,
            optimizer=keras.optimizers.SGD(1.0),
            uses=[dropout],
        )
    trainer = dd.Trainer({"a": objective}, dataset(np.arange(replicas), replicas), **mode)
    sums = [trainer.train(step) and table.numpy() for step in (1, 2)]
    assert len({tuple(mask) for mask in (*sums[0], *(sums[1] - sums[0]))}) == 2 * replicas


def test_a_gradient_penalty_equals_a_hand_written_step(mode):
    def penalty(model, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tf.reduce_sum(tape.gradient(y, x) ** 2, 1)

    ours, plain = built(mode["strategy"], heads)["a"], heads()["a"]
    objective = dd.Objective(lambda x: penalty(ours, x), trains=ours, optimizer=ours.optimizer)
    dd.Trainer({"critic": objective}, dataset(X, 11), **mode).train(1)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(penalty(plain, tf.constant(X)))
    gradients = tape.gradient(loss, [w.value for w in plain.weights], unconnected_gradients="zero")
    assert_close(
        ours.weights, [w - 0.01 * g for w, g in zip(plain.weights, gradients, strict=True)]
    )


def test_a_step_that_loss_scaling_skips_is_no_failure(mode):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**127)

    models = built(mode["strategy"], heads, scaled, names="a")
    before = weights_of(models)
    trainer = dd.Trainer(models, dataset((X, Y + 100)), **mode)
    trainer.train(1)
    assert_identical(weights_of(models), before)
    trainer.train(20)
    assert not np.array_equal(weights_of(models)[-1], before[-1])


def test_accumulation_in_a_shared_optimizer_is_refused():
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps.*micro_batch"):
        dd.Trainer(heads(lambda: keras.optimizers.SGD(gradient_accumulation_steps=2)), BATCHES)


class OwnStep(keras.Model):
    def __init__(self):
        super().__init__()
        self.w = self.add_weight((), "zeros")
        self.compile(keras.optimizers.SGD(0.1))

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss((self.w - batch[1][:, 0]) ** 2)
        self.optimizer.apply(tape.gradient(loss, [self.w]), [self.w])
        return {"loss": loss}


def test_an_overridden_train_step_is_used(mode):
    model = built(mode["strategy"], OwnStep)
    dd.Trainer({"a": model}, dataset((X[:8], Y[:8]), 8), **mode).train(3)
    assert model.w.numpy() == pytest.approx(Y[:8].mean() * (1 - 0.8**3), abs=1e-6)


class Indexed(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return BATCHES[index]


@pytest.mark.slow
def test_every_kind_of_source_gives_the_same_training(dd_engine):
    signature = dataset().element_spec
    sources = {
        "dataset": dataset(),
        "generator_dataset": tf.data.Dataset.from_generator(
            lambda: iter(BATCHES), output_signature=signature
        ),
        "list": BATCHES,
        "generator": itertools.cycle(BATCHES),
        "feeder": dd.Feeder(dd.slices((X, Y), epochs=1), batch_size=5),
        "py_dataset": Indexed(workers=2),
    }
    models = {name: built(strategy_of(2), heads, names="a")["a"] for name in sources}
    dd.Trainer(models, sources, policy=CYCLE, engine=dd_engine).train(7 * len(sources))
    plain = heads(names="a")["a"]
    for batch in itertools.islice(itertools.cycle(BATCHES), 7):
        plain.train_on_batch(*batch)
    for model in models.values():
        assert_close(model.get_weights(), plain.get_weights())


def test_tracing_stops_though_rows_and_lengths_vary(mode):
    traces = []
    with mode["strategy"].scope():
        w = tf.Variable(1.0)
        objective = dd.Objective(
            lambda batch: traces.append(1) or w * tf.reduce_mean(batch["x"], 1),
            trains=w,
            optimizer=keras.optimizers.SGD(1.0),
        )
    trainer = dd.Trainer(
        {"a": objective}, ({"x": np.ones((1 + i % 3, 2 + i), "f")} for i in range(9)), **mode
    )
    trainer.train(2)
    count = len(traces)
    trainer.train(6)
    assert len(traces) == count and w.numpy() == pytest.approx(-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule, counts",
    [("repeat", {"a": 10, "b": 10}), ("drop", {"a": 3, "b": 6}), ("stop", {"a": 3, "b": 3})],
)
def test_when_exhausted_does_what_it_says(rule, counts, dd_engine):
    models = built(strategy_of(2), heads)
    data = {"a": dataset(), "b": dataset(batch=2)}
    report = dd.Trainer(models, data, policy=CYCLE, when_exhausted=rule, engine=dd_engine).train(20)
    assert (
        report.counts == counts
        and report.step == sum(counts.values()) == models["a"].optimizer.iterations
    )


@pytest.mark.parametrize(
    "source, error, cause",
    [
        (lambda: [], ValueError, "'b' is empty"),
        (lambda: dataset().filter(lambda *_: False), ValueError, "'b' is empty"),
        (lambda: iter(BATCHES), ValueError, "'b' has ended and cannot be restarted"),
        (lambda: (X, Y), TypeError, "'b' is arrays"),
        (lambda: [(X, Y[:3])], ValueError, "'b'"),
        (lambda: map(lambda i: 1 / i, [0]), ZeroDivisionError, "'b'"),  # noqa: C417
    ],
)
def test_a_bad_source_is_named(source, error, cause, dd_engine):
    with pytest.raises(error, match=cause):
        dd.Trainer(heads(), {"a": dataset(), "b": source()}, policy=CYCLE, engine=dd_engine).train(
            9
        )


def test_wrong_entries_are_named():
    uncompiled = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    for entries, error, cause in [
        ({"a": uncompiled}, ValueError, "'a' is not compiled"),
        ({"a": tf.sin}, TypeError, "dd.Objective"),
        (heads(), ValueError, "outside the strategy's scope"),
    ]:
        with pytest.raises(error, match=cause):
            dd.Trainer(entries, BATCHES, strategy=strategy_of(2))


def test_what_xla_cannot_compile_is_named(dd_engine):
    objective, _ = built(strategy_of(2), recorder, lambda batch: batch[1])
    with pytest.raises(ValueError, match="XLA cannot compile entry 'odd'"):
        dd.Trainer({"odd": objective}, dataset(), engine=dd_engine, jit_compile=True).train(1)


@pytest.mark.slow
def test_evaluating_in_a_callback_changes_nothing_and_a_callback_can_stop(mode):
    def run(evaluates):
        models = built(
            mode["strategy"],
            heads,
            "adam",
            names="a",
            middle=lambda: [layers.Dropout(0.5), layers.BatchNormalization()],
            metrics=["mae"],
        )
        trainer, reports = dd.Trainer(models, dataset(), steps_per_loop=4, **mode), []
        callbacks = [reports.append, lambda report: report.step == 8 and trainer.request_stop()]
        trainer.train(99, callbacks=callbacks + [lambda _: trainer.evaluate(BATCHES)] * evaluates)
        return reports, state_of(models)

    (reports, state), (plain_reports, plain_state) = run(True), run(False)
    assert reports == plain_reports and [report.step for report in reports] == [4, 8]
    assert_identical(state, plain_state)


def test_picks_equal_the_plan_and_models_stay_ordinary(mode, tmp_path):
    registry = dd.Registry()
    for weight, (name, model) in enumerate(built(mode["strategy"], heads, "adam").items(), 1):
        registry.add(name, model, weight=weight)
    report = dd.Trainer(registry, dataset(), seed=3, steps_per_loop=7, **mode).train(50)
    assert report.counts == collections.Counter(dd.plan(registry, 50, seed=3))
    registry["a"].save(tmp_path / "a.keras")
    loaded = keras.models.load_model(tmp_path / "a.keras", compile=False)
    assert_close([loaded(X)], [registry["a"](X)])
    assert registry["a"].optimizer.iterations == 50


@pytest.mark.slow
def test_the_bandit_favours_what_learns_on_any_engine_and_loop_length(tmp_path):
    def run(until, **options):
        with strategy_of(2).scope():
            weights = {name: tf.Variable(1.0) for name in ("learns", "flat", "level", "still")}
            entries = {
                name: dd.Objective(
                    lambda x, w=w: x * w**2,
                    trains=w,
                    optimizer=keras.optimizers.SGD(2e-4 * (name == "learns")),
                )
                for name, w in weights.items()
            }
        return (
            dd.Trainer(entries, dataset(np.ones(4, "f"), 4), policy=dd.policies.bandit(), **options)
            .train(until)
            .counts
        )

    counts = run(3000)
    assert counts["learns"] > 1500 and min(counts.values()) > 30
    run(1234, engine="graph", steps_per_loop=77, directory=tmp_path)
    assert run(3000, engine="graph", steps_per_loop=31, directory=tmp_path) == counts
