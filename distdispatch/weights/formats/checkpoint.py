"""TensorFlow checkpoints: version 1 and 2, by name or by object, alone or in a SavedModel."""

import contextlib
import ctypes
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorflow as tf

from distdispatch import atomic
from distdispatch.weights import tensors
from distdispatch.weights.formats import object_graph
from distdispatch.weights.formats.base import UnreadableError, WeightFile
from distdispatch.weights.formats.object_graph import ObjectGraph
from distdispatch.weights.formats.optimizer_names import is_optimizer_name
from distdispatch.weights.formats.paths import checkpoint_files
from distdispatch.weights.tensors import LazyTensor, Place, Tensor, Value

_NOTES = "_DISTDISPATCH_LAYERS"
_ONLY_SHARD = ".data-00000-of-00001"
_SHARD_BYTES = 24 << 20
_SHARDS_BETWEEN_TRIMS = 3  # Fresh pages are slow, so some memory is kept for reuse.


class CheckpointFile(WeightFile):
    format = "TensorFlow checkpoint"

    def __init__(self, prefix: Path) -> None:
        super().__init__(prefix)
        self.files = checkpoint_files(prefix)
        self._prefix = self._open.enter_context(_plain_prefix(prefix, self.files))
        reader = tf.train.load_checkpoint(self._prefix)
        shapes, self._dtypes = (
            reader.get_variable_to_shape_map(),
            reader.get_variable_to_dtype_map(),
        )
        has_graph = object_graph.KEY in shapes
        self.graph = ObjectGraph(reader.get_tensor(object_graph.KEY)) if has_graph else None
        notes = json.loads(reader.get_tensor(_NOTES)) if _NOTES in shapes else {}
        # A variant, such as an iterator's state, has no value as an array.
        keys = [key for key in sorted(shapes) if self._dtypes[key] != tf.variant]
        self.keys_by_name = {
            tensors.plain_name(key): key for key in keys if key not in (object_graph.KEY, _NOTES)
        }
        for name, key in self.keys_by_name.items():
            self._add(self._describe(name, tuple(shapes[key]), Place.from_note(notes.get(name))))
        # Version 1 stores a small integer in one byte.
        slack = 8 if self.files == [prefix] else 1
        self._require_room(self.tensors.values(), slack * sum(f.stat().st_size for f in self.files))

    def node_of(self, name: str) -> int | None:
        key = self.keys_by_name[name].partition(tensors.ATTRIBUTES)[0]
        return self.graph.by_key.get(key) if self.graph else None

    def _describe(self, name: str, shape: tuple[int, ...], place: Place | None) -> Tensor:
        dtype, index = self._dtypes[self.keys_by_name[name]], self.node_of(name)
        kind = "string" if dtype == tf.string else dtype.name
        if dtype.is_quantized:
            raise UnreadableError(self.path, f"NumPy has no {kind}, which {name!r} has")
        if self.graph is None or index is None:
            return Tensor(name, shape, kind, is_optimizer_name(name, self.keys_by_name), place)
        is_optimizer = index in self.graph.optimizer_state
        own_name = self.graph.nodes[index].attributes[0].full_name
        # Before Keras 3.16, `export` stored every variable twice.
        is_copy = name.startswith("_all_variables/") and "variables/0" in self.keys_by_name
        if place is None and "/" in own_name and not (is_optimizer or is_copy):
            place = Place.from_name(own_name)
        is_variable = tensors.ATTRIBUTES not in name
        route = self.graph.routes.get(index, name) if is_variable else name
        return Tensor(name, shape, kind, is_optimizer, place, route)

    def _read(self, name: str) -> tf.Tensor:
        # Unlike the reader, this op takes partitioned and float16 tensors from version 1.
        key = self.keys_by_name[name]
        with _eagerly_on_cpu():
            return tf.raw_ops.RestoreV2(
                prefix=self._prefix,
                tensor_names=[key],
                shape_and_slices=[""],
                dtypes=[self._dtypes[key]],
            )[0]


