import keras
import numpy as np
import pytest

import distdispatch as dd
from tests.toys import assert_identical, heads, strategy_of
from tests.training.runs import run_of
from tests.weights import peft_files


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
    caplog.set_level("INFO", "distdispatch")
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


def one_entry(name, width=4, use_bias=True, lora=None):
    parts = [
        keras.layers.Dense(width, use_bias=use_bias, name="trunk"),
        keras.layers.Dense(1, name="head"),
    ]
    model = keras.Sequential([keras.Input((3,)), *parts])
    if lora:
        parts[0].enable_lora(*lora)
    model.compile("sgd", "mse")
    return {name: model}


def test_a_run_of_which_no_layer_fits_whole_is_refused(tmp_path):
    run_of(tmp_path, lambda: randomised(one_entry("a")))[0].train(0)
    with pytest.raises(ValueError, match=r"Nothing in init_from.*other shapes"):
        run_of(None, lambda: one_entry("a", width=5), init_from=tmp_path)  # Only a bias would fit.
    with pytest.raises(ValueError, match="no variable for 'trunk/bias'"):
        run_of(None, lambda: one_entry("a", use_bias=False), init_from=tmp_path)


def test_an_entry_computes_what_it_did_under_any_lora_settings(tmp_path):
    trainer, old = run_of(tmp_path, lambda: randomised(one_entry("a", lora=(2, 6))))
    trainer.train(0)
    x = np.ones((1, 3), "f")
    for lora in (None, (2, 6), (2, 1), (1, 1)):
        _, new = run_of(None, lambda lora=lora: one_entry("a", lora=lora), init_from=tmp_path)
        np.testing.assert_allclose(new["a"](x), old["a"](x), rtol=1e-5)


def test_a_peft_adapter_is_folded_into_its_base(tmp_path):
    kernel, (a, b) = peft_files.random(4, 3), peft_files.factors(4, 3)
    base = peft_files.model(tmp_path / "base", {"trunk.weight": kernel})
    sources = [
        dd.Source(base, layout="torch"),
        peft_files.adapter(tmp_path / "a", {"trunk": (a, b)}),
    ]
    _, new = run_of(None, lambda: one_entry("a", use_bias=False), init_from=sources)
    np.testing.assert_allclose(new["a"].weights[0], (kernel + 2 * b @ a).T, atol=1e-5)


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
