"""safetensors in several files, with the index that Hugging Face writes beside them."""

import json
from pathlib import Path, PureWindowsPath

from distdispatch.weights.formats import pickles
from distdispatch.weights.formats.base import UnreadableError, WeightFile, as_unreadable
from distdispatch.weights.formats.paths import ends_of
from distdispatch.weights.formats.safetensors import SafetensorsFile
from distdispatch.weights.tensors import Value, plain_name


class ShardedFile(WeightFile):
    format = "sharded safetensors"

    def __init__(self, index: Path) -> None:
        super().__init__(index)
        listed = json.loads(index.read_bytes())
        shard_names = listed.get("weight_map") if isinstance(listed, dict) else None
        if not isinstance(shard_names, dict) or not all(
            isinstance(n, str) for n in shard_names.values()
        ):
            raise UnreadableError(index, "it has no weight_map from tensors to files")
        paths = {name: self._shard_path(name) for name in shard_names.values()}
        shards = {name: self._open_shard(path) for name, path in paths.items()}
        self.files += paths.values()
        self.is_from_torch = all(shard.is_from_torch for shard in shards.values())
        self._shards: dict[str, SafetensorsFile] = {}
        for key, shard in shard_names.items():
            if key not in shards[shard]:
                raise UnreadableError(index, f"it puts {key!r} in {shard!r}, which lacks it")
            self._add(shards[shard].tensors[plain_name(key)])
            self._shards[plain_name(key)] = shards[shard]

    def _shard_path(self, name: str) -> Path:
        """Judges the name, not where links lead: Hugging Face's cache is a folder of links."""
        written = PureWindowsPath(name)  # Takes either kind of slash, and knows drives.
        if written.anchor or ".." in written.parts:
            raise UnreadableError(self.path, f"it points outside its folder, to {name!r}")
        return self.path.parent.joinpath(*written.parts)

    def _open_shard(self, path: Path) -> SafetensorsFile:
        if not path.is_file():
            raise UnreadableError(self.path, f"its shard {path.name!r} is missing")
        with as_unreadable(path):
            pickles.refuse(path, ends_of(path)[0])
            return SafetensorsFile(path)

    def _read(self, name: str) -> Value:
        return self._shards[name].read(name)
