"""Variables that an entry's code reads, and that no model holds."""

import functools
import types

import keras
import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.training.saving.captured import captured_variables
from tests.toys import assert_identical, heads, weights_of
from tests.training.runs import X, Y

GLOBALS = {}


def scaled(y, prediction, weight):
    return weight * (y - prediction) ** 2


class Weighted(keras.Loss):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def call(self, y, prediction):
        return scaled(y, prediction, self.weight)


class Experiment:
    def __init__(self, weight):
        self._weight, self.unrelated = weight, tf.Variable(0.0)

    @property
    def weight(self):
        return self._weight

    def loss(self, y, prediction):
        return scaled(y, prediction, self.weight)


def model_with(**options):
    return heads(names="a", **options)["a"]


def in_global(weight):
    GLOBALS["weight"] = weight
    return model_with(loss=lambda y, prediction: scaled(y, prediction, GLOBALS["weight"]))


def in_namespace(weight):
    settings = types.SimpleNamespace(weight=weight, unrelated=tf.Variable(0.0))
    return model_with(loss=lambda y, prediction: scaled(y, prediction, settings.weight))


def in_objective(weight):
    model = model_with()
    return dd.Objective(
        lambda batch: scaled(batch[1], model(batch[0]), weight), trains=model, optimizer="sgd"
    )


WAYS = {
    "loss_weights": lambda w: model_with(loss=["mse"], loss_weights=[w]),
    "closure": lambda w: model_with(loss=lambda y, p: scaled(y, p, w)),
    "default": lambda w: model_with(loss=lambda y, p, w=w: scaled(y, p, w)),
    "partial": lambda w: model_with(loss=functools.partial(scaled, weight=w)),
    "tf.function": lambda w: model_with(loss=tf.function(lambda y, p: scaled(y, p, w))),
    "per_row": lambda w: model_with(loss=dd.per_row(lambda y, p: scaled(y, p, w))),
    "Loss": lambda w: model_with(loss=Weighted(w)),
    "method": lambda w: model_with(loss=Experiment(w).loss),
    "Lambda": lambda w: model_with(middle=lambda: [keras.layers.Lambda(lambda x: x * w)]),
    "global": in_global,
    "namespace": in_namespace,
    "Objective": in_objective,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_variable_is_found_and_no_other(way):
    weight = keras.Variable(0.5, trainable=False)
    found = [variable for _, variable in captured_variables([WAYS[way](weight)])]
    assert {id(v) for v in found if v.name not in ("kernel", "bias")} == {id(weight)}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["loss_weights", "closure"])
def test_an_annealed_weight_resumes_unless_the_program_starts_it_elsewhere(way, tmp_path, caplog):
    def program(directory, until, start=0.5):
        weight = keras.Variable(start, trainable=False)
        models = {"a": WAYS[way](weight)}
        trainer = dd.Trainer(models, [(X, Y)], directory=directory, steps_per_loop=1)
        trainer.train(until, callbacks=[lambda _: weight.assign(weight * 2)])
        return [weight.numpy(), *weights_of(models)]

    program(tmp_path, 2)
    assert_identical(program(tmp_path, 4), program(None, 4))
    assert program(tmp_path, 5, start=0.25)[0] == 0.5 and "not at 0.5" in caplog.text


def test_odd_variables_that_the_code_names_do_not_spoil_the_checkpoint(tmp_path, caplog):
    odd = [tf.Variable([], shape=[None]), tf.Variable(float("nan")), tf.Variable("text")]
    for until in (1, 2):
        models = {"a": model_with(loss=lambda y, p: scaled(y, p, len(odd)))}
        trainer = dd.Trainer(models, [(X, Y)], directory=tmp_path)
        assert trainer.step == until - 1 and trainer.train(until).step == until
    assert not caplog.records


def test_a_variable_that_cannot_be_found_is_refused_once_it_changes(tmp_path):
    weight = tf.Variable(0.5, name="strength")
    settings, name = types.SimpleNamespace(hidden=weight), "hidden"
    models = {"a": model_with(loss=lambda y, p: scaled(y, p, getattr(settings, name)))}
    trainer = dd.Trainer(models, [(X, Y)], directory=tmp_path)
    trainer.train(1)
    weight.assign(1.0)
    with pytest.raises(ValueError, match="'a' uses the variable 'strength:0', which has changed"):
        trainer.train(2)
    assert dd.Trainer(models, [(X, Y)], directory=tmp_path).step == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_a_variable_that_the_step_writes_is_saved_or_refused(tmp_path, devices):
    tf.random.get_global_generator()  # The first call makes it.

    def program(directory, until, is_listed, devices=devices):
        strategy = dd.mirrored_strategy(devices)
        with strategy.scope():
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(1)])
            optimizer = keras.optimizers.SGD(0.1)
            generator = tf.random.Generator.from_seed(0)

        def noisy(batch):
            draw = (generator if is_listed else tf.random.get_global_generator()).normal([])
            return tf.square(model(batch[0]) - draw)

        uses = [generator] * is_listed
        entry = dd.Objective(noisy, trains=model, uses=uses, optimizer=optimizer)
        dd.Trainer({"a": entry}, [(X, Y)], strategy=strategy, directory=directory).train(until)
        return model.get_weights()

    with pytest.raises(ValueError, match=r"'a' uses the variable .*, which has changed"):
        program(tmp_path / "hidden", 2, is_listed=False)
    program(tmp_path / "listed", 2, is_listed=True)
    resumed = program(tmp_path / "listed", 4, is_listed=True)
    assert_identical(resumed, program(None, 4, is_listed=True, devices=1))
