"""TensorFlow's inter-op thread pool.

A `py_function` that calls a `tf.function` holds one pool thread while it waits for others, so it
deadlocks once such callers fill the pool.
"""

import contextlib
import os

import tensorflow as tf

_SPARE_THREADS = 2


def size() -> int:
    """Returns the number of threads in the pool."""
    configured = tf.config.threading.get_inter_op_parallelism_threads()
    if configured:
        return max(int(configured), 1)
    return _size_from_environment() or _usable_cores()


def reserve(replicas: int) -> None:
    """Leaves room for a `py_function` beside the replicas, unless the user has sized the pool."""
    if tf.config.threading.get_inter_op_parallelism_threads() or _size_from_environment():
        return
    # Once TensorFlow has started the size is fixed, and the engines work with what there is.
    with contextlib.suppress(RuntimeError):
        threads = max(_usable_cores(), replicas + _SPARE_THREADS)
        tf.config.threading.set_inter_op_parallelism_threads(threads)


def _size_from_environment() -> int:
    setting = os.environ.get("TF_NUM_INTEROP_THREADS", "").strip()
    return int(setting) if setting.isdecimal() else 0


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
