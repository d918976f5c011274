"""Programs that change their models, and are started again from the top."""

import tempfile

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import stateful, strategies

import distdispatch as dd
from distdispatch import run_format
from tests.toys import assert_identical, built, heads, state_of, strategy_of, weights_of
from tests.training.runs import HELD_OUT, one_head, run_of, shuffled


def trunk_of(models):
    return models["a"].get_layer("trunk")


def frozen_heads():
    models = heads("adam", middle=lambda: [keras.layers.Dropout(0.2)])
    trunk_of(models).trainable = False
    return models


def compile_again(models, rate=1e-2, names=None):
    with models["a"].distribute_strategy.scope():
        optimizer = keras.optimizers.Adam(rate)
        for name in names or models:
            models[name].compile(optimizer, "mse")


def unfreeze(models):
    trunk_of(models).trainable = True
    compile_again(models)


def add_lora(models):
    trunk_of(models).trainable = True
    with models["a"].distribute_strategy.scope():
        trunk_of(models).enable_lora(2)
    compile_again(models)


def scale_rate(models):
    models["a"].optimizer.learning_rate = models["a"].optimizer.learning_rate.numpy() * 3


def unfreeze_only(models):
    trunk_of(models).trainable = True


def compile_one(models):
    compile_again(models, names="a")


def two_phases(directory, change, until=12, **options):
    trainer, models = run_of(directory, frozen_heads, **options)
    trainer.train(min(until, 6))
    if until > 6:
        change(models)
        trainer.train(until)
    return models


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        add_lora,
        *(
            pytest.param(change, marks=pytest.mark.slow)
            for change in (unfreeze, unfreeze_only, compile_again, compile_one, scale_rate)
        ),
    ],
)
def test_two_phases_stopped_in_either_or_between_equal_an_unbroken_run(change, tmp_path, caplog):
    options = {"strategy": strategy_of(2)}
    for until in (3, 6, 9, 12):
        models = two_phases(tmp_path, change, until, **options)
    assert_identical(state_of(models), state_of(two_phases(None, change, **options)))
    assert "afresh" not in caplog.text and "unfrozen" not in caplog.text


@pytest.mark.slow
def test_a_callback_that_unfreezes_repeats_that_in_set_state_or_is_refused(tmp_path, caplog):
    class Unfreeze(dd.Callback):
        every, is_done = 4, False

        def __call__(self, report):
            self.set_state(True)

        def get_state(self):
            return self.is_done

        def set_state(self, is_done):
            if is_done and not self.is_done:
                unfreeze(self.models)
            self.is_done = is_done

    def program(directory, until):
        callback = Unfreeze()
        trainer, callback.models = run_of(directory, frozen_heads)
        trainer.train(until, callbacks=[callback])
        return state_of(callback.models)

    program(tmp_path, 4)
    program(tmp_path, 5)
    with pytest.raises(ValueError, match="'a' had been compiled again by step 5"):
        run_of(tmp_path, frozen_heads)[0].train(7)
    assert_identical(program(tmp_path, 7), program(None, 7))
    assert "afresh" not in caplog.text


@pytest.mark.slow
def test_restoring_the_best_between_phases_is_not_repeated_in_the_second(tmp_path):
    def program(directory, until):
        validation = dd.Validation(HELD_OUT, every=2, mode="max")
        trainer, models = run_of(directory, one_head, validation=validation)
        trainer.train(5)
        trainer.restore_best()
        trainer.train(until)
        return weights_of(models)

    program(tmp_path, 5)
    program(tmp_path, 7)
    expected = program(None, 9)
    for _ in range(2):  # The second run finds it finished.
        assert_identical(program(tmp_path, 9), expected)


@pytest.mark.slow
def test_lora_that_a_restarted_program_enables_is_restored_before_an_evaluation(tmp_path):
    def evaluation(trains_on):
        trainer, models = run_of(tmp_path, frozen_heads)
        trainer.train(2)
        add_lora(models)
        if trains_on:
            trainer.train(4)
        return trainer.evaluate(HELD_OUT)

    assert evaluation(trains_on=True) == evaluation(trains_on=False)


