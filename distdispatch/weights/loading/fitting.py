"""Whether a value fits a variable, in shape and in dtype."""

import warnings

import numpy as np
import tensorflow as tf

from distdispatch.weights.tensors import Tensor


def misfit(tensor: Tensor, variable: Tensor) -> str | None:
    if tf.TensorShape(variable.shape).is_compatible_with(tensor.shape):
        return None
    return f"its shape is {tensor.shape}, and the variable's is {variable.shape}"


def cast(array: np.ndarray, dtype: str) -> tuple[np.ndarray, str | None]:
    """Returns the array in `dtype`, or why not. `assign` would cut 0.9 down to 0 without a word."""
    if (array.dtype.kind in "OSU") != (dtype == "string"):
        return array, f"{array.dtype.name} cannot be cast to {dtype}"
    if dtype == "string":
        return array.astype(object), None
    if array.dtype == dtype:
        return array, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = array.astype(dtype)
        back = result.astype(array.dtype)
        both_nan = (back != back) & (array != array)
        # -1 comes back from uint64 unharmed, so the signs are compared too.
        is_exact = ((back == array) | both_nan) & ((result < 0) == (array < 0))
    if is_exact.all():
        return result, None
    return (
        result,
        f"a cast from {array.dtype.name} to {dtype} would lose values (a transform can cast it)",
    )
