"""Micro-batches change the memory, and never the result."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.marks import slow_but
from tests.step import test_any_loss, test_equals_one_device, test_several_picks
from tests.step.cut.models import BATCHES, KINDS, Apply, X, Y, by_keras, compare, net
from tests.toys import assert_close, built, strategy_of, weights_of

IN_PARTS = ["dropout_of_odd_width", "attention", "choice", "summed_penalty", "largest_penalty"]


@pytest.mark.parametrize("kind", slow_but([*IN_PARTS, "row_numbers"], IN_PARTS[:1]))
@pytest.mark.parametrize("devices", slow_but([1, 2], [2]))
def test_weights_draws_and_metrics_equal_keras_on_the_whole_batch(kind, devices):
    build = net(KINDS[kind], metrics=[keras.metrics.R2Score])
    compare(build, strategy_of(devices), micro_batch=2)


def test_without_a_strategy_they_equal_keras_too():
    build = net(KINDS["dropout"], metrics=[keras.metrics.R2Score])
    compare(build, tf.distribute.get_strategy(), micro_batch=2)


@pytest.mark.slow
def test_under_xla_they_equal_keras_under_xla():
    build = net(KINDS["dropout_of_odd_width"], jit_compile=True)
    compare(build, strategy_of(2), micro_batch=2, jit_compile=True)


CASES = ["masks", "shared_adamw", "global_clipnorm", "loss_scaling", "regularisers", "several_ends"]


@pytest.mark.parametrize("case", slow_but(CASES, ["masks"]))
def test_token_counts_schedules_clipping_and_loss_scaling_equal_keras(case, mode):
    test_equals_one_device.check(case, **mode, micro_batch=1)


@pytest.mark.parametrize("case", slow_but(["dice", "circle", "weighted_rows"], ["circle"]))
def test_a_loss_on_the_whole_batch_equals_keras_in_training_and_evaluation(case):
    options = {"strategy": strategy_of(2), "micro_batch": 2, "batch": 9}
    alone, trainer, batches = test_any_loss.compare(*test_any_loss.CASES[case], **options)
    expected = alone.evaluate(batches, return_dict=True, verbose=0)
    assert trainer.evaluate(batches)["a"] == pytest.approx(expected, abs=1e-5)


def test_a_contrastive_objective_has_every_negative_and_one_set_of_masks():
    def trained(**options):
        with options["strategy"].scope():
            model = net(KINDS["dropout"])()
            loss_fn = test_any_loss.contrastive(lambda x: model(x, training=True), dd.whole_batch)
            entry = dd.Objective(loss_fn, trains=model, optimizer=model.optimizer)
        dd.Trainer({"a": entry}, BATCHES, **options).train(3)
        return model.get_weights()

    expected = trained(strategy=tf.distribute.get_strategy())
    assert_close(trained(strategy=strategy_of(2), micro_batch={"a": 2}), expected)


@pytest.mark.parametrize("case", slow_but(test_several_picks.CASES, ()))
def test_several_picks_and_surgery_equal_a_tape(case):
    build, combine = test_several_picks.CASES[case]
    expected, data = build()
    test_several_picks.by_hand(expected, data, combine)
    options = {"combine": combine, "micro_batch": 2}
    trainer, models = test_several_picks.trainer_of(build, strategy_of(2), **options)
    trainer.train(test_several_picks.STEPS)
    assert_close(weights_of(models), weights_of(expected), atol=3e-5)


def test_no_device_sees_more_rows_and_more_parts_trace_nothing(monkeypatch):
    seen = []

    def noting(x):
        tf.numpy_function(lambda rows: seen.append(len(rows)), [x], [])
        return tf.identity(x)

    model = built(strategy_of(2), net(lambda: dd.per_row(Apply(noting))))
    trainer = dd.Trainer({"a": model}, [(X[:8], Y[:8]), (X, Y)], micro_batch=3)
    trainer.train(1)
    graphs, make = [], tf.Graph.__init__
    monkeypatch.setattr(tf.Graph, "__init__", lambda self: (graphs.append(self), make(self))[1])
    trainer.train(2)
    assert sorted(seen[4:]) == [2, 2, 3, 3, 3, 3] and not graphs


@pytest.mark.slow
def test_shards_that_are_read_as_such_are_split_too():
    build, unequal = net(KINDS["dropout"]), [(X[:5], Y[:5]), (X[5:7], Y[5:7])]
    model = built(strategy_of(2), build)
    dd.Trainer({"a": model}, lambda context: unequal, micro_batch=2).train(1)
    assert_close([v.numpy() for v in model.variables], by_keras(build, [(X[:7], Y[:7])])[0])


@pytest.mark.parametrize("kind, layer", [("batch_norm", "batch_norm"), ("rolled_rows", "apply")])
def test_what_cannot_be_split_is_refused_by_its_layer(kind, layer):
    model = built(strategy_of(2), net(KINDS[kind]))
    with pytest.raises(ValueError, match=rf"'a' cannot be split.*{layer}.*dd\.per_row"):
        dd.Trainer({"a": model}, BATCHES, micro_batch=2).train(1)


def test_batch_statistics_declared_per_row_move_once_a_step():
    def inputs():
        return [keras.Input((3,)), dd.per_row(keras.layers.BatchNormalization(momentum=0.5))]

    model = built(strategy_of(2), net(inputs=inputs))
    dd.Trainer({"a": model}, [(X, Y)], micro_batch=3).train(1)
    np.testing.assert_allclose(model.layers[0].moving_mean.numpy(), X.mean(0) / 2, atol=1e-6)


@pytest.mark.parametrize("value, cause", [(0, "micro_batch"), ({"b": 2}, "'b'.*not an entry")])
def test_a_wrong_value_is_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        dd.Trainer({"a": net()()}, BATCHES, micro_batch=value)
