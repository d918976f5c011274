"""NumPy's `.npz`. Nothing in it is ever unpickled."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from distdispatch.weights import tensors
from distdispatch.weights.formats.base import UnreadableError, WeightFile
from distdispatch.weights.formats.optimizer_names import is_optimizer_name
from distdispatch.weights.tensors import LazyTensor, Place, Tensor


class NpzFile(WeightFile):
    format = "NumPy archive"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._archive = self._open.enter_context(zipfile.ZipFile(path))
        members = [m for m in self._archive.infolist() if _is_array(m.filename)]
        self._members = {tensors.plain_name(m.filename[:-4]): m for m in members}
        for member in members:
            self._add(self._describe(member))

    def _describe(self, member: zipfile.ZipInfo) -> Tensor:
        with self._archive.open(member) as stream:
            is_first = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read_header(stream)
        name, place = tensors.plain_name(member.filename[:-4]), Place.from_note(member.comment)
        kind = "object" if dtype.hasobject or dtype.names else tensors.dtype_name(dtype)
        tensor = Tensor(name, shape, kind, is_optimizer_name(name, self._members), place)
        ratio = 1 if member.compress_type == zipfile.ZIP_STORED else tensors.MAX_COMPRESSION_RATIO
        room = min(member.file_size, self.path.stat().st_size * ratio)
        if kind != "object":
            self._require_room([Tensor(name, (tensor.size, dtype.itemsize), "uint8")], room)
        return tensor

    def _read(self, name: str) -> np.ndarray:
        if self.tensors[name].dtype == "object":
            reason = f"{name!r} holds Python objects or records, which are never unpickled"
            raise UnreadableError(self.path, f"{reason}. Exclude it")
        with self._archive.open(self._members[name]) as stream:
            return tensors.in_native_form(npy.read_array(stream, allow_pickle=False))


def require_writable(tensor: Tensor) -> None:
    if tensor.dtype != "string" and np.dtype(tensor.dtype).isbuiltin != 1:
        raise ValueError(
            f".npz cannot hold {tensor.dtype}, the dtype of {tensor.name!r}. Write "
            ".safetensors or a TensorFlow checkpoint."
        )


def write(path: Path, lazy: Sequence[LazyTensor]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for tensor, read in lazy:
            member = zipfile.ZipInfo(f"{tensor.name}.npy")
            member.comment = tensor.place.to_note().encode() if tensor.place else b""
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(
                    stream, _storable(tensor, tensors.as_array(read())), allow_pickle=False
                )


def _is_array(member: str) -> bool:
    return member.endswith(".npy") and not member.startswith("__MACOSX/")


def _storable(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "O":
        return array
    if any(text.endswith(b"\0") for text in array.flat):
        raise ValueError(
            f".npz cannot hold {tensor.name!r}: NumPy drops the zero bytes that end its strings. "
            "Write a TensorFlow checkpoint."
        )
    return array.astype("S")
