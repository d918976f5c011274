"""Getting to the GPUs: finding, splitting and dealing them out, and saying why there are none."""

import os
import shutil
import subprocess
import unittest
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.cli.main import main
from distdispatch.devices import nvidia
from distdispatch.devices.cluster import processes as local_cluster
from tests.gpu import null_gpus
from tests.gpu.cases import command_on_null_gpus, on_null_gpus, python_on_null_gpus
from tests.processes import ROOT


@pytest.mark.parametrize(
    ("gpus", "flags", "devices", "all_reduce"),
    [
        (3, [], "GPU:0 GPU:1 GPU:2", "NCCL"),
        (1, ["--split_gpus=2"], "GPU:0 GPU:1", "ReductionToOneDevice"),
        (2, ["--split_gpus=2", "--devices=3"], "GPU:0 GPU:1 GPU:2", "ReductionToOneDevice"),
        (0, ["--split_gpus=3"], "CPU:0 CPU:1 CPU:2", "ReductionToOneDevice"),
    ],
)
def test_the_devices_command_shows_what_a_run_would_use(gpus, flags, devices, all_reduce):
    found, _ = command_on_null_gpus(gpus, "devices", *flags)
    assert (found["devices"], found["all_reduce"]) == (devices.split(), all_reduce)


@on_null_gpus(1)
def test_one_gpu_splits_into_logical_ones_that_fit_in_it():
    with pytest.raises(RuntimeError, match="split_gpus"):
        dd.mirrored_strategy(2)
    strategy = dd.mirrored_strategy(split_gpus=2)
    assert [name[-5:] for name in strategy.extended.worker_devices] == ["GPU:0", "GPU:1"]
    (gpu,) = tf.config.list_physical_devices("GPU")
    sizes = [part.memory_limit for part in tf.config.get_logical_device_configuration(gpu)]
    assert 6000 < sum(sizes) < 8192
    x = np.arange(4, dtype="float32")
    np.testing.assert_array_equal(dd.Dispatcher({"f": tf.identity}, strategy=strategy)(x).value, x)
    assert dd.mirrored_strategy(split_gpus=2).num_replicas_in_sync == 2
    with pytest.raises(RuntimeError, match="already started"):
        dd.mirrored_strategy(split_gpus=4)


@on_null_gpus(2)
def test_gpus_that_the_environment_hides_are_explained():
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES='-1'"):
        dd.mirrored_strategy(fallback=False)
    with unittest.TestCase().assertLogs("distdispatch") as logs:
        dd.mirrored_strategy()
    assert "2 virtual CPU" in logs.output[0] and "CUDA_VISIBLE_DEVICES" in logs.output[0]


@on_null_gpus(0)
def test_a_driver_that_does_not_start_is_explained():
    del os.environ["CUDA_VISIBLE_DEVICES"]
    with pytest.raises(RuntimeError, match=r"does not start \(CUDA error 100\).*nvidia-smi"):
        dd.mirrored_strategy(fallback=False)


@on_null_gpus(2)
def test_a_build_without_cuda_is_explained():
    assert "has 2 GPU(s), but this TensorFlow was built without" in nvidia.why_unusable(
        built_with_cuda=False
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not nvidia._missing_cuda_packages(), reason="CUDA's own libraries are installed"
)
@pytest.mark.skipif(bool(null_gpus.why_unavailable()), reason="needs null GPUs")
def test_a_driver_without_cudas_libraries_names_what_to_install(tmp_path):
    shutil.copy(Path(null_gpus.environment(2)["LD_LIBRARY_PATH"], "libcuda.so.1"), tmp_path)
    done = python_on_null_gpus(2, "-m", "distdispatch", "devices", LD_LIBRARY_PATH=str(tmp_path))
    assert "CPU:0, CPU:1" in done.stdout
    assert "has 2 GPU(s)" in done.stderr and "distdispatch[gpu]" in done.stderr
    assert "nvidia-cudnn" in done.stderr


@pytest.mark.parametrize(
    ("installed", "visible", "workers", "expected"),
    [
        (4, None, 2, ["0,1", "2,3"]),
        (3, None, 2, ["0", "1"]),
        (1, None, 2, ["", ""]),
        (8, "7,5,3", 3, ["7", "5", "3"]),
        (1, "0,1", 2, ["", ""]),
    ],
)
@on_null_gpus(8)
def test_local_workers_all_get_gpus_of_their_own_or_all_get_none(
    tmp_path, installed, visible, workers, expected
):
    os.environ["NULL_GPUS"] = str(installed)
    del os.environ["CUDA_VISIBLE_DEVICES"]
    if visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    os.chdir(tmp_path)
    script = 'printf %s "$CUDA_VISIBLE_DEVICES" > "$DISTDISPATCH_LOCAL_WORKER"'
    with local_cluster.started(["sh", "-c", script], workers) as processes:
        local_cluster.wait(processes, grace=1)
    assert [(tmp_path / str(index)).read_text() for index in range(workers)] == expected


@pytest.mark.parametrize("flags", [[], ["--deterministic"]])
@on_null_gpus(2)
def test_deterministic_makes_tensorflow_refuse_an_unseeded_draw(flags):
    assert main(["run", "functions", "--steps=4", *flags]) == 0
    tf.random.set_seed(None)
    if flags:
        with pytest.raises(RuntimeError, match="determinism is enabled"):
            tf.random.normal([1])
    else:
        assert tf.random.normal([1]).shape == [1]


@pytest.mark.parametrize("has_driver", [False, True])
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_run_installs_cudas_libraries_where_there_is_a_driver(tmp_path, has_driver):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "nvidia-smi").symlink_to(shutil.which("true" if has_driver else "false"))
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    planned = subprocess.check_output(["make", "--dry-run", "run"], cwd=tmp_path, env=variables)
    assert (b".[gpu]" in planned) == has_driver and b"launch/run.py" in planned
