"""Optimizers are right for variables that are not in every step, and averages are used."""

import itertools

import keras
import numpy as np
import pytest
from keras import optimizers

import distdispatch as dd
from tests.marks import slow_but
from tests.step.test_equals_one_device import BUILT_IN
from tests.toys import (
    arrays,
    assert_close,
    assert_identical,
    built,
    heads,
    strategy_of,
    train_by_tape,
    weights_of,
)

BATCH = arrays()
KINDS = {kind.__name__: kind for kind in BUILT_IN}
RARELY_B = dd.policies.mixture({"a": 4, "b": 1})


@pytest.mark.parametrize("name", slow_but(KINDS, ["Nadam"]))
def test_each_variable_counts_its_own_updates_and_the_schedule_counts_steps(name):
    def build():
        rate = 0.02 if name == "Adafactor" else optimizers.schedules.PolynomialDecay(0.02, 30)
        return heads(lambda: KINDS[name](learning_rate=rate))

    models, expected = built(strategy_of(2), build), build()
    dd.Trainer(models, [BATCH], policy=RARELY_B).train(16)
    plan = dd.plan(models, 16, policy=RARELY_B)
    train_by_tape(expected, zip(plan, itertools.repeat(BATCH)))
    assert 1 < plan.count("b") < 6 and plan[0] == "a"
    assert_close(weights_of(models), weights_of(expected), atol=2e-5)
    dd.testing.assert_replicas_equal([[model, model.optimizer] for model in models.values()])


def averaging(kind=optimizers.Adam, **settings):
    return lambda: kind(0.05, use_ema=True, ema_momentum=0.8, **settings)


def test_a_layer_that_is_unfrozen_late_starts_its_count_and_its_average():
    models = built(strategy_of(2), heads, averaging(), names="a")
    trunk = models["a"].get_layer("trunk")
    trunk.trainable = False
    trainer = dd.Trainer(models, [BATCH])
    trainer.train(50)
    before, trunk.trainable = trunk.kernel.numpy(), True
    trainer.train(51)
    np.testing.assert_allclose(abs(trunk.kernel.numpy() - before), 0.05, rtol=0.01)


def after_fit(optimizer, steps):
    model = heads(optimizer, names="a")["a"]
    model.fit(*BATCH, batch_size=11, epochs=steps, shuffle=False, verbose=0)
    return model


def test_models_validation_and_best_have_the_average_and_training_goes_on_from_the_raw(tmp_path):
    def run(*stops):
        models = built(strategy_of(2), heads, averaging(), names="a")
        validation = dd.Validation([BATCH], every=3)
        trainer = dd.Trainer(models, [BATCH], validation=validation, directory=tmp_path)
        return [trainer.train(stop) for stop in stops][-1], models["a"], trainer

    run(2, 4)
    report, model, trainer = run(2, 4, 5, 6)
    expected = after_fit(averaging(), 6)
    assert_close(model.get_weights(), expected.get_weights())
    loss = pytest.approx(expected.test_on_batch(*BATCH), rel=1e-4)
    assert report.evaluation["a"]["loss"] == trainer.evaluate([BATCH])["a"]["loss"] == loss
    dd.load_into(best := heads(names="a")["a"], tmp_path / "best")
    assert_close(best.get_weights(), expected.get_weights())
    assert run(0)[2].evaluate([BATCH])["a"]["loss"] == loss


def test_weights_assigned_between_calls_are_trained_on_and_averaged_from():
    models = built(strategy_of(2), heads, averaging(optimizers.SGD), names="a")
    trainer = dd.Trainer(models, [BATCH])
    trainer.train(3)
    models["a"].optimizer.learning_rate = 0.0
    models["a"].set_weights(ones := [np.ones_like(w) for w in models["a"].get_weights()])
    trainer.train(4)
    assert_close(models["a"].get_weights(), ones)


def test_entries_share_an_optimizer_that_averages_and_idle_heads_stay_still():
    models = built(strategy_of(2), heads, averaging(ema_overwrite_frequency=3))
    idle = models["b"].get_layer("head_b").get_weights()
    dd.Trainer(models, [BATCH], policy=dd.policies.mixture({"a": 1})).train(7)
    assert_identical(models["b"].get_layer("head_b").get_weights(), idle)
    expected = after_fit(averaging(ema_overwrite_frequency=3), 7)
    assert_close(models["a"].get_weights(), expected.get_weights())


def test_two_averages_of_one_variable_are_refused():
    with pytest.raises(ValueError, match=r"'a'.*'b'.*trunk.*one average"):
        dd.Trainer(heads(averaging(), shared=False), [BATCH])


def test_accumulation_across_entries_is_refused_also_after_a_change():
    models = heads(lambda: optimizers.SGD(gradient_accumulation_steps=2))
    for name in "ab":
        models[name].get_layer(f"head_{name}").trainable = False
    trainer = dd.Trainer(models, [BATCH])
    models["a"].get_layer("head_a").trainable = True
    with pytest.raises(ValueError, match="micro_batch"):
        trainer.train(1)


@pytest.mark.parametrize("name", slow_but(KINDS, ["ScheduleFreeAdamW"]))
def test_no_optimizer_throws_away_the_weights_of_init_from(name, tmp_path):
    pretrained = heads(names="a")["a"]
    pretrained.set_weights([weight + 1 for weight in pretrained.get_weights()])
    pretrained.save_weights(path := tmp_path / "pretrained.weights.h5")
    models = built(strategy_of(2), heads, lambda: KINDS[name](learning_rate=1e-4), names="a")
    if KINDS[name] is keras.optimizers.Ftrl:
        with pytest.raises(ValueError, match=r"Ftrl.*init_from"):
            dd.Trainer(models, [BATCH], init_from=path)
        return
    dd.Trainer(models, [BATCH], init_from=path).train(1)
    assert_close(weights_of(models), pretrained.get_weights(), atol=2e-3)
