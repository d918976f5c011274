"""Several picks in one update, against a plain gradient tape on one device."""

import collections
import functools
import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.step.surgery import pick_weights
from tests.marks import slow_but
from tests.processes import isolated
from tests.toys import (
    OneOptimizerEach,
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

SEED = 3  # Its steps of three picks include ones with three entries, two and one.
STEPS = 6


def by_length(gram):
    return 1 / np.sqrt(np.diag(gram) + 1)


def clipped_adam():
    return keras.optimizers.Adam(0.05, global_clipnorm=0.5, weight_decay=0.1, epsilon=1e-3)


def scaled_sgd():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9, clipnorm=0.7))


def unclipped():
    return keras.optimizers.Nadam(0.05, epsilon=1e-3)


def slower_trunk():
    """One part clips by its global norm, and one does not."""
    trunk = {"trunk/.*": keras.optimizers.SGD(0.05, 0.9, global_clipnorm=0.3)}
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(unclipped(), trunk))


class Normalised(keras.optimizers.SGD):
    """It must see all of a step's gradients at once."""

    def apply(self, gradients, variables):
        super().apply([g / tf.linalg.global_norm(gradients) for g in gradients], variables)


def dense(optimizer=clipped_adam):
    """Three heads on a trunk. Batches have 5, 5 and 1 rows, so shards are uneven and empty."""
    data = {name: dataset(arrays(seed)) for seed, name in enumerate("abc")}
    return heads(optimizer, names="abc"), data


def sparse(optimizer=clipped_adam):
    """All share a table, with repeated ids. Only a and b share the layer above it."""
    keras.utils.set_random_seed(0)
    table = keras.layers.Embedding(
        9, 4, embeddings_initializer=keras.initializers.RandomNormal(0, 1)
    )
    pair, common = keras.layers.Dense(4, "tanh"), optimizer()
    models, data = {}, {}
    for seed, name in enumerate("abc"):
        above = [pair] * (name != "c") + [keras.layers.Flatten(), keras.layers.Dense(1)]
        models[name] = keras.Sequential([keras.Input((3,), dtype="int32"), table, *above])
        models[name].compile(common, "mse")
        ids = np.random.default_rng(seed).integers(0, 7, (11, 3), np.int32)
        data[name] = dataset((ids, arrays(seed)[1]))
    return models, data


def by_hand(models, data, combine, picks_per_step=3, steps=STEPS):
    """Trains with a tape and NumPy. Returns the losses of each entry's picks."""
    optimizer = next(iter(models.values())).optimizer
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    variables = {id(v): v for model in models.values() for v in model.trainable_variables}
    optimizer.build(list(variables.values()))
    # Keras's MultiOptimizer takes no subset of its variables, so its parts are called.
    parts = getattr(optimizer, "optimizers", [optimizer])
    appliers = [p if isinstance(p, Normalised) else OneOptimizerEach(p) for p in parts]
    batches = {name: itertools.cycle(list(source)) for name, source in data.items()}
    plan = dd.plan(dict.fromkeys(models, 1), steps, seed=SEED, picks_per_step=picks_per_step)
    losses = collections.defaultdict(list)
    for step, names in enumerate(np.reshape(plan, (steps, -1)).tolist()):
        rows = []
        for name in names:
            (x, y), own = next(batches[name]), models[name].trainable_variables
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((models[name](x, training=True) - y) ** 2)
            found = (tf.convert_to_tensor(g).numpy() for g in tape.gradient(loss, own))
            rows.append(dict(zip(map(id, own), found, strict=True)))
            losses[name].append(float(loss))
        users = collections.Counter(
            id(v) for n in set(names) for v in models[n].trainable_variables
        )
        stacks = {
            key: np.stack([row.get(key, np.zeros(variables[key].shape)) for row in rows])
            for key in users
        }
        plain = 1 / len(names) if combine == "mean" else 1
        weights = dict.fromkeys(users, np.full(len(names), plain))
        shared = [key for key, count in users.items() if count > 1]
        if shared and combine not in ("sum", "mean"):
            flat = np.hstack([stacks[key].reshape(len(names), -1) for key in shared]).astype(float)
            gram = flat @ flat.T
            weights |= dict.fromkeys(shared, pick_weights(combine, gram, seed=SEED, step=step))
        totals = [tf.constant(np.tensordot(weights[k], stacks[k], 1), "float32") for k in users]
        for part, applier in zip(parts, appliers, strict=True):
            own = set(map(id, part._trainable_variables))
            pairs = [
                (t, variables[key]) for t, key in zip(totals, users, strict=True) if key in own
            ]
            applier.apply(*map(list, zip(*pairs, strict=True)))
    return losses


