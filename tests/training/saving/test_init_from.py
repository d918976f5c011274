import keras
import pytest

import distdispatch as dd
from tests.toys import assert_identical, heads, strategy_of
from tests.training.runs import run_of


def randomised(models):
    for index, weight in enumerate(w for model in models.values() for w in model.weights):
        weight.assign(keras.random.normal(weight.shape, seed=index))
    return models


def unnamed_heads(names):
    inputs = keras.Input((3,))
    features = keras.layers.Dense(4, name="trunk")(inputs)
    models = {name: keras.Model(inputs, keras.layers.Dense(1)(features)) for name in names}
    for model in models.values():
        model.compile("sgd", "mse")
    return models


def test_old_entries_start_from_a_run_and_a_new_one_keeps_its_head(tmp_path, caplog):
    trainer, old = run_of(tmp_path / "old", lambda: randomised(unnamed_heads("ab")))
    trainer.train(0)
    options = {"init_from": tmp_path / "old", "strategy": strategy_of(2)}
    trainer, new = run_of(tmp_path / "new", lambda: unnamed_heads("cb"), **options)
    assert_identical(new["b"].get_weights(), old["b"].get_weights())
    assert new["c"].get_weights()[-1] == 0 and "of 'c', which keep their" in caplog.text
    assert trainer.step == 0

    _, alone = run_of(None, lambda: unnamed_heads("d"), init_from=tmp_path / "old")
    assert_identical(alone["d"].get_weights()[:2], old["a"].get_weights()[:2])
    assert alone["d"].get_weights()[-1] == 0

    trainer.train(1)
    _, resumed = run_of(tmp_path / "new", lambda: unnamed_heads("cb"), init_from="gone")
    assert_identical(resumed["c"].get_weights(), new["c"].get_weights())


def test_weights_files_go_to_the_entries_that_have_their_layers(tmp_path):
    old = randomised(heads())
    for name, model in old.items():
        model.save_weights(tmp_path / f"{name}.weights.h5")
    _, new = run_of(None, lambda: heads(names="abc"), init_from=sorted(tmp_path.iterdir()))
    for name in old:
        assert_identical(new[name].get_weights(), old[name].get_weights())
    assert new["c"].get_weights()[-1] == 0
    with pytest.raises(ValueError, match=r"Nothing in init_from.*head_a"):
        run_of(
            None,
            lambda: heads(names="c"),
            init_from=dd.Source(tmp_path / "a.weights.h5", include="head_a/*"),
        )
