"""PEFT's adapters are folded into their base, or refused. NumPy gives the expected values."""

import keras
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import distdispatch as dd
from tests.weights.peft_files import adapter, factors, model, random

P, Q, HEAD = random(4, 4), random(4, 4), random(3, 4)
(A, B), (C, D) = factors(4, 4), factors(4, 4)


@pytest.fixture
def base(tmp_path):
    return model(tmp_path / "base", {"p.weight": P, "q.weight": Q})


def dense(**units):
    parts = [layers.Dense(count, use_bias=False, name=name) for name, count in units.items()]
    return keras.Sequential([keras.Input((4,)), *parts])


def merged(folder, sources, **options):
    dd.merge(sources, folder / "out.safetensors", overwrite=True, **options)
    with dd.open_weights(folder / "out.safetensors") as file:
        return dict(file)


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5, err_msg=name)


def kernels(target):
    return {layer.name: layer.kernel.numpy().T for layer in target.layers}


@pytest.mark.parametrize("rule", ["last", "first", "error", "mean"])
@pytest.mark.parametrize("step", [1, -1])
def test_an_adapter_replaces_its_base_in_any_order_and_under_any_rule(base, rule, step, tmp_path):
    tuned = adapter(tmp_path / "a", {"p": (A, B)}, {"head.weight": HEAD})
    expected = {"p": P + 2 * B @ A, "q": Q, "head": HEAD}
    found = merged(tmp_path, [base, tuned][::step], on_conflict=rule)
    assert_close(found, {f"{name}.weight": array for name, array in expected.items()})
    target, sources = dense(p=4, q=4, head=3), [dd.Source(base, layout="torch"), tuned][::step]
    report = dd.load_into(target, sources, on_conflict=rule)
    assert_close(kernels(target), expected)
    assert report.origin["p/kernel"] == str(tuned) and report.unused == report.overridden == []


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 3), st.booleans(), st.booleans())
def test_the_scale_and_the_order_come_from_the_config(
    tmp_path_factory, outputs, inputs, rank, use_rslora, fan_in_fan_out
):
    folder, (a, b) = tmp_path_factory.mktemp("m"), factors(outputs, inputs, rank)
    kernel = random(inputs, outputs) if fan_in_fan_out else random(outputs, inputs)
    names = ["layer.fc", "layer.myfc"]
    config = {"use_rslora": use_rslora, "fan_in_fan_out": fan_in_fan_out}
    sources = [
        model(folder / "base", {f"{name}.weight": kernel for name in names}),
        adapter(folder / "a", dict.fromkeys(names, (a, b)), alpha_pattern={"fc": 3}, **config),
    ]
    product = ((b @ a).T if fan_in_fan_out else b @ a) / (rank**0.5 if use_rslora else rank)
    expected = {"layer.fc.weight": kernel + 3 * product, "layer.myfc.weight": kernel + 4 * product}
    assert_close(merged(folder, sources), expected)


def test_a_large_bfloat16_kernel_keeps_its_dtype(tmp_path):
    kernel, (a, b) = random(600, 600).astype(ml_dtypes.bfloat16), factors(600, 600)
    sources = [
        model(tmp_path / "base", {"p.weight": kernel}),
        adapter(tmp_path / "a", {"p": (a, b)}),
    ]
    found = merged(tmp_path, sources)["p.weight"]
    assert found.dtype == kernel.dtype
    np.testing.assert_allclose(found.astype("f"), kernel.astype("f") + 2 * b @ a, 2**-8, 1e-5)


@pytest.mark.parametrize("in_base, in_adapter", [("bert.", ""), ("", "transformer.")])
def test_either_side_may_have_the_name_of_a_model_with_a_head(in_base, in_adapter, tmp_path):
    sources = [
        model(tmp_path / "base", {f"{in_base}p.weight": P, f"{in_base}p.bias": P[0]}),
        adapter(
            tmp_path / "a", {f"{in_adapter}p": (A, B)}, {f"{in_adapter}p.base_layer.bias": Q[0]}
        ),
    ]
    expected = {f"{in_base}p.weight": P + 2 * B @ A, f"{in_base}p.bias": Q[0]}
    assert_close(merged(tmp_path, sources), expected)


@pytest.mark.parametrize("is_given_to_both", [False, True])
def test_the_options_of_the_base_apply_once_to_the_result(base, is_given_to_both, tmp_path):
    options = {"rename": lambda name: f"my_{name}", "transform": lambda name, array: 3 * array}
    tuned = adapter(tmp_path / "a", {"p": (A, B)}, {"head.weight": HEAD})
    sources = [
        dd.Source(base, layout="torch", exclude="q", **options),
        dd.Source(tuned, **options) if is_given_to_both else tuned,
    ]
    dd.load_into(target := dense(my_p=4, my_head=3), sources)
    assert_close(kernels(target), {"my_p": 3 * (P + 2 * B @ A), "my_head": 3 * HEAD})