def trainer_of(build, strategy, **options):
    models, data = built(strategy, build)
    options = {"seed": SEED, "picks_per_step": 3, **options}
    return dd.Trainer(models, data, strategy=strategy, **options), models


CASES = {
    "sum": (dense, "sum"),
    "pcgrad, sparse": (sparse, "pcgrad"),
    "upgrad, loss scaling": (functools.partial(dense, scaled_sgd), "upgrad"),
}
MORE_CASES = {
    "mean, a rate per part": (functools.partial(dense, slower_trunk), "mean"),
    "mean, sparse, loss scaling": (functools.partial(sparse, scaled_sgd), "mean"),
    "function, loss scaling": (functools.partial(dense, scaled_sgd), by_length),
    "pcgrad, no clipping": (functools.partial(dense, unclipped), "pcgrad"),
    "sum, an own optimizer": (functools.partial(dense, lambda: Normalised(0.1)), "sum"),
}


def test_the_seed_gives_steps_of_one_two_and_three_entries():
    plan = dd.plan(dict.fromkeys("abc", 1), STEPS, seed=SEED, picks_per_step=3)
    assert {len(set(step)) for step in np.reshape(plan, (-1, 3))} == {1, 2, 3}


@pytest.mark.parametrize("case", slow_but([*CASES, *MORE_CASES], CASES))
def test_the_update_is_that_of_a_tape_on_one_device(mode, case):
    build, combine = (CASES | MORE_CASES)[case]
    expected, data = build()
    losses = by_hand(expected, data, combine)
    trainer, models = trainer_of(build, combine=combine, **mode)
    report = trainer.train(STEPS)
    assert_close(weights_of(models), weights_of(expected), atol=3e-5)
    dd.testing.assert_replicas_equal(list(models.values()))
    assert report.counts == {name: len(losses[name]) for name in models}
    assert sum(trainer.planned_counts.values()) == pytest.approx(3 * STEPS)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["pcgrad, sparse", pytest.param("sum", marks=pytest.mark.slow)])
def test_collectives_give_the_same_update(case, with_collectives):
    build, combine = CASES[case]
    expected, data = build()
    by_hand(expected, data, combine)
    trainer, models = trainer_of(build, strategy_of(2), combine=combine)
    trainer.train(STEPS)
    assert_close(weights_of(models), weights_of(expected), atol=3e-5)
    dd.testing.assert_replicas_equal(list(models.values()))


def test_the_cases_tell_the_methods_apart():
    results = []
    for combine in ("sum", "mean", "pcgrad", "upgrad", by_length):
        models, data = dense(scaled_sgd)
        by_hand(models, data, combine)
        results.append(models["a"].get_layer("trunk").kernel.numpy())
    assert all(abs(a - b).max() > 1e-3 for a, b in itertools.combinations(results, 2))


def scalars(slopes, optimizer=None):
    """Entries whose gradient, for one shared vector, is the mean row of their batch."""
    vector = keras.Variable(np.zeros(2, "f"), name="vector")
    optimizer = optimizer or keras.optimizers.SGD(1.0)

    def loss(rows):
        return tf.reduce_sum(rows * vector, axis=1)

    entries = {name: dd.Objective(loss, trains=vector, optimizer=optimizer) for name in slopes}
    data = {name: [np.array(batch, "f") for batch in batches] for name, batches in slopes.items()}
    return entries, data, vector


def in_turn(slopes, devices=2, optimizer=lambda: None, **options):
    with strategy_of(devices).scope():
        entries, data, vector = scalars(slopes, optimizer())
    options = {"policy": dd.policies.cycle(), "picks_per_step": len(slopes), **options}
    return dd.Trainer(entries, data, **options), vector


def test_surgery_sees_whole_gradients_and_reports_their_cosines(tmp_path):
    # On the first replica the two agree, and on the second they are opposed.
    slopes = {"a": [[[1, 0], [1, 0]]], "b": [[[1, 0], [-3, 2]]]}
    trainer, vector = in_turn(slopes, combine="pcgrad", directory=tmp_path)
    report = trainer.train(1)
    assert_close([vector.numpy()], [[-0.5, -1.5]])  # (1, 0) and (-1, 1) become (½, ½) and (0, 1).
    cosine = pytest.approx(-(0.5**0.5))
    assert (report.cosines["a"]["b"], report.cosines["b"]["a"]) == (cosine, cosine)
    assert report.gradient_norms == pytest.approx({"a": 2.5**0.5, "b": 2.5**0.5})
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["cosines"] == report.cosines


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        ("pcgrad", [[3, 4], [6, 8], [500, 501], [0, 0]]),
        ("upgrad", [[1.5, 2], [3, 4], [250, 250.5], [0, 0]]),
    ],
)
def test_zero_equal_and_far_apart_gradients_give_the_right_update(combine, expected):
    slopes = {
        "a": [[[0, 0]], [[3, 4]], [[1000, 0]], [[0, 0]]],
        "b": [[[3, 4]], [[3, 4]], [[-1, 1]], [[0, 0]]],
    }
    trainer, vector = in_turn(slopes, combine=combine)
    for step, update in enumerate(expected, 1):
        before = vector.numpy()
        report = trainer.train(step)
        np.testing.assert_allclose(before - vector.numpy(), update, rtol=1e-4, atol=1e-4)
        assert np.isfinite([c for row in report.cosines.values() for c in row.values()]).all()


