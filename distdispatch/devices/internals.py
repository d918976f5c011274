"""Every use of TensorFlow's and Keras's private interfaces.

Each function says why no public call does the job, and tests/devices/test_internals.py fails when
upstream changes.
"""

from tensorflow.python.framework import kernels


def has_kernel(op: str) -> bool:
    """Whether this build can run `op`. Builds without NCCL still export its Python wrappers."""
    return bool(kernels.get_registered_kernels_for_op(op).kernel)
