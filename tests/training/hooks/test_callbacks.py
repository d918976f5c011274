import io
import logging
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.training.loops import graph
from distdispatch.training.reporting import progress
from tests.toys import built, dataset, heads
from tests.training.runs import X, Y, logged, one_head, run_of


class Losses(dd.Callback):
    every = 3

    def __init__(self):
        self.seen = []

    def __call__(self, report):
        self.seen.append([report.step, np.float64(report.metrics["a"]["loss"])])

    def get_state(self):
        return self.seen

    def set_state(self, state):
        self.seen = state


def test_a_callback_sees_the_same_whether_or_not_the_run_is_stopped(tmp_path):
    each = []
    run_of(None, one_head, steps_per_loop=1)[0].train(12, callbacks=[each.append])
    losses = np.array([report.metrics["a"]["loss"] for report in each])
    for until in (4, 6, 12):
        callback, loops = Losses(), []
        trainer, _ = run_of(tmp_path, one_head, steps_per_loop=10)
        trainer.train(until, callbacks=[callback, loops.append])
    steps, means = zip(*callback.seen, strict=True)
    assert steps == (3, 6, 9, 12) and callback.trainer is trainer
    assert means == pytest.approx(losses.reshape(4, 3).mean(1))
    assert [report.step for report in loops] == [10, 12]
    assert loops[0].metrics["a"]["loss"] == pytest.approx(losses[6:10].mean())


def test_a_window_that_is_cut_weighs_its_parts_by_their_examples():
    def report_of(steps_per_loop):
        class Noting(dd.Callback):
            __call__ = staticmethod(reports.append)

        trainer = dd.Trainer(one_head(), dataset(), steps_per_loop=steps_per_loop)
        trainer.train(3, callbacks=[Noting(every=3)])
        return reports.pop()

    reports = []
    cut, whole = report_of(2), report_of(3)  # The batches have 5, 5 and 1 rows.
    assert cut.metrics["a"] == pytest.approx(whole.metrics["a"])
    assert cut.gradient_norms == pytest.approx(whole.gradient_norms)


@pytest.mark.slow
def test_a_callbacks_auc_is_that_of_all_its_steps_whatever_cuts_them(mode, tmp_path):
    def classifier():
        metrics = [keras.metrics.AUC(from_logits=True, name="auc")]
        return heads(lambda: keras.optimizers.SGD(0.0), names="a", metrics=metrics)

    class Noting(dd.Callback):
        def __call__(self, report):
            seen.append(report.metrics["a"]["auc"])

    labels, seen = np.float32(Y > 0), []
    for until in (1, 4):
        models = built(mode["strategy"], classifier)
        data = dataset((X, labels), 3)
        trainer = dd.Trainer(models, data, steps_per_loop=3, directory=tmp_path, **mode)
        trainer.train(until, callbacks=[Noting(every=4)])
    expected = keras.metrics.AUC(from_logits=True)(labels, classifier()["a"](X))
    assert seen == pytest.approx([float(expected)])


def test_a_second_phase_does_not_get_the_state_of_the_first_phases_callback(tmp_path):
    def program(until):
        trainer, _ = run_of(tmp_path, one_head)
        for end in (6, 12):
            trainer.train(min(end, until), callbacks=[callback := Losses()])
            if until <= end:
                return [step for step, _ in callback.seen]

    assert [program(until) for until in (6, 10, 12)] == [[3, 6], [9], [9, 12]]


def test_a_callback_that_an_error_kept_from_its_step_is_called_after_the_resume(tmp_path):
    with pytest.raises(SystemExit):
        run_of(tmp_path, one_head, steps_per_loop=3)[0].train(9, callbacks=[sys.exit, Losses()])
    trainer, callback = run_of(tmp_path, one_head)[0], Losses()
    assert trainer.step == 3
    trainer.train(6, callbacks=[callback])
    assert [step for step, _ in callback.seen] == [3, 6]


