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
    path = dd.Source(saved(tuned, tmp_path / "m", kind), lora_scale=1)
    for target in (build(1), build(1, rank=2), build(1, rank=1, alpha=3)):
        report = dd.load_into(target, path)
        assert (report.untouched, report.unused) == ([], [])
        assert_computes_as(target, tuned)


def test_a_run_records_its_alpha(tmp_path):
    tuned = build(0, rank=2, alpha=6)
    run_of(tuned, tmp_path)
    for target in (build(1), build(1, rank=2, alpha=1)):
        dd.load_into(target, tmp_path)
        assert_computes_as(target, tuned)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["m.npz", "m.safetensors", "m"])
def test_a_merge_keeps_the_alpha_of_the_adapters_that_win(output, tmp_path):
    first, last = build(0, rank=2, alpha=6), build(1, rank=2, alpha=10)
    sources = [
        dd.Source(saved(first, tmp_path / "first", "h5"), lora_scale=3),
        run_of(last, tmp_path / "run"),
    ]
    for rule, expected in [("first", first), ("last", last)]:
        dd.merge(sources, tmp_path / output, on_conflict=rule, overwrite=True)
        dd.load_into(plain := build(2), tmp_path / output)
        assert_computes_as(plain, expected)


def test_an_alpha_that_is_not_recorded_is_asked_for(tmp_path):
    tuned, plain = build(0, rank=2, alpha=6), build(1)
    path = saved(tuned, tmp_path / "m", "npz")
    with pytest.raises(ValueError, match="lora_scale=alpha / rank"):
        dd.load_into(plain, path)
    dd.load_into(plain, dd.Source(path, lora_scale=3))
    assert_computes_as(plain, tuned)


@pytest.mark.parametrize("kind", ["npz", "weights.h5"])
def test_loaded_kernels_reset_the_targets_adapters_which_can_still_learn(kind, tmp_path):
    plain, adapted = build(0), build(1, rank=2)
    earlier = saved(build(2, rank=2), tmp_path / "earlier", "h5")
    for sources in ([], [earlier]):
        dd.load_into(randomized(adapted, 1), [*sources, saved(plain, tmp_path / "m", kind)])
        assert_computes_as(adapted, plain)
        assert np.all(adapted.layers[-1].lora_kernel_a.numpy())


def test_the_adapter_of_a_quantized_kernel_is_not_dropped(tmp_path):
    tuned, adapted, plain = (net("a", seed=seed) for seed in range(3))
    for model in (tuned, adapted, plain):
        model.quantize("int8")
    for model in (tuned, adapted):
        model.layers[0].enable_lora(2)
    tuned.layers[0].lora_kernel_b.assign(np.ones((2, 3)))
    path = saved(tuned, tmp_path / "m", "npz")
    with pytest.raises(ValueError, match=r"quantized.*rank 2.*exclude="):
        dd.load_into(plain, dd.Source(path, lora_scale=1))
    assert dd.load_into(plain, dd.Source(path, exclude="*lora_*")).untouched == []
    dd.load_into(adapted, path)
    assert_computes_as(adapted, tuned)


def test_factors_without_their_kernels_are_not_averaged(tmp_path):
    paths = [saved(build(seed, rank=2), tmp_path / str(seed), "h5") for seed in range(2)]
    sources = [dd.Source(path, include="*lora*") for path in paths]
    with pytest.raises(ValueError, match="LoRA factor"):
        dd.merge(sources, tmp_path / "out.npz", on_conflict="mean")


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
    paths = [dd.Source(path, lora_scale=1) for path in paths]
    dd.merge(paths, tmp_path / "out.npz", on_conflict=method)
    dd.load_into(base, tmp_path / "out.npz")
    dd.load_into(tuned[0], paths, on_conflict=method)
    for model in (base, tuned[0]):
        np.testing.assert_allclose(model.layers[0].kernel, expected, atol=1e-6)
