"""What NVIDIA's driver says of this machine, whether or not TensorFlow can use it."""

import ctypes
import importlib.metadata
import os
import re

from distdispatch.text import listing

_DRIVER = "libcuda.so.1"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def visible_gpus() -> list[str]:
    """Returns the GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    driver, count = _driver(), ctypes.c_int()
    if driver and not driver.cuInit(0):
        driver.cuDeviceGetCount(ctypes.byref(count))
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[: count.value]
    return [str(index) for index in range(count.value)]


def megabytes(gpu: int) -> int:
    """Returns the size of a visible GPU's memory."""
    driver, device, size = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.c_size_t()
    if error := (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), gpu)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    ):
        raise RuntimeError(f"The driver does not give GPU {gpu}'s size (CUDA error {error}).")
    return size.value >> 20


def why_unusable(*, built_with_cuda: bool) -> str | None:
    """Says what is missing where TensorFlow sees no GPU. Returns None if there is no driver."""
    driver = _driver()
    if driver is None:
        return None
    error = driver.cuInit(0)
    if error == _NO_DEVICE and "CUDA_VISIBLE_DEVICES" in os.environ:
        return f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} shows it none."
    if error:
        return (
            f"NVIDIA's driver is installed, but does not start (CUDA error {error}). See what "
            "nvidia-smi says; a container must be started with access to the GPUs."
        )
    found = f"NVIDIA's driver has {len(visible_gpus())} GPU(s), but"
    if not built_with_cuda:
        return f"{found} this TensorFlow was built without CUDA. Install distdispatch[gpu]."
    if missing := _missing_cuda_packages():
        return (
            f"{found} CUDA's libraries are missing. Install distdispatch[gpu], which brings "
            f"{listing(missing)}."
        )
    return (
        f"{found} TensorFlow cannot load CUDA's libraries or was told to hide the GPUs. "
        "`distdispatch devices --verbose` shows its reason."
    )


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError:
        return None


def _missing_cuda_packages() -> list[str]:
    installed = {package.name: package for package in importlib.metadata.distributions()}
    required = installed["tensorflow"].requires if "tensorflow" in installed else None
    names = (re.split(r"[^\w-]", line)[0] for line in required or () if "and-cuda" in line)
    return [name for name in names if name not in installed]
