import json
import os
import random
import shutil
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import distdispatch as dd
from tests import toys

X, Y = toys.arrays(rows=40)
SAMPLE = Path(__file__).parents[1] / "samples" / "group-v1"


def build(seed=0, width=4):
    def initial(offset):
        return keras.initializers.GlorotUniform(seed + offset)

    hidden = keras.layers.Dense(
        width, "tanh", kernel_initializer=initial(0), activity_regularizer="l2"
    )
    model = keras.Sequential(
        [keras.Input((3,)), hidden, keras.layers.Dense(1, kernel_initializer=initial(9))]
    )
    model.compile("adam", "mse")
    return model


def pair():
    return dd.ModelGroup({"a": lambda: build(0), "b": lambda: build(1)})


def served(group):
    return [group.predict(name, X).value for name in group.models]


class Gate:
    """A source that stops after its first batch until it is let through."""

    def __init__(self, error=None):
        self.reached, self.opened, self.error = threading.Event(), threading.Event(), error

    def __iter__(self):
        yield X, Y
        self.reached.set()
        assert self.opened.wait(30)
        if self.error:
            raise self.error


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "dataset", "feeder"])
def test_results_equal_training_each_alone(kind):
    targets = {"a": Y, "b": -3 * Y}
    make = {
        "arrays": lambda y: (X, y),
        "dataset": lambda y: toys.dataset((X, y), 16),
        "feeder": lambda y: dd.Feeder(dd.slices((X, y), epochs=1), batch_size=16),
    }[kind]
    options = {"batch_size": 16} if kind == "arrays" else {}
    with pair() as group:
        for _ in range(2):
            group.learn(
                {n: make(y) for n, y in targets.items()},
                epochs=2,
                shuffle=False,
                validation_data=(X, Y),
                **options,
            )
            histories = group.wait()
        for seed, (name, y) in enumerate(targets.items()):
            alone = build(seed)
            expected = alone.fit(
                X, y, 16, 4, verbose=0, shuffle=False, validation_data=(X, Y)
            ).history
            toys.assert_close(group.models[name].get_weights(), alone.get_weights(), 1e-6)
            toys.assert_close([group.predict(name, X).value], [alone(X)], 1e-6)
            assert histories[name] == {
                key: pytest.approx(values[2:], 1e-5) for key, values in expected.items()
            }
        assert group.generation == 2
        assert [m.weights[0].value.device[-5:] for m in group.models.values()] == ["CPU:0", "CPU:1"]


def test_the_old_generation_is_served_and_saved_until_all_models_finish(tmp_path):
    with pair() as group:
        before, gate = served(group), Gate()
        group.learn({"a": gate, "b": [(X, Y)]})
        assert gate.reached.wait(30)
        with pytest.raises(TimeoutError, match="'a'"):
            group.wait(0.2)
        toys.assert_identical(served(group), before)
        assert group.predict("b", X).generation == 0
        group.save_weights(tmp_path)
        for action in (lambda: group.learn((X, Y)), lambda: group.load_weights(tmp_path)):
            with pytest.raises(RuntimeError, match="still training"):
                action()
        gate.opened.set()
        group.wait()
        assert group.predict("b", X).generation == 1 and not np.array_equal(
            served(group)[0], before[0]
        )
    plain = build(5)
    plain.load_weights(tmp_path / "a.weights.h5")
    toys.assert_identical(plain.get_weights(), build(0).get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["error", "nan"])
def test_a_failure_stops_the_others_and_training_goes_on_from_the_served_weights(fault):
    gate = Gate(KeyError("simulator"))
    gate.opened.set()
    with pair() as group, pair() as unbroken:
        before = served(group)
        bad = gate if fault == "error" else [(X, Y * np.nan)]
        group.learn({"a": dd.Feeder(dd.slices((X, Y)), batch_size=8), "b": bad})
        with pytest.raises(KeyError if fault == "error" else FloatingPointError, match="model 'b'"):
            group.wait(30)
        assert group.generation == 0
        toys.assert_identical(served(group), before)
        for one in (group, unbroken):
            one.learn([(X, Y)], epochs=3)
            one.wait()
        toys.assert_identical(served(group), served(unbroken))


class Counted(keras.Model):
    traces = 0

    def __init__(self):
        super().__init__()
        self.blocks = [
            keras.layers.Dense(2),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(1),
        ]
        self.compile("sgd", "mse")

    def call(self, x):
        Counted.traces += 1
        return self.blocks[2](self.blocks[1](self.blocks[0](x)))


