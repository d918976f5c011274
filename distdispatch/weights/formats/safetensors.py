"""safetensors. Its library reads the header, and the data is read and written here.

The library's NumPy reader has no float8 and by default keeps the whole file resident, and its
writer needs every tensor in memory at once.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from distdispatch.weights import tensors
from distdispatch.weights.formats.base import UnreadableError, WeightFile
from distdispatch.weights.formats.optimizer_names import is_optimizer_name
from distdispatch.weights.tensors import LazyTensor, Place, Tensor

_CODES = {
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_NOTE = "distdispatch:"


class SafetensorsFile(WeightFile):
    format = "safetensors"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            from safetensors import safe_open
        except ImportError:
            raise ImportError(
                f"Reading {path} needs an extra: pip install 'distdispatch[safetensors]'."
            ) from None
        with safe_open(path, "numpy") as file:
            notes = file.metadata() or {}
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            header = {key: (part.get_shape(), part.get_dtype()) for key, part in slices.items()}
        self.is_from_torch = notes.get("format") == "pt"
        for key, (shape, code) in header.items():
            if code not in _DTYPES:
                raise UnreadableError(path, f"NumPy has no {code}, which {key!r} has")
            name, place = tensors.plain_name(key), Place.from_note(notes.get(_NOTE + key))
            self._add(
                Tensor(name, tuple(shape), _DTYPES[code], is_optimizer_name(name, header), place)
            )
        # The library has checked that the tensors fill the file to its end, without gaps.
        self._starts = {}
        start = path.stat().st_size
        for tensor in reversed(self.tensors.values()):
            start -= tensor.nbytes
            self._starts[tensor.name] = start

    def _read(self, name: str) -> np.ndarray:
        tensor = self.tensors[name]
        content = np.fromfile(self.path, np.uint8, tensor.nbytes, offset=self._starts[name])
        return content.view(tensor.dtype).reshape(tensor.shape)


def require_writable(tensor: Tensor) -> None:
    if tensor.dtype not in _CODES:
        raise ValueError(
            f"safetensors cannot hold {tensor.dtype}, the dtype of {tensor.name!r}. Exclude "
            "it, or write a TensorFlow checkpoint."
        )


def write(path: Path, lazy: Sequence[LazyTensor], is_for_torch: bool = False) -> None:
    # The widest first, so that every tensor is aligned for readers that map the file.
    lazy = sorted(lazy, key=lambda item: -np.dtype(item[0].dtype).itemsize)
    notes = {_NOTE + tensor.name: tensor.place.to_note() for tensor, _ in lazy if tensor.place}
    if is_for_torch:
        notes["format"] = "pt"  # Hugging Face's loaders ask for it.
    header: dict[str, object] = {"__metadata__": notes} if notes else {}
    end = 0
    for tensor, _ in lazy:
        span = [end, end := end + tensor.nbytes]
        header[tensor.name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _, read in lazy:
            stream.write(tensors.raw_bytes(tensors.as_array(read())))