def test_an_overflow_under_loss_scaling_skips_the_whole_update():
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 2.0**100)

    slopes = {"a": [[[1, 0]], [[1, 0]]], "b": [[[0, 2.0**30]], [[0, 2]]]}
    trainer, vector = in_turn(slopes, optimizer=optimizer, combine=lambda gram: np.diag(gram))
    trainer.train(1)
    assert vector.numpy().tolist() == [0, 0]
    trainer.train(2)
    assert vector.numpy().tolist() == [-1, -8]


def test_a_step_of_one_entry_gets_the_sum_without_asking_the_function():
    slopes = {"a": [[[1, 0]], [[0, 2]]]}
    trainer, vector = in_turn(slopes, picks_per_step=2, combine=lambda gram: 1 / np.diag(gram))
    assert trainer.train(1).cosines == {} and vector.numpy().tolist() == [-1, -2]


def test_gradients_whose_squares_leave_float32_are_compared():
    slopes = {"a": [[[1e-25, 0]]], "b": [[[-1e-25, 1e-25]]]}
    trainer, vector = in_turn(slopes, combine="pcgrad")
    trainer.train(1)
    np.testing.assert_allclose(vector.numpy(), [-0.5e-25, -1.5e-25], rtol=1e-5)


def test_each_policys_picks_are_those_of_the_plan():
    stages = [
        dd.policies.annealed(steps=4),
        dd.policies.unimax(budget=9, max_epochs=9),
        dd.policies.even(),
        dd.policies.mixture([({"a": 1, "b": 3}, 1), ("a", 1)]),
        dd.policies.cycle(shuffle=True),
    ]
    policy = dd.policies.staged({3 * place: stage for place, stage in enumerate(stages)})
    trainer, vector = in_turn({"a": [[[1, 0]]], "b": [[[0, 1]]]}, policy=policy, picks_per_step=3)
    plan = dd.plan({"a": 1, "b": 1}, 15, policy=policy, picks_per_step=3)
    for step in range(1, 16):
        trainer.train(step)
        assert (-vector.numpy()).tolist() == [plan[: 3 * step].count(name) for name in "ab"]


@pytest.mark.slow
def test_a_trunk_that_is_unfrozen_is_trained_and_compared():
    models, data = built(strategy_of(2), dense, unclipped)
    trunk = models["a"].get_layer("trunk")
    before, trunk.trainable = trunk.get_weights(), False
    options = {"policy": dd.policies.cycle(), "picks_per_step": 3, "combine": "pcgrad"}
    trainer = dd.Trainer(models, data, **options)
    assert trainer.train(1).cosines == {}
    assert_identical(trunk.get_weights(), before)
    trunk.trainable = True
    assert set(trainer.train(2).cosines["a"]) == {"b", "c"}
    assert not np.array_equal(trunk.get_weights()[0], before[0])


def test_a_bad_combine_function_is_named_before_any_weight_moves():
    answers = [np.ones(3), [1, np.nan], [1, 2]]
    slopes = {"a": [[[1, 0]]], "b": [[[0, 1]]]}
    trainer, vector = in_turn(slopes, combine=lambda gram: answers.pop(0))
    for cause in (r"shape \(3,\)", "NaN"):
        with pytest.raises(ValueError, match=f"combine function.*{cause}"):
            trainer.train(1)
        assert trainer.step == 0 and vector.numpy().tolist() == [0, 0]
    trainer.train(1)
    assert vector.numpy().tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"picks_per_step": 0}, ValueError, "picks_per_step"),
        ({"combine": "pcgard"}, ValueError, "pcgrad"),
        ({"combine": [1, 1]}, TypeError, "function"),
    ],
)
def test_a_bad_setting_is_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        in_turn({"a": [[[1, 0]]]}, **options)


