"""A LoRA fine-tune survives in the plain model, in another LoRA model and in a merge."""

import keras
import numpy as np
import pytest
from keras import layers

import distdispatch as dd
from tests.weights.nets import KERAS_FORMATS, net, randomized, run_of, saved

X = np.array([[0, 1, 2], [2, 2, 1]], "f")


def build(seed, rank=None, alpha=None):
    ids = keras.Input((3,))
    x = layers.Conv1D(2, 2)(layers.Embedding(3, 2, name="words")(ids))
    attention = layers.MultiHeadAttention(2, 2, name="attention")
    model = keras.Model(ids, layers.Dense(1, use_bias=False)(attention(x, x)))
    for layer in [*model.layers[1:3], attention.query_dense, model.layers[-1]] if rank else []:
        layer.enable_lora(rank, alpha)
    return randomized(model, seed)


def assert_computes_as(found, expected):
    np.testing.assert_allclose(found(X), expected(X), rtol=1e-5)


@pytest.mark.parametrize("kind", KERAS_FORMATS)
def test_adapters_reach_a_plain_model_and_any_lora_model(kind, tmp_path):
    tuned = build(0, rank=2)
    path = saved(tuned, tmp_path / "m", kind)
    for target in (build(1), build(1, rank=2), build(1, rank=1, alpha=3)):
        report = dd.load_into(target, path)
        assert (report.untouched, report.unused) == ([], [])
        assert_computes_as(target, tuned)


def test_a_run_records_its_alpha(tmp_path, caplog):
    tuned = build(0, rank=2, alpha=6)
    run_of(tuned, tmp_path)
    for target in (build(1), build(1, rank=2, alpha=1)):
        dd.load_into(target, tmp_path)
        assert_computes_as(target, tuned)
    assert "lora_alpha" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("output", ["m.npz", "m.safetensors", "m"])
def test_a_merge_keeps_the_alpha_of_the_adapters_that_win(output, tmp_path, caplog):
    first, last = build(0, rank=2, alpha=6), build(1, rank=2, alpha=10)
    sources = [
        dd.Source(saved(first, tmp_path / "first", "h5"), lora_scale=3),
        run_of(last, tmp_path / "run"),
    ]
    for rule, expected in [("first", first), ("last", last)]:
        dd.merge(sources, tmp_path / output, on_conflict=rule, overwrite=True)
        dd.load_into(plain := build(2), tmp_path / output)
        assert_computes_as(plain, expected)
    assert "lora_alpha" not in caplog.text


def test_an_alpha_that_is_not_recorded_is_asked_for(tmp_path, caplog):
    tuned, plain = build(0, rank=2, alpha=6), build(1)
    path = saved(tuned, tmp_path / "m", "npz")
    dd.load_into(plain, dd.Source(path, lora_scale=3))
    assert_computes_as(plain, tuned)
    assert caplog.messages == []
    dd.load_into(plain, path)
    assert ["lora_scale=" in message for message in caplog.messages] == [True]


def test_a_lora_model_can_still_learn_after_plain_weights_are_loaded(tmp_path, caplog):
    plain, adapted = build(0), build(1, rank=2)
    dd.load_into(adapted, saved(plain, tmp_path / "m", "npz"))
    assert "adapters still add to them" in caplog.text
    dd.load_into(adapted, saved(plain, tmp_path / "m"))
    assert_computes_as(adapted, plain)
    assert np.all(adapted.layers[-1].lora_kernel_a.numpy())


def test_adapters_alone_load_into_adapters(tmp_path):
    tuned, by_pattern, by_list = (net("a", seed=seed) for seed in range(3))
    for model in (tuned, by_pattern, by_list):
        model.layers[0].enable_lora(2)
    path = saved(randomized(tuned, 0), tmp_path / "m", "h5")
    dd.load_into(by_pattern, dd.Source(path, include="*lora*"))
    dd.load_into(by_list.layers[0].weights[2:], path)
    for model in (by_pattern, by_list):
        assert list(map(np.array_equal, model.weights, tuned.weights)) == [False, False, True, True]


@pytest.mark.parametrize("rule", ["mean", "task_arithmetic"])
def test_fine_tunes_are_blended_as_kernels_and_not_as_factors(rule, tmp_path):
    base, tuned = net("a"), [net("a", seed=seed) for seed in (1, 2)]
    for seed, model in enumerate(tuned):
        model.layers[0].enable_lora(2)
        randomized(model, seed + 3)
    total = sum(model.layers[0].kernel.numpy() for model in tuned)
    expected = total / 2 if rule == "mean" else total - base.layers[0].kernel.numpy()
    method = rule if rule == "mean" else dd.fusing.task_arithmetic(saved(base, tmp_path / "base"))
    paths = [saved(model, tmp_path / str(i), "h5") for i, model in enumerate(tuned)]
    dd.merge(paths, tmp_path / "out.npz", on_conflict=method)
    dd.load_into(base, tmp_path / "out.npz")
    dd.load_into(tuned[0], paths, on_conflict=method)
    for model in (base, tuned[0]):
        np.testing.assert_allclose(model.layers[0].kernel, expected, atol=1e-6)