def test_wrong_callbacks_fail_before_the_first_step():
    trainer, unsavable = run_of()[0], Losses()
    unsavable.seen = object()
    for callback, message in [
        (3, "got 3"),
        (unsavable, "Losses is not JSON"),
        (dd.Callback(0), "every"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            trainer.train(5, callbacks=[callback])
    assert trainer.step == 0


def test_a_closed_pipe_ends_the_run_with_its_checkpoint(tmp_path, monkeypatch):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    trainer, callback = run_of(tmp_path, one_head, steps_per_loop=3)[0], Losses()
    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys, "stderr", Closed())
        trainer.train(9, callbacks=[callback], progress=True)
    assert run_of(tmp_path, one_head)[0].step == 3 and len(callback.seen) == 1


def test_epochs_count_batches_and_show_a_small_task_being_repeated(tmp_path):
    data = {"a": dataset((X, Y), 2), "b": [(X, Y)] * 2}
    trainer = dd.Trainer(heads(), data, policy=dd.policies.cycle(), directory=tmp_path)
    report = trainer.train(epochs=1.5)
    assert (report.step, report.epochs) == (12, {"a": 1.0, "b": 3.0})
    assert report.learning_rates == pytest.approx({"a": 0.01, "b": 0.01})
    assert logged(tmp_path)[-1]["epochs"] == report.epochs
    with pytest.raises(TypeError, match="either until_step or epochs"):
        trainer.train(3, epochs=1)


@pytest.mark.parametrize(
    "source, message",
    [(dataset().repeat(), "never ends"), (dataset().filter(lambda *_: True), "how many batches")],
)
def test_a_source_without_a_length_has_no_epochs(source, message):
    trainer = dd.Trainer(heads(), source)
    with pytest.raises(ValueError, match=message):
        trainer.train(epochs=1)
    assert trainer.train(0).epochs == {}


def test_the_report_has_the_rate_of_a_schedule_and_of_each_part():
    def parts():
        slow = keras.optimizers.SGD(keras.optimizers.schedules.PolynomialDecay(0.5, 4), name="slow")
        fast = keras.optimizers.SGD(0.25, name="fast")
        return keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(fast, {"trunk.*": slow})
        )

    report = dd.Trainer(heads(parts, names="a"), dataset()).train(0)
    assert report.learning_rates == {"a": {"slow": 0.5, "fast": 0.25}}


def test_the_bar_moves_with_each_step_and_names_an_entry_that_is_traced(monkeypatch, caplog):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    updates, update = [], progress.bars.Progress.update
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(
        progress.bars.Progress, "update", lambda *a, **k: (updates.append(k), update(*a, **k))
    )
    trainer, _ = run_of()
    trainer.train(4)
    assert {fields.get("completed") for fields in updates} >= {1, 2, 3, 4}
    assert {fields.get("description") for fields in updates} >= {"tracing 'a'", "tracing 'b'"}
    with caplog.at_level(logging.INFO, "distdispatch"):
        trainer.evaluate({"b": tf.data.Dataset.from_tensors((X, Y))})
    assert "tracing 'b'" in caplog.text


def test_slow_steps_are_shown_one_by_one_under_the_graph_engine(monkeypatch):
    models, seen = one_head(), []
    monkeypatch.setattr(graph, "_SECONDS_PER_CALL", 0)
    monkeypatch.setattr(
        progress.Progress,
        "show_step",
        lambda _, step: seen.append((step, models["a"].optimizer.iterations.numpy())),
    )
    dd.Trainer(models, dataset(), engine="graph").train(3)
    assert seen == [(1, 1), (2, 2), (3, 3)]


def test_the_log_has_the_norm_of_each_entrys_gradient(mode, tmp_path):
    models = built(mode["strategy"], heads, lambda: keras.optimizers.SGD(0.0))
    expected = {}
    for name, model in heads().items():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        expected[name] = float(tf.linalg.global_norm(tape.gradient(loss, model.trainable_weights)))
    options = {"policy": dd.policies.cycle(), "directory": tmp_path}
    dd.Trainer(models, tf.data.Dataset.from_tensors((X, Y)), **options, **mode).train(4)
    assert logged(tmp_path)[-1]["gradient_norms"] == pytest.approx(expected, rel=1e-4)
