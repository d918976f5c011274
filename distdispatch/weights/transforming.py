"""Calls a source's `transform` once for each tensor, and keeps the results out of memory."""

import dataclasses
import functools
import os
import tempfile

import numpy as np

from distdispatch.weights import tensors
from distdispatch.weights.source import Transform
from distdispatch.weights.tensors import LazyTensor, Reader, Tensor


class Transformer:
    """Shapes are checked before anything is written, so changed arrays wait in a temporary file."""

    def __init__(self, transform: Transform, label: str) -> None:
        self._transform, self._label = transform, label
        self._results = tempfile.TemporaryFile()  # noqa: SIM115

    def apply(self, tensor: Tensor, read: Reader) -> LazyTensor:
        stored = tensors.as_array(read())
        result = self._call(tensor.name, stored.copy())
        is_text = result.dtype.kind in "OSU"
        dtype = "string" if is_text else tensors.dtype_name(result.dtype)
        changed = dataclasses.replace(tensor, shape=result.shape, dtype=dtype)
        if is_text:
            return changed, lambda: result
        content = tensors.raw_bytes(result)
        is_alike = (changed.shape, changed.dtype) == (tensor.shape, tensor.dtype)
        if is_alike and np.array_equal(content, tensors.raw_bytes(stored)):
            return tensor, read
        start = self._results.seek(0, os.SEEK_END)
        self._results.write(content)
        return changed, functools.partial(self._read, changed, start)

    def close(self) -> None:
        self._results.close()

    def _call(self, name: str, array: np.ndarray) -> np.ndarray:
        try:
            returned = self._transform(name, array)
        except Exception as error:
            error.add_note(f"In the transform of {name!r} from {self._label}.")
            raise
        result = np.asarray(returned)
        if result.dtype.kind == "O" and not all(isinstance(v, (bytes, str)) for v in result.flat):
            raise TypeError(
                f"The transform of {name!r} from {self._label} returned "
                f"{type(returned).__name__}. It must return an array for every name."
            )
        return result

    def _read(self, tensor: Tensor, start: int) -> np.ndarray:
        content = np.empty(tensor.nbytes, np.uint8)
        self._results.seek(start)
        self._results.readinto(content.data)
        return content.view(tensor.dtype).reshape(tensor.shape)