def write(folder: Path, final: Path, lazy: Sequence[LazyTensor], graph: bytes | None) -> None:
    """Writes shards in the scratch `folder`, and then makes them the checkpoint `final`."""
    notes = {
        tensors.plain_name(t.name): t.place.to_note() for t, _ in lazy if t.place and not t.route
    }
    extras = {object_graph.KEY: graph, _NOTES: json.dumps(notes) if notes else None}
    scratch = folder.absolute()
    with _eagerly_on_cpu(), ThreadPoolExecutor(1) as flusher:
        parts: list[str] = []
        for batch in _batches(lazy):
            values = {tensor.name: _savable(read()) for tensor, read in batch}
            if not parts:
                values |= {key: value for key, value in extras.items() if value is not None}
            parts.append(_save(f"{scratch}/part{len(parts)}", values))
            del values
            # A head start for the disk, while the next shard is made. Publishing flushes again.
            flusher.submit(atomic.sync, Path(parts[-1] + _ONLY_SHARD))
            if len(parts) % _SHARDS_BETWEEN_TRIMS == 0:
                _return_freed_memory()
        flusher.shutdown()
        if Path(f"{final}.data-00000-of-{len(parts):05d}").exists():
            # Replacing shards under the old index would break it, so step through a checkpoint
            # with the same tensors in one more shard.
            spare = _save(f"{scratch}/spare", {"_SPARE": 0})
            _publish([*map(_linked_copy, parts), spare], f"{scratch}/between", final)
        _publish(parts, f"{scratch}/whole", final)
    state = final.with_name("checkpoint")
    if not state.exists() and len(list(final.parent.glob("*.index"))) == 1:
        text = str(tf.compat.v1.train.generate_checkpoint_state_proto("", final.name))
        atomic.write_bytes(state, text.encode())


@contextlib.contextmanager
def _eagerly_on_cpu() -> Iterator[None]:
    """Also inside a TensorFlow 1 graph."""
    with tf.__internal__.eager_context.eager_mode(), tf.device("CPU:0"):
        yield


def _return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and seldom reuses them for aligned tensors."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _batches(lazy: Sequence[LazyTensor]) -> Iterator[list[LazyTensor]]:
    batch: list[LazyTensor] = []
    size = 0
    for item in lazy:
        if batch and size + item[0].nbytes > _SHARD_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item[0].nbytes
    yield batch


def _savable(value: Value) -> tf.Tensor:
    is_text = not tf.is_tensor(value) and value.dtype.kind in "SU"
    return tf.convert_to_tensor(value.astype(object) if is_text else value)


def _save(prefix: str, values: Mapping[str, object]) -> str:
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(map(tf.convert_to_tensor, values.values())),
    )
    return prefix


def _linked_copy(prefix: str) -> str:
    for suffix in (".index", _ONLY_SHARD):
        try:
            os.link(prefix + suffix, f"{prefix}-copy{suffix}")
        except OSError:
            tf.io.gfile.copy(prefix + suffix, f"{prefix}-copy{suffix}")
    return f"{prefix}-copy"


def _publish(parts: list[str], joined: str, final: Path) -> None:
    """The index goes last: renaming it is the one step that replaces the checkpoint."""
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=joined, delete_old_dirs=False
    )
    stale = set(checkpoint_files(final))
    for file in sorted(checkpoint_files(Path(joined)), key=lambda file: file.suffix == ".index"):
        atomic.publish(file, target := Path(f"{final}{file.suffix}"))
        stale.discard(target)
    for file in stale:
        file.unlink()


@contextlib.contextmanager
def _plain_prefix(prefix: Path, files: Sequence[Path]) -> Iterator[str]:
    """TensorFlow reads a path as a glob, and escaping fails, so such a path gets links."""
    if not _is_glob(prefix):
        yield str(prefix.absolute())
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            Path(folder, "weights" + file.name[len(prefix.name) :]).symlink_to(file.absolute())
        yield f"{folder}/weights"


def _is_glob(path: Path) -> bool:
    return bool(re.search(r"[*?\[]", str(path.absolute())))
