"""What the Keras 2 and Keras 3 formats share: HDF5, read without leaving the file."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from distdispatch.weights import tensors
from distdispatch.weights.formats.base import UnreadableError, WeightFile
from distdispatch.weights.tensors import Place, Tensor


class Hdf5File(WeightFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        # Keys, not datasets: each open dataset costs HDF5 tens of kilobytes.
        self._keys: dict[str, tuple[h5py.File, str]] = {}

    def _root(self, file: Path | IO[bytes]) -> h5py.File:
        # Given a path, HDF5 locks the file, or else refuses others who open it with a lock.
        stream = self._open.enter_context(file.open("rb")) if isinstance(file, Path) else file
        return self._open.enter_context(h5py.File(stream, "r"))

    def _walk(self, root: h5py.File) -> Iterator[tuple[str, h5py.Group | h5py.Dataset]]:
        """Yields each group and dataset with its name, parents first."""
        links: list[tuple[str, object]] = []
        root.visititems_links(lambda key, link: links.append((key, link)))
        for key, link in links:
            if not isinstance(link, h5py.HardLink):
                raise UnreadableError(self.path, f"{key!r} is a link, and links are not followed")
            yield tensors.plain_name(key), root[key]

    def _describe(
        self, name: str, dataset: h5py.Dataset, is_optimizer: bool, place: Place | None
    ) -> None:
        if dataset.is_virtual or dataset.external:
            raise UnreadableError(self.path, f"{name!r} links to data in another file")
        is_text = h5py.check_string_dtype(dataset.dtype)
        dtype = "string" if is_text else tensors.dtype_name(dataset.dtype)
        tensor = Tensor(name, dataset.shape, dtype, is_optimizer, place)
        ratio = tensors.MAX_COMPRESSION_RATIO if dataset.compression else 1
        stored = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
        self._require_room([tensor], stored * ratio)
        self._add(tensor)
        self._keys[name] = dataset.file, dataset.name

    def _read(self, name: str) -> np.ndarray:
        root, key = self._keys[name]
        return tensors.in_native_form(tensors.as_array(root[key][...]))


def text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