def test_blends_work_on_the_products(base, tmp_path):
    one = adapter(tmp_path / "one", {"p": (A, B), "q": (C, D)})
    other = adapter(tmp_path / "other", {"p": (C, D)})
    first, second = 2 * B @ A, 2 * D @ C
    mean = {"p.weight": P + (first + second) / 2, "q.weight": Q + second / 2}
    assert_close(merged(tmp_path, [base, one, other], on_conflict="mean"), mean)
    half = {"p.weight": P + second / 2, "q.weight": Q}
    assert_close(merged(tmp_path, [base, other, base], on_conflict="mean"), half)
    total = {"p.weight": P + first + second, "q.weight": Q + second}
    assert_close(merged(tmp_path, [one, other], on_conflict=dd.fusing.task_arithmetic(base)), total)
    whole = [
        model(tmp_path / "whole_one", {"p.weight": P + first, "q.weight": Q + second}),
        model(tmp_path / "whole_other", {"p.weight": P + second, "q.weight": Q}),
    ]
    for method in (dd.fusing.ties(base, density=0.5), dd.fusing.slerp(0.3)):
        expected = merged(tmp_path, whole, on_conflict=method)
        assert_close(merged(tmp_path, [base, one, other], on_conflict=method), expected)
    method = dd.fusing.task_arithmetic(dd.Source(base, layout="torch"))
    dd.load_into(target := dense(p=4, q=4), [one, other], on_conflict=method)
    assert_close(kernels(target), {name[0]: array for name, array in total.items()})


def test_heads_of_one_name_are_renamed_apart(base, tmp_path):
    one = adapter(tmp_path / "one", {"p": (A, B)}, {"head.weight": HEAD})
    other = adapter(tmp_path / "other", {"p": (C, D)}, {"head.weight": -HEAD})
    method = dd.fusing.ties(dd.Source(base, layout="torch"), density=0.5)
    with pytest.raises(ValueError, match=r"'head/weight', which the base.*rename"):
        merged(tmp_path, [one, other], on_conflict=method)
    found = merged(tmp_path, [one, dd.Source(other, rename={"head": "tags"})], on_conflict=method)
    np.testing.assert_array_equal([found["head/weight"], found["tags/weight"]], [HEAD, -HEAD])


def test_without_a_base_it_needs_the_targets_own_adapters(tmp_path):
    tuned, target = adapter(tmp_path / "a", {"p": (A, B), "q": (C, D)}), dense(p=4, q=4)
    before = kernels(target)
    with pytest.raises(ValueError, match="no source is its base"):
        merged(tmp_path, tuned)
    for layer in target.layers:
        with pytest.raises(ValueError, match="No source is its base"):
            dd.load_into(target, tuned)
        layer.enable_lora(2, lora_alpha=1)
    with pytest.raises(ValueError, match="no source is its base"):
        dd.load_into(target, [tuned, tuned], on_conflict="mean")
    dd.load_into(target, tuned)
    assert_close(kernels(target), {"p": before["p"] + 2 * B @ A, "q": before["q"] + 2 * D @ C})


@pytest.mark.parametrize(
    "config, message",
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"lora_alpha": "high"}, "lora_scale"),
        ({"alpha_pattern": {"(": 1}}, r"adapter_config\.json"),
    ],
)
def test_other_kinds_are_refused_by_name(base, config, message, tmp_path):
    tuned = adapter(tmp_path / "a", {"p": (A, B)}, **config)
    with pytest.raises(ValueError, match=message):
        merged(tmp_path, [base, tuned])
    assert len(dd.open_weights(tuned)) == 2


@pytest.mark.parametrize(
    "tensors, options, message",
    [
        ({"p.weight": P}, {}, "the base has no 'q.weight'"),
        ({"p.weight": P, "q.weight": HEAD}, {}, r"shape \(3, 4\)"),
        ({"p.weight": P, "q.weight": Q.astype("int8")}, {}, "quantized"),
        ({"p.weight": P, "q.weight": Q}, {"exclude": "q.lora_A*"}, "needs two matrices"),
        ({"p.weight": P, "q.weight": Q}, {"prefix": "a/"}, "list the base before each"),
    ],
)
def test_a_base_that_does_not_fit_is_refused(tensors, options, message, tmp_path):
    tuned = dd.Source(adapter(tmp_path / "a", {"p": (A, B), "q": (C, D)}), **options)
    with pytest.raises(ValueError, match=message):
        merged(tmp_path, [model(tmp_path / "base", tensors), tuned])


def test_an_adapter_is_never_left_out_in_silence(base, tmp_path):
    tuned = adapter(tmp_path / "a", {"p": (A, B)})
    with pytest.raises(ValueError, match=r"Nothing in .*a matches"):
        dd.load_into(dense(q=4), [dd.Source(base, layout="torch"), tuned])
    parts = [dd.Source(base, include=f"{name}.*") for name in "pq"]
    with pytest.raises(ValueError, match="after each"):
        merged(tmp_path, [*parts, tuned])
    expected = {"p.weight": P + 2 * B @ A, "q.weight": Q}
    assert_close(merged(tmp_path, [parts[0], tuned, parts[1], tuned]), expected)
    (tuned / "adapter_config.json").unlink()
    with pytest.raises(ValueError, match=r"no adapter_config\.json"):
        merged(tmp_path, [base, tuned])
    assert_close(merged(tmp_path, [base, dd.Source(tuned, lora_scale=2)]), expected)
    (tuned / "adapter_model.safetensors").rename(base / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"'adapter_model\.safetensors', 'model\.safetensors'"):
        dd.open_weights(base)