@pytest.mark.slow
def test_a_new_rate_is_used_and_told_and_a_callbacks_rate_is_kept(tmp_path, caplog):
    def run(rate, until, halves=False):
        def halve(_):
            models["a"].optimizer.learning_rate = rate / 2

        caplog.clear()
        trainer, models = run_of(tmp_path, lambda: one_head(rate))
        return trainer.train(until, callbacks=[halve] * halves).learning_rates["a"]

    assert run(0.5, 1, halves=True) == run(0.5, 2) == 0.25 and "rate" not in caplog.text
    assert run(0.125, 3) == 0.125
    assert "rate of 'a' is now 0.125, as the program says; the checkpoint had 0.25" in caplog.text
    assert run(0.5, 4) == 0.5
    assert run(keras.optimizers.schedules.PiecewiseConstantDecay([3], [1.0, 0.25]), 5) == 0.25


def test_another_optimizer_starts_afresh_on_the_saved_weights(tmp_path, caplog):
    trainer, expected = run_of(tmp_path, one_head)
    trainer.train(2)
    trainer, models = run_of(tmp_path, lambda: heads("adam", names="a"))
    assert_identical(weights_of(models), weights_of(expected))
    trainer.train(3)
    assert models["a"].optimizer.iterations.numpy() == 1 and "starts afresh" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind, steps", [("Lamb", 1), ("AdamW", 3)])
def test_only_an_optimizer_with_the_same_rule_takes_over_the_slots(kind, steps, tmp_path):
    run_of(tmp_path, lambda: heads("adam", names="a"))[0].train(2)
    trainer, models = run_of(tmp_path, lambda: heads(getattr(keras.optimizers, kind), names="a"))
    trainer.train(3)
    assert models["a"].optimizer.iterations.numpy() == steps


@pytest.mark.slow
def test_an_optimizer_that_a_later_phase_takes_up_again_has_its_state_and_rate(tmp_path):
    def halve(_):
        models["a"].optimizer.learning_rate = models["a"].optimizer.learning_rate.numpy() / 2

    def program(directory, last):
        nonlocal models
        trainer, models = run_of(directory, lambda: heads("adam", names="a"))
        first = models["a"].optimizer
        for until, optimizer in [(2, first), (5, keras.optimizers.Adam(0.1)), (8, first)]:
            if until > 2:
                models["a"].compile(optimizer, "mse")
            trainer.train(min(until, last), callbacks=[halve] * (until == 2 <= last))
            if last <= until:
                return state_of(models)

    models = None
    with strategy_of(1).scope():
        for last in (2, 4, 5, 6, 8):
            resumed = program(tmp_path, last)
        assert_identical(resumed, program(None, 8))


@pytest.mark.slow
def test_an_optimizer_that_the_program_has_dropped_is_not_saved(tmp_path):
    trainer, models = run_of(tmp_path, lambda: heads("adam", names="a"))
    trainer.train(1)
    compile_again(models)
    trainer.train(2)
    records = run_format.Checkpoint(run_format.list_checkpoints(tmp_path)[0]).manifest["variables"]
    assert sum(record["name"].endswith("/iteration") for record in records) == 1


@pytest.mark.slow
def test_weights_loaded_after_making_the_trainer_count_once(tmp_path):
    def program(directory, until):
        trainer, models = run_of(directory, one_head)
        models["a"].set_weights([np.full_like(w, 0.1) for w in models["a"].get_weights()])
        trainer.train(until)
        return weights_of(models)

    program(tmp_path, 2)
    expected = program(None, 4)
    for until in (4, 4, 3):  # The later ones take no step.
        assert_identical(program(tmp_path, until), expected)


@pytest.mark.slow
def test_a_resumed_trainer_can_go_on_from_the_best_at_once(tmp_path):
    def trainer_of(directory):
        validation = dd.Validation(HELD_OUT, every=2, mode="max")
        return run_of(directory, one_head, validation=validation)

    trainer_of(tmp_path)[0].train(5)
    (resumed, models), (unbroken, expected) = trainer_of(tmp_path), trainer_of(None)
    unbroken.train(5)
    for trainer in (resumed, unbroken):
        trainer.restore_best()
        trainer.train(7)
    assert_identical(weights_of(models), weights_of(expected))


def test_variables_are_found_by_what_they_are_and_not_by_their_place(tmp_path):
    def build(order):
        inputs = keras.Input((3,))
        outputs = [keras.layers.Dense(1, name=name)(inputs) for name in order]
        model = keras.Model(inputs, keras.layers.Add()(outputs))
        model.compile("sgd", "mse")
        return {"a": model}

    trainer, saved = run_of(tmp_path, lambda: build(["left", "right"]))
    trainer.train(0)
    _, models = run_of(tmp_path, lambda: build(["right", "left"]))
    for name in ("left", "right"):
        np.testing.assert_array_equal(*(m["a"].get_layer(name).kernel for m in (models, saved)))