def test_subclassed_models_are_built_on_first_use_and_nothing_retraces():
    with dd.ModelGroup({"a": Counted(), "b": Counted}) as group:
        first, counts = group.predict("a", X).value, []
        for rows in (39, 38, 37, 36):
            group.learn((X[:rows], Y[:rows]), batch_size=5)
            group.wait()
            served_now = [group.predict(name, X[:rows]).value for name in "ab"]
            counts.append(Counted.traces)
        assert len(set(counts)) == 1 and not np.allclose(first[:36], served_now[0])
        toys.assert_close(served_now, [model(X[:36]) for model in group.models.values()], 1e-6)


@pytest.mark.slow
def test_readers_see_only_whole_generations_through_random_faults_and_stops():
    rng, seen, done = random.Random(0), [], threading.Event()
    before = set(threading.enumerate())

    def read():
        while not done.wait(0.002):
            seen.extend((name, group.predict(name, X)) for name in "ab")

    with pair() as group:
        truth = {0: served(group)}
        readers = [threading.Thread(target=read) for _ in range(2)]
        for reader in readers:
            reader.start()
        try:
            for _ in range(20):
                faulty = rng.choice(["a", "b", None, None])
                data = {
                    n: [(X, Y)] * rng.randint(1, 5) + [(X[:, :2], Y)] * (n == faulty) for n in "ab"
                }
                group.learn(data)
                if faulty:
                    with pytest.raises((ValueError, tf.errors.OpError), match=f"model '{faulty}'"):
                        group.wait()
                else:
                    group.wait()
                    truth[len(truth)] = [model(X) for model in group.models.values()]
        finally:
            done.set()
            for reader in readers:
                reader.join()
        group.learn((X, Y), epochs=10**6)
    assert set(threading.enumerate()) <= before and group.generation == len(truth) - 1
    assert len({prediction.generation for _, prediction in seen}) > 3
    for name, prediction in seen:
        toys.assert_close(
            [prediction.value], [truth[prediction.generation]["ab".index(name)]], 1e-6
        )


def test_an_error_that_nobody_waited_for_is_raised_on_leaving():
    with pytest.raises(ValueError, match="empty"), pair() as group:
        group.learn({"a": []})
        while group.is_learning:
            pass


def test_a_source_goes_on_where_the_last_generation_left_it():
    taken = []
    source = (taken.append(index) or (X, Y) for index in range(100))
    with pair() as group:
        for _ in range(2):
            group.learn({"a": source}, epochs=2, steps_per_epoch=3)
            group.wait()
        assert len(taken) == group.models["a"].optimizer.iterations == 12
        with pytest.raises(ValueError, match="only once"):
            group.learn(source)


def test_loading_restores_all_or_nothing_or_a_subset(tmp_path):
    with pair() as group, pair() as other:
        group.learn([(X, Y)])
        group.wait()
        group.save_weights(tmp_path / "all")
        fresh = served(other)
        broken = shutil.copytree(tmp_path / "all", tmp_path / "broken")
        build(width=5).save_weights(broken / "b.weights.h5")
        with pytest.raises(ValueError, match="model 'b'"):
            other.load_weights(broken)
        toys.assert_close([model(X) for model in other.models.values()], fresh, 1e-6)
        other.load_weights(broken, ["a"])
        toys.assert_identical(served(other), [served(group)[0], fresh[1]])
        group.save_weights(broken, ["b"])
        other.load_weights(broken)
        assert other.generation == 1
        for one in (group, other):
            one.learn([(X, Y)])
            one.wait()
        toys.assert_identical(served(other), served(group))


@pytest.mark.parametrize("renames", range(4))
def test_a_save_that_is_cut_off_loads_as_one_generation(renames, tmp_path, monkeypatch):
    with pair() as group:
        group.save_weights(tmp_path)
        truth = [served(group)]
        for model in group.models.values():
            model.layers[-1].bias.assign([1.0])
        group.learn([(X, Y)], epochs=0)
        group.wait()
        truth.append(served(group))
        allowed, replace = iter(range(renames)), os.replace
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(os, "replace", lambda *paths: (next(allowed), replace(*paths)))
            group.save_weights(tmp_path)
        group.load_weights(tmp_path)
        assert group.generation == min(renames, 1)
        toys.assert_identical(served(group), truth[group.generation])


