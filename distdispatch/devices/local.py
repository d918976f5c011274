"""This machine's devices: its GPUs, or virtual CPUs where it has none."""

import functools
import logging
import numbers
import re
from collections.abc import Sequence

import tensorflow as tf

from distdispatch.checks import whole_number
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import nvidia, thread_pool

_logger = logging.getLogger("distdispatch")
_DEVICE_NAME = re.compile(r"(?:.*/)?(?:device:)?(CPU|GPU):(\d+)", re.IGNORECASE)
_DEFAULT_CPUS = 2
_MOST_CPUS = 256
_MOST_PARTS = 64
# The rest of a GPU that is split stays free for the driver, cuDNN and a desktop.
_SPLIT_SHARE = 0.8

Devices = int | Sequence[str] | None


def mirrored_strategy(
    devices: Devices = None, *, fallback: bool = True, split_gpus: int = 1
) -> tf.distribute.MirroredStrategy:
    """Returns a strategy over GPUs, or over as many virtual CPUs where there is no GPU.

    Call it before any other TensorFlow operation. A later call may ask for fewer devices, and one
    for the same devices returns the same strategy.

    Args:
        devices: A count, a list such as `["GPU:0", "GPU:1"]`, or `None` for every GPU.
        fallback: Whether virtual CPUs may stand in on a machine without a GPU.
        split_gpus: Into how many logical GPUs to split each GPU, to try a job for several on one.
            `devices` then counts and names the logical ones.

    Raises:
        ValueError: `devices` is neither a count nor a list of devices of one kind.
        RuntimeError: There are too few GPUs, or TensorFlow has started with other devices.

    Example:
        >>> dd.mirrored_strategy(["CPU:0", "CPU:1"]).num_replicas_in_sync
        2
    """
    return _strategy_on(tuple(set_up_devices(devices, fallback=fallback, split_gpus=split_gpus)))


@functools.cache
def _strategy_on(names: tuple[str, ...]) -> tf.distribute.MirroredStrategy:
    if uses_collectives(names):
        return tf_compat.mirrored_with_own_keys(names)
    return tf.distribute.MirroredStrategy(names, tf.distribute.ReductionToOneDevice())


def set_up_devices(
    devices: Devices = None, *, fallback: bool = True, split_gpus: int = 1
) -> list[str]:
    """Makes the requested devices exist, and returns their names, such as `GPU:0`."""
    parts = whole_number("split_gpus", split_gpus, least=1)
    if parts > 1:
        _split_gpus(parts)
        if devices is None and not gpu_count():
            devices = parts
    gpus = gpu_count()
    names = choose_devices(devices, gpus, fallback=fallback)
    thread_pool.reserve(len(names))
    if names[0].startswith("GPU"):
        grow_gpu_memory()
        return names
    _make_virtual_cpus(1 + max(int(name.partition(":")[2]) for name in names))
    if not gpus and _parse(devices, gpus)[0] == "GPU":
        message = f"No GPU found: running on {len(names)} virtual CPU device(s)."
        _logger.warning("%s", " ".join(filter(None, [message, why_no_gpu()])))
    return names


def choose_devices(devices: Devices, gpus: int, *, fallback: bool = True) -> list[str]:
    """Returns the devices that a request means on a machine with `gpus` GPUs."""
    kind, indices = _parse(devices, gpus)
    if kind == "GPU" and not gpus:
        if not fallback:
            reason = why_no_gpu() or "NVIDIA's driver is not installed."
            raise RuntimeError(
                f"TensorFlow sees no GPU, and fallback=False. {reason} Mend that, or allow the "
                "fallback to virtual CPUs."
            )
        kind, indices = "CPU", range(len(indices))
    most = gpus if kind == "GPU" else _MOST_CPUS
    if len(indices) <= most and max(indices) < most:
        return [f"{kind}:{index}" for index in indices]
    if kind == "CPU":
        raise ValueError(f"At most {_MOST_CPUS} virtual CPUs are supported; got {devices!r}.")
    raise RuntimeError(
        f"devices={devices!r} asks for more GPUs than the {gpus} that TensorFlow sees. Ask for "
        "fewer, check CUDA_VISIBLE_DEVICES, split the GPUs into logical ones with split_gpus, or "
        "name virtual CPUs: ['CPU:0', 'CPU:1']."
    )