def test_entries_that_share_a_variable_must_share_its_optimizer():
    with pytest.raises(ValueError, match=r"'a'.*'b'.*different optimizers"):
        dd.Trainer(heads(shared=False), dataset(), picks_per_step=2)


def test_an_own_train_step_is_refused():
    class Own(keras.Sequential):
        def train_step(self, data):
            return {"loss": self.compute_loss(y=data[1], y_pred=self(data[0]))}

    model = Own([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="'a' has its own train_step"):
        dd.Trainer({"a": model}, dataset(), picks_per_step=2)


@pytest.mark.parametrize(("rule", "steps"), [("stop", 2), ("drop", 5)])
def test_a_source_that_ends_in_mid_step_costs_the_others_no_batch(rule, steps):
    # Batch i adds 2 ** i, so the vector tells which batches were trained on.
    slopes = {"a": [[[2**i, 0]] for i in range(20)], "b": [[[0, 2**i]] for i in range(2)]}
    trainer, vector = in_turn(slopes, when_exhausted=rule)
    report = trainer.train(5)
    assert (report.step, report.counts) == (steps, {"a": 2 * steps - 2, "b": 2})
    assert vector.numpy().tolist() == [1 - 2 ** report.counts["a"], -3]


def test_an_idle_entry_and_its_optimizer_slots_stay_still():
    def slots(name):
        return [v.numpy() for v in models["a"].optimizer.variables if f"head_{name}" in v.path]

    options = {"policy": dd.policies.cycle(), "picks_per_step": 2}
    trainer, models = trainer_of(dense, strategy_of(2), **options)
    trainer.train(2)  # a + b, then c + a; b + c comes next.
    before = [*slots("a"), *models["a"].get_layer("head_a").get_weights()]
    others = slots("b")
    trainer.train(3)
    assert_identical([*slots("a"), *models["a"].get_layer("head_a").get_weights()], before)
    assert len(before) == 6 and not np.array_equal(others[0], slots("b")[0])
    assert models["a"].optimizer.iterations.numpy() == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("combine", "policy"),
    [
        ("pcgrad", dd.policies.bandit(update_every=2)),
        pytest.param("sum", dd.policies.cycle(shuffle=True), marks=pytest.mark.slow),
    ],
    ids=["pcgrad", "sum"],
)
def test_a_resumed_run_is_identical(tmp_path, combine, policy):
    def noisy():
        models = heads(clipped_adam, names="abc", middle=lambda: [keras.layers.Dropout(0.3)])
        return models, {name: dataset().shuffle(3, seed=1) for name in models}

    options = {"combine": combine, "policy": policy, "directory": tmp_path}
    trainer, unbroken = trainer_of(noisy, strategy_of(2), checkpoint_every=3, **options)
    counts = trainer.train(6).counts
    max(tmp_path.glob("checkpoints/*.zip")).unlink()
    trainer, resumed = trainer_of(noisy, strategy_of(2), **options)
    assert trainer.step == 3 and trainer.train(6).counts == counts
    assert_identical(state_of(resumed), state_of(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("combine", ["sum", pytest.param("upgrad", marks=pytest.mark.slow)])
def test_new_combinations_of_picks_are_not_traced(combine, monkeypatch):
    names = "abcde"
    policy = dd.policies.staged({0: dd.policies.cycle(), 5: dd.policies.weighted()})
    models = built(strategy_of(2), heads, "adam", names=names)
    data = {name: dataset(batch=11) for name in names}
    trainer = dd.Trainer(models, data, policy=policy, picks_per_step=3, combine=combine)
    trainer.train(5)
    graphs, make = [], tf.Graph.__init__
    monkeypatch.setattr(tf.Graph, "__init__", lambda self: (graphs.append(self), make(self))[1])
    trainer.train(100)
    plan = dd.plan(models, 95, policy=policy, start=5, picks_per_step=3)
    assert len(set(map(frozenset, np.reshape(plan, (-1, 3))))) > 20
    assert len(graphs) <= len(names)


def train_on_a_worker(strategy):
    found = {}
    for case, (build, combine) in CASES.items():
        trainer, models = trainer_of(build, strategy, combine=combine)
        trainer.train(STEPS)
        found[case] = weights_of(models)
    return found


@isolated
def on_two_workers():
    return dd.testing.run_workers(train_on_a_worker, 2, timeout=150)


@pytest.mark.slow
def test_a_cluster_gives_the_update_of_a_tape_on_one_device():
    first, second = on_two_workers()
    for case, (build, combine) in CASES.items():
        expected, data = build()
        by_hand(expected, data, combine)
        assert_close(first[case], weights_of(expected), atol=3e-5)
        assert_identical(second[case], first[case])
