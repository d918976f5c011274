"""Adds the product of two LoRA factors to a kernel."""

import numpy as np

from distdispatch.weights.tensors import Tensor

_CHUNK = 1 << 18  # Values of the product that are held at once.


def is_quantized(kernel: Tensor) -> bool:
    """Whether its values are codes, which mean nothing without the scales beside them."""
    return kernel.dtype not in ("bfloat16", "float16", "float32", "float64")


def with_product(
    kernel: np.ndarray, left: np.ndarray, right: np.ndarray, scale: float
) -> np.ndarray:
    """Returns kernel + scale · left @ right, in the kernel's own memory if that is writable."""
    wide = "float64" if kernel.dtype == np.float64 else "float32"
    total = np.require(kernel, requirements=["C", "W"]).reshape(len(left), -1)
    left, right = left.astype(wide) * scale, right.astype(wide, copy=False)
    step = max(1, _CHUNK // total.shape[1])
    for start in range(0, len(total), step):
        rows = slice(start, start + step)
        total[rows] = left[rows] @ right + total[rows].astype(wide, copy=False)
    return total.reshape(kernel.shape)
