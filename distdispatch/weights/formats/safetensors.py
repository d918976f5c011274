"""safetensors. Its library checks the header; the data is streamed, which the library cannot do."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distdispatch.weights import tensors
from distdispatch.weights.file import UnreadableError, WeightFile
from distdispatch.weights.optimizer_names import is_optimizer_name
from distdispatch.weights.tensors import Pending, Place, Tensor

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
        with safe_open(path, "numpy"), path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
        notes = header.pop("__metadata__", None) or {}
        self._starts = {}
        for key, record in header.items():
            if record["dtype"] not in _DTYPES:
                raise UnreadableError(path, f"NumPy has no {record['dtype']}, which {key!r} has")
            name, place = tensors.plain_name(key), Place.from_note(notes.get(_NOTE + key))
            shape, dtype = tuple(record["shape"]), _DTYPES[record["dtype"]]
            self._add(Tensor(name, shape, dtype, is_optimizer_name(name, header), place))
            self._starts[name] = 8 + length + record["data_offsets"][0]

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


def write(path: Path, pending: Sequence[Pending]) -> None:
    # The widest first, so that every tensor is aligned for readers that map the file.
    pending = sorted(pending, key=lambda item: -np.dtype(item[0].dtype).itemsize)
    notes = {_NOTE + tensor.name: tensor.place.to_note() for tensor, _ in pending if tensor.place}
    header: dict[str, Any] = {"__metadata__": notes} if notes else {}
    end = 0
    for tensor, _ in pending:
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
        for _, read in pending:
            stream.write(tensors.raw_bytes(tensors.as_array(read())))
