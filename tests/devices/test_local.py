import os

import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.compat import versions
from distdispatch.devices import local
from tests.processes import python


@pytest.mark.parametrize(
    "devices, gpus, expected",
    [
        (None, 0, "CPU:0 CPU:1"),
        (None, 3, "GPU:0 GPU:1 GPU:2"),
        (2, 4, "GPU:0 GPU:1"),
        (3, 0, "CPU:0 CPU:1 CPU:2"),
        (["/gpu:3", "/device:GPU:1"], 4, "GPU:3 GPU:1"),
        (["GPU:2", "GPU:3"], 0, "CPU:0 CPU:1"),
        (["CPU:0", "CPU:1"], 2, "CPU:0 CPU:1"),
    ],
)
def test_a_request_means_these_devices(devices, gpus, expected):
    assert local.choose_devices(devices, gpus) == expected.split()


@pytest.mark.parametrize("devices", [2, ["GPU:1"]])
def test_too_few_gpus_is_never_a_move_to_the_cpu(devices):
    with pytest.raises(RuntimeError, match="more GPUs than the 1"):
        local.choose_devices(devices, 1)
    with pytest.raises(RuntimeError, match="no GPU"):
        local.choose_devices(devices, 0, fallback=False)


@pytest.mark.parametrize(
    "devices", [0, True, 1.5, [], "GPU:0", ["TPU:0"], ["CPU:0", "GPU:0"], ["GPU:0", "gpu:0"], 10**9]
)
def test_a_wrong_request_is_refused(devices):
    with pytest.raises(ValueError, match=r"devices|At most"):
        local.choose_devices(devices, 0)


@pytest.mark.parametrize(
    "names, nccl, expected",
    [
        (["GPU:0", "GPU:1"], True, True),
        (["GPU:0", "GPU:1"], False, False),
        (["CPU:0", "CPU:1"], True, False),
    ],
)
def test_nccl_is_for_gpus_where_the_build_has_it(monkeypatch, names, nccl, expected):
    monkeypatch.setattr(local, "has_nccl", lambda: nccl)
    assert local.uses_collectives(names) is expected


@pytest.mark.parametrize("parts", [0, 1.5, "2", 1000])
def test_a_wrong_split_is_refused(parts):
    with pytest.raises((TypeError, ValueError), match="split_gpus"):
        dd.mirrored_strategy(split_gpus=parts)


@pytest.mark.gpu(2)
def test_gpus_are_used_with_memory_growth():
    assert all("GPU" in name for name in dd.mirrored_strategy(2).extended.worker_devices)
    assert all(map(tf.config.experimental.get_memory_growth, tf.config.get_visible_devices("GPU")))


def test_devices_cannot_be_set_up_after_tensorflow_has_started():
    tf.constant(0) + 1
    with pytest.raises(RuntimeError, match="already started"):
        dd.mirrored_strategy([f"CPU:{index}" for index in range(99)])


def test_a_keras_2_model_is_explained():
    model = type("Model", (), {"__module__": "tf_keras.src.engine", "__call__": print})()
    versions.refuse_keras_2(print, "Entry 'a'")
    for make in (dd.Dispatcher, dd.RandomChoice, dd.ModelGroup, lambda r: dd.Trainer(r, [])):
        with pytest.raises(TypeError, match="needs Keras 3"):
            make({"a": model})


OURS = "strategy = dd.mirrored_strategy(['CPU:0', 'CPU:1'])"
THE_USERS = """
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose a core")
@pytest.mark.parametrize("set_up", [OURS, THE_USERS], ids=["ours", "the user's"])
def test_one_core_does_not_deadlock(set_up):
    code = f"""
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from concurrent.futures import ThreadPoolExecutor
import tensorflow as tf, distdispatch as dd
from tests.toys import built, dataset, heads
{set_up}
dispatch = dd.Dispatcher(dict(a=tf.function(lambda x: x + 1), b=lambda x: x + 1), strategy=strategy)
x = tf.ones((5, 2))
for call in (lambda _: dispatch(x).value, tf.function(lambda _: dispatch(x).value)):
    with ThreadPoolExecutor(16) as pool:
        print(sum(float(tf.reduce_sum(value)) for value in pool.map(call, [0] * 32)))
print(dd.Trainer(built(strategy, heads, names="a"), dataset()).train(5).step)
"""
    assert python("-c", code, timeout=90).stdout.split() == ["640.0", "640.0", "5"]