def uses_collectives(names: Sequence[str]) -> bool:
    """Whether these devices sum with collective ops over NCCL, rather than on one of them.

    `NcclAllReduce` is no choice: it waits for ever for a GPU that failed or does not use the sum.
    """
    return len(names) > 1 and names[0].startswith("GPU") and has_nccl()


def has_nccl() -> bool:
    # NCCL cannot connect two logical devices that are parts of one GPU.
    split = any(map(tf.config.get_logical_device_configuration, _visible_gpus()))
    return not split and tf_compat.has_kernel("NcclAllReduce")


def gpu_count() -> int:
    """Counts the GPUs that TensorFlow would use, without starting it."""
    parts = map(tf.config.get_logical_device_configuration, _visible_gpus())
    return sum(len(part) if part else 1 for part in parts)


def why_no_gpu() -> str | None:
    """Says why TensorFlow sees no GPU on a machine with NVIDIA's driver; None without one."""
    return nvidia.why_unusable(built_with_cuda=tf.test.is_built_with_cuda())


def grow_gpu_memory() -> None:
    """Makes TensorFlow take GPU memory as it needs it, and not all at its start."""
    for gpu in _visible_gpus():
        if not tf.config.get_logical_device_configuration(gpu):
            try:
                tf.config.experimental.set_memory_growth(gpu, True)
            except RuntimeError:
                _logger.warning("TensorFlow has already started, so GPU memory growth stays off.")
                return


def _visible_gpus() -> list[tf.config.PhysicalDevice]:
    return list(tf.config.get_visible_devices("GPU"))


def _parse(devices: Devices, gpus: int) -> tuple[str, Sequence[int]]:
    if devices is None:
        return "GPU", range(gpus or _DEFAULT_CPUS)
    forms = "a count of 1 or more, or a list such as ['GPU:0', 'GPU:1']"
    if isinstance(devices, numbers.Integral) and not isinstance(devices, bool) and int(devices) > 0:
        return "GPU", range(int(devices))
    if not isinstance(devices, (list, tuple)) or not devices:
        raise ValueError(f"devices must be {forms}; got {devices!r}.")
    parsed = []
    for device in devices:
        match = _DEVICE_NAME.fullmatch(str(getattr(device, "name", device)).strip())
        if not match:
            raise ValueError(f"{device!r} is not a device name. devices must be {forms}.")
        parsed.append((match[1].upper(), int(match[2])))
    if len({kind for kind, _ in parsed}) > 1:
        raise ValueError(f"devices={devices!r} mixes CPUs and GPUs. Name devices of one kind.")
    if len(set(parsed)) < len(parsed):
        raise ValueError(f"devices={devices!r} names a device twice. Name each one once.")
    return parsed[0][0], [index for _, index in parsed]


def _split_gpus(parts: int) -> None:
    if parts > _MOST_PARTS:
        raise ValueError(f"A GPU can be split into {_MOST_PARTS} at most; got split_gpus={parts}.")
    for gpu in _visible_gpus():
        if len(tf.config.get_logical_device_configuration(gpu) or ()) == parts:
            continue
        if tf_compat.has_started():
            raise RuntimeError(
                f"Cannot split the GPUs into {parts}: TensorFlow has already started. Give "
                "split_gpus to the first dd.mirrored_strategy(), before any tensor is made."
            )
        size = nvidia.megabytes(int(gpu.name.rpartition(":")[2]))
        part = tf.config.LogicalDeviceConfiguration(int(size * _SPLIT_SHARE / parts))
        tf.config.set_logical_device_configuration(gpu, [part] * parts)


def _make_virtual_cpus(count: int) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    existing = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    if existing >= count:
        return
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError:
        raise RuntimeError(
            f"Cannot make {count} virtual CPUs: TensorFlow has already started with {existing}. "
            "Call dd.mirrored_strategy() before the first tensor, variable, model or dataset is "
            "made, and ask for the largest device count first."
        ) from None
