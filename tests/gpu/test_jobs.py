"""Whole jobs on GPUs: the flagfiles, the recipes, the ModelGroup and weights files."""

import keras
import numpy as np
import pytest

import distdispatch as dd
from distdispatch.recipes import BUILT_IN
from tests.gpu.cases import command_on_null_gpus, counted, engines, on_null_gpus
from tests.processes import ROOT
from tests.toys import arrays, built, dataset, heads

slow = pytest.mark.slow


def run_flagfile(gpus, name, folder, *flags):
    flagfile = f"--flagfile={ROOT / 'launch' / name}"
    return command_on_null_gpus(gpus, "run", flagfile, f"--run_dir={folder}", *flags, seconds=400)


def assert_all_were_used(gpus, report, counts):
    assert report["devices"] == [f"GPU:{index}" for index in range(gpus)]
    assert counts.launches[:gpus].min() >= report["step"]


@pytest.mark.slow
def test_the_job_of_make_run_trains_and_evaluates_on_every_gpu(tmp_path):
    report, counts = run_flagfile(2, "digits.flags", tmp_path, "--steps=12")
    assert_all_were_used(2, report, counts)
    assert report["step"] == 12 and len(report["eval"]) == 3


@slow
@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_the_job_of_make_run_finishes(gpus, tmp_path):
    report, counts = run_flagfile(gpus, "digits.flags", tmp_path)
    assert_all_were_used(gpus, report, counts)
    assert report["step"] == 2000 and len(report["eval"]) == 3


@slow
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("launch/*.flags")))
def test_a_flagfile_uses_every_gpu(name, tmp_path):
    assert_all_were_used(3, *run_flagfile(3, name, tmp_path, "--steps=6"))


@slow
@engines
@pytest.mark.parametrize("recipe", [name for name in BUILT_IN if name != "text"])
def test_a_recipe_runs_on_the_gpus_that_it_is_given(recipe, engine, tmp_path):
    flags = ["--devices=GPU:2,GPU:3", "--steps=6", f"--engine={engine}", f"--run_dir={tmp_path}"]
    report, counts = command_on_null_gpus(4, "run", recipe, *flags, seconds=400)
    assert report["step"] == 6 and counts.launches[2:4].all()
    assert not counts.allocations[:2].any()


@slow
def test_a_run_resumes_on_other_gpus_with_deterministic_kernels(tmp_path):
    flags = ["--deterministic", "--checkpoint_every=5"]
    run_flagfile(2, "digits.flags", tmp_path, "--steps=10", *flags)
    report, _ = run_flagfile(1, "digits.flags", tmp_path, "--steps=12", "--split_gpus=2", *flags)
    assert (report["step"], sum(report["counts"].values()), len(report["devices"])) == (12, 12, 2)


def filled(models):
    """Gives the weights values, which the GPUs' initialisers leave at zero."""
    rng = np.random.default_rng(0)
    for model in models.values():
        model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
    return models


def assert_on_every_gpu(model, expected):
    for weight, values in zip(model.weights, expected, strict=True):
        assert len(weight.value.values) == 2 and values.any()
        for copy in weight.value.values:
            np.testing.assert_array_equal(copy.numpy(), values)


@slow
@engines
@on_null_gpus(2)
def test_a_checkpoint_brings_the_weights_back_to_every_gpu(engine, tmp_path):
    strategy = dd.mirrored_strategy()
    first, second = (built(strategy, heads, "adam", names="a") for _ in range(2))
    dd.Trainer(first, dataset(), engine=engine, directory=tmp_path).train(
        3, callbacks=[lambda report: filled(first)]
    )
    trainer = dd.Trainer(second, dataset(), engine=engine, directory=tmp_path)
    assert trainer.step == 3
    assert_on_every_gpu(second["a"], first["a"].get_weights())
    assert trainer.train(5).step == 5


@slow
@pytest.mark.parametrize("output", ["merged", "merged.npz", "merged.safetensors"])
@on_null_gpus(4)
def test_merged_weights_are_loaded_onto_every_gpu(output, tmp_path):
    strategy = dd.mirrored_strategy(["GPU:2", "GPU:3"])
    source, target = filled(built(strategy, heads))["a"], built(strategy, heads)["a"]
    source.save(tmp_path / "source.keras")
    with counted() as counts:
        dd.merge([tmp_path / "source.keras"], tmp_path / output)
        dd.load_into(target, tmp_path / output)
    assert_on_every_gpu(target, source.get_weights())
    assert not counts.allocations[:2].any()


@slow
@on_null_gpus(4)
def test_a_model_group_learns_serves_and_saves_on_its_own_gpus(tmp_path):
    def build():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    x, y = arrays()
    group = dd.ModelGroup({"a": build, "b": build}, devices=["GPU:2", "GPU:3"])
    with counted() as counts, group:
        # Without steps_per_epoch Keras would loop on the GPU, whose predicates are false here.
        group.learn((x, y), epochs=2, steps_per_epoch=1)
        assert [len(history["loss"]) for history in group.wait().values()] == [2, 2]
        assert group.predict("b", x).generation == 1
        group.save_weights(tmp_path / "group")
        group.load_weights(tmp_path / "group")
    assert counts.launches[2:4].all() and not counts.launches[:2].any()