class Programs(stateful.RuleBasedStateMachine):
    """One run does each action once. The other also evaluates, and restarts its program."""

    def __init__(self):
        super().__init__()
        self.folder, self.program, self.step = tempfile.TemporaryDirectory(), [], 0
        self.plain, self.disturbed = self.start(None), self.start(self.folder.name)

    def start(self, directory):
        models = built(strategy_of(1), frozen_heads)
        options = {"policy": dd.policies.cycle(), "checkpoint_every": 2}
        self.data = shuffled()
        return dd.Trainer(models, self.data, directory=directory, **options), models

    def do(self, action):
        self.program.append(action)
        action(*self.plain)
        action(*self.disturbed)

    @stateful.rule(steps=strategies.integers(1, 3), restart_after=strategies.integers(0, 2))
    def train(self, steps, restart_after):
        if 0 < restart_after < steps:
            self.disturbed[0].train(self.step + restart_after)
            self.restart()
        until = self.step = self.step + steps
        self.do(lambda trainer, _: trainer.train(until))

    @stateful.rule(is_frozen=strategies.booleans())
    def freeze(self, is_frozen):
        self.do(lambda _, models: setattr(trunk_of(models), "trainable", not is_frozen))

    @stateful.rule(
        rate=strategies.sampled_from([1e-3, 1e-1]), names=strategies.sampled_from(["ab", "a", "b"])
    )
    def compile(self, rate, names):
        self.do(lambda _, models: compile_again(models, rate, names))

    @stateful.precondition(lambda self: self.step)
    @stateful.rule()
    def shrink_weights(self):
        self.do(lambda _, models: trunk_of(models).kernel.assign(trunk_of(models).kernel * 0.5))

    @stateful.rule()
    def scale_rate(self):
        self.do(lambda _, models: scale_rate(models))

    @stateful.rule()
    def evaluate(self):
        self.disturbed[0].evaluate(self.data)

    @stateful.rule()
    def restart(self):
        self.disturbed = self.start(self.folder.name)
        for action in self.program:
            action(*self.disturbed)

    def teardown(self):
        with self.folder:
            self.train(1, 0)
            assert_identical(state_of(self.disturbed[1]), state_of(self.plain[1]))


@pytest.mark.slow
def test_any_program_ends_the_same_without_its_evaluations_and_restarts():
    settings = hypothesis.settings(
        max_examples=40,
        stateful_step_count=10,
        derandomize=True,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(Programs, settings=settings)


class Switch(dd.Callback):
    """Compiles entry "a" with `optimizer_of(turn)` every two steps."""

    every, turn = 2, 0

    def __init__(self, models, optimizer_of):
        self.models, self.optimizer_of = models, optimizer_of

    def __call__(self, report):
        self.set_state(self.turn + 1)

    def get_state(self):
        return self.turn

    def set_state(self, turn):
        self.turn = turn
        with strategy_of(1).scope():
            self.models["a"].compile(self.optimizer_of(turn), "mse")


@pytest.mark.slow
def test_a_callback_that_would_switch_back_is_refused_and_calls_of_train_go_on(tmp_path):
    def start(directory):
        trainer, models = run_of(directory, lambda: heads("adam", names="a"))
        both = models["a"].optimizer, built(strategy_of(1), keras.optimizers.Adam, 0.1)
        return trainer, Switch(models, lambda turn: both[turn % 2])

    trainer, unbroken = start(None)
    trainer.train(7, callbacks=[unbroken])
    trainer, switch = start(tmp_path)
    trainer.train(5, callbacks=[switch])
    trainer, switch = start(tmp_path)
    with pytest.raises(ValueError, match="optimizer that 'a' used earlier"):
        trainer.train(7, callbacks=[switch])
    trainer, switch = start(tmp_path)
    for turn, until in enumerate([2, 4, 6, 7]):
        switch.set_state(turn)
        trainer.train(until)
    assert_identical(state_of(switch.models), state_of(unbroken.models))


@pytest.mark.slow
def test_a_callback_that_drops_each_optimizer_for_a_new_one_resumes(tmp_path):
    def program(directory, until):
        trainer, models = run_of(directory, lambda: heads("adam", names="a"))
        switch = Switch(models, lambda turn: keras.optimizers.Adam(0.1 / (turn + 1)))
        trainer.train(until, callbacks=[switch, keras.callbacks.TerminateOnNaN()])
        return state_of(models)

    for until in (4, 5):
        program(tmp_path, until)
    assert_identical(program(tmp_path, 7), program(None, 7))
