"""`--real-gpus`: the tests that compare numbers across devices, on this machine's GPUs."""

import pytest
import tensorflow as tf

from distdispatch.devices import local
from tests import toys

_MOST_DEVICES = 4


def set_up(config):
    """Uses up to four GPUs. A single one is split into four."""
    if not (found := local.gpu_count()):
        raise pytest.UsageError(f"--real-gpus needs a GPU. {local.why_no_gpu() or ''}")
    devices = local.set_up_devices(split_gpus=_MOST_DEVICES if found == 1 else 1)
    config.option.dd_devices = min(len(devices), _MOST_DEVICES)
    toys.KIND = "GPU"
    # The tests' tolerances are those of float32, and some compare runs bit by bit.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.experimental.enable_op_determinism()


@pytest.fixture(autouse=True)
def _seeded():
    tf.random.set_seed(0)  # Deterministic kernels refuse to draw without a seed.


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_numerical(item)])
    items[:] = filter(_is_numerical, items)
    for item in items:
        if "mode" in item.fixturenames and item.callspec.params["mode"][0] > local.gpu_count():
            item.add_marker(pytest.mark.skip(reason="needs more GPUs"))


def _is_numerical(item):
    return bool({"mode", "dd_strategy"} & {*item.fixturenames} or item.get_closest_marker("gpu"))
