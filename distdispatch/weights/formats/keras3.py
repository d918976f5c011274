"""Keras 3's `.weights.h5`, whole or in shards, and `.keras`, zipped or as a folder."""

import collections
import io
import json
import re
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import h5py

from distdispatch.weights import tensors
from distdispatch.weights.formats.base import UnreadableError
from distdispatch.weights.formats.hdf5 import Hdf5File, text
from distdispatch.weights.layer_names import OLD_LAYERS, snake_case, stored_chain
from distdispatch.weights.tensors import LazyTensor, Place

WEIGHTS = "model.weights.h5"
_TRAINING_STATE = re.compile(r"(^|/)(\w*_)?(optimizer|metrics)/")


class Keras3File(Hdf5File):
    """An open file of Keras 3.

    Attributes:
        layers: The name of each layer, with or without weights, by its key.
    """

    format = "Keras 3"

    def __init__(self, path: Path, is_zipped: bool = False) -> None:
        super().__init__(path)
        self.layers: dict[str, str | None] = {}
        config, roots = self._open_parts(is_zipped)
        configured = dict(_configured_names(config, ""))
        datasets = {}
        for root in roots:
            for name, item in self._walk(root):
                owner, _, last = name.replace(OLD_LAYERS, "layers").rpartition("/")
                if isinstance(item, h5py.Dataset):
                    datasets[name] = root, item.name
                elif last == "vars" and not self.layers.get(owner):
                    stored = item.attrs.get("name")
                    self.layers[owner] = configured.get(owner) if stored is None else text(stored)
        self.model_name = self.layers.get("")
        counts = collections.Counter(name.rpartition("/")[0] for name in datasets)
        for name in sorted(datasets, key=_in_number_order):
            root, key = datasets[name]
            is_optimizer = self._is_training_state(name)
            place = None if is_optimizer else self._place(name, counts)
            self._describe(name, root[key], is_optimizer=is_optimizer, place=place)

    def _is_training_state(self, name: str) -> bool:
        # A layer called `Optimizer` would be stored in a list, as "layers/optimizer".
        return bool(_TRAINING_STATE.search(re.sub(r"layers/\w+/", "", name)))

    def _place(self, name: str, counts: Mapping[str, int]) -> Place | None:
        group, _, last = name.rpartition("/")
        owner, _, marker = group.replace(OLD_LAYERS, "layers").rpartition("/")
        if marker != "vars":
            return None
        chain = stored_chain(owner, self.layers)
        if last.isdecimal():
            return Place(chain, None, int(last), counts[group])
        return Place(chain, last)

    def _open_parts(self, is_zipped: bool) -> tuple[object, list[h5py.File]]:
        if self.path.is_dir():
            config = self.path / "config.json"
            self.files = [self.path / WEIGHTS, config]
            settings = json.loads(config.read_bytes()) if config.exists() else {}
            return settings, [self._root(self.path / WEIGHTS)]
        if self.path.suffix.lower() == ".json":
            listed = json.loads(self.path.read_bytes())["weight_map"].values()
            names = {n for entry in listed for n in ([entry] if isinstance(entry, str) else entry)}
            shards = [self.path.with_name(Path(name).name) for name in sorted(names)]
            self.files += shards
            if missing := [shard.name for shard in shards if not shard.exists()]:
                raise UnreadableError(self.path, f"its shard {missing[0]!r} is missing")
            return {}, list(map(self._root, shards))
        if not is_zipped:
            return {}, [self._root(self.path)]
        with zipfile.ZipFile(self.path) as archive:
            member = next(m for m in archive.infolist() if is_weights_member(m.filename))
            config_name = member.filename.removesuffix(WEIGHTS) + "config.json"
            has_config = config_name in archive.namelist()
            settings = json.loads(archive.read(config_name)) if has_config else {}
            return settings, [self._root(self._unzipped(archive, member))]

    def _unzipped(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
        if member.compress_type == zipfile.ZIP_STORED:
            # Buffered, because one raw read stops at 2 GB.
            return self._open.enter_context(io.BufferedReader(_StoredMember(self.path, member)))
        copy = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with archive.open(member) as stream:
            shutil.copyfileobj(stream, copy)
        return copy


class _StoredMember(io.FileIO):
    """An uncompressed member of a zip file. zipfile's own seeks by reading from the start."""

    def __init__(self, path: Path, member: zipfile.ZipInfo) -> None:
        super().__init__(path)
        super().seek(member.header_offset + 26)
        self._start = member.header_offset + 30 + sum(struct.unpack("<HH", self.read(4)))
        self._size = member.file_size
        super().seek(self._start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._size}[whence]
        return super().seek(self._start + origin + offset) - self._start

    def tell(self) -> int:
        return super().tell() - self._start


def is_weights_member(name: str) -> bool:
    return name.rpartition("/")[2] == WEIGHTS


def write(path: Path, lazy: Sequence[LazyTensor], layers: Mapping[str, str | None]) -> None:
    with h5py.File(path, "w") as root:
        for key, name in layers.items():
            group = root.require_group(f"{key}/vars")
            if name is not None:
                group.attrs["name"] = name
        for tensor, read in lazy:
            key = tensor.name.replace(OLD_LAYERS, "layers")
            dataset = root.create_dataset(key, data=tensors.as_array(read()))
            if tensor.dtype == "bfloat16":
                dataset.attrs["dtype"] = "bfloat16"


def _configured_names(config: object, key: str) -> Iterator[tuple[str, str]]:
    """Yields layers' keys and names from a model's config, since older files store no names."""
    settings = config.get("config") if isinstance(config, dict) else None
    if not isinstance(settings, dict):
        return
    if isinstance(settings.get("name"), str):
        yield key, settings["name"]
    layers, seen = settings.get("layers"), collections.Counter[str]()
    for layer in layers if isinstance(layers, list) else ():
        if isinstance(layer, dict) and "class_name" in layer:
            kind = snake_case(layer["class_name"])
            own = f"{kind}_{seen[kind]}" if seen[kind] else kind
            seen[kind] += 1
            yield from _configured_names(layer, f"{key}/layers/{own}".lstrip("/"))


def _in_number_order(name: str) -> list[tuple[str, int]]:
    return [
        (word, int(number or -1))
        for word, number in re.findall(r"(\D*)(\d*)", name.replace("/", "\0"))
    ]