def test_names_stay_text_in_the_folder(tmp_path):
    names = ["../up", "A", "a", "é \n[1]" * 40]
    with dd.ModelGroup({name: build(seed) for seed, name in enumerate(names)}) as group:
        group.save_weights(tmp_path / "in")
        group.load_weights(tmp_path / "in")
    assert len({path.name.lower() for path in (tmp_path / "in").glob("*.h5")}) == 4
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_a_folder_of_format_1_loads_and_a_newer_one_is_refused(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "copy")
    with pair() as group:
        group.load_weights(folder)
        plain = build(7)
        plain.load_weights(folder / "b.weights.h5")
        assert group.generation == 3
        toys.assert_close([group.predict("b", X).value], [plain(X)], 1e-6)
        (folder / "group.json").write_text(json.dumps({"format": 2}))
        with pytest.raises(ValueError, match="Upgrade"):
            group.load_weights(folder)


def test_wrong_models_and_names_are_clear_errors():
    with pytest.raises(ValueError, match="'a' is not compiled"):
        dd.ModelGroup({"a": keras.Sequential([keras.layers.Dense(1)])})
    with pytest.raises(ValueError, match="'a' and 'b' share variables"):
        dd.ModelGroup(toys.heads(shared=False))
    with pytest.raises(ValueError, match="scope"):
        dd.ModelGroup({"a": toys.built(toys.strategy_of(2), build)})
    models, metric = {"a": build(), "b": build()}, keras.metrics.MeanAbsoluteError()
    for model in models.values():
        model.compile("sgd", "mse", metrics=[metric])
    with pytest.raises(ValueError, match="share a metric"):
        dd.ModelGroup(models)
    with dd.ModelGroup({"critic": build}) as group:
        for action in (lambda: group.predict("critc", X), lambda: group.learn({"critc": (X, Y)})):
            with pytest.raises(ValueError, match="Did you mean 'critic'"):
                action()


@pytest.mark.parametrize("kind", ["arrays", "feeder"])
def test_sparse_rows_train_and_are_served_as_dense_ones(kind):
    def sparse():
        first = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((3,), sparse=True), first])
        model.compile("sgd", "mse")
        return model

    dense, alone = X * (X > 0), sparse()
    rows = scipy.sparse.csr_matrix(dense)
    fed = dd.Feeder(dd.slices((rows, Y), epochs=1), batch_size=32)
    alone.fit(dense, Y, shuffle=False, verbose=0)
    with dd.ModelGroup({"a": sparse}) as group:
        group.learn((rows, Y) if kind == "arrays" else fed, shuffle=False)
        group.wait()
        for count, form in [(40, scipy.sparse.csr_matrix), (3, scipy.sparse.coo_array)]:
            found = group.predict("a", form(dense[:count])).value
            toys.assert_close([found], [alone(dense[:count])])


class Sentences(keras.utils.PyDataset):
    """Keras looks at the first two batches, which are equally long."""

    LENGTHS = (2, 2, 3, 4, 5, 6)

    def __len__(self):
        return len(self.LENGTHS)

    def __getitem__(self, index):
        x = np.random.default_rng(index).normal(size=(4, self.LENGTHS[index], 3)).astype("f")
        return x, x.sum(-1, keepdims=True)


class Tagger(keras.Model):
    def __init__(self, **options):
        super().__init__()
        self.lengths = []
        self.dense = keras.layers.Dense(1, kernel_initializer="zeros")
        self.compile("sgd", "mse", **options)

    def call(self, x):
        self.lengths.append(x.shape[1])
        return self.dense(x)


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_batches_of_new_lengths_train_and_cause_no_new_trace(steps_per_execution):
    alone = Tagger()
    for index in range(len(Sentences())):
        alone.train_on_batch(*Sentences()[index])
    with dd.ModelGroup({"a": Tagger(steps_per_execution=steps_per_execution)}) as group:
        group.learn(Sentences(), shuffle=False, validation_data=Sentences())
        assert len(group.wait()["a"]["val_loss"]) == 1
        for index in range(len(Sentences())):
            group.predict("a", Sentences()[index][0])
        assert set(group.models["a"].lengths) == {2, None}
        toys.assert_close(group.models["a"].get_weights(), alone.get_weights(), 1e-6)
