"""Where a merge goes: its format, what that format can hold, and writing it in one step."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from distdispatch import atomic, locks
from distdispatch.text import listing
from distdispatch.weights.conflicts import Candidate
from distdispatch.weights.formats import keras3, npz, safetensors
from distdispatch.weights.formats.paths import checkpoint_files
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import LazyTensor

_WRITABLE = (".npz", ".safetensors", ".weights.h5")
_UNWRITABLE = (".h5", ".hdf5", ".keras", ".pb", ".npy", ".pt", ".pth", ".zip", ".json", ".index")
_INSTEAD = "Load the sources into the model with load_into, and then call model.save_weights."


class Output:
    """The path that a merge writes. Its ending gives the format."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        name = self._path.name.lower()
        self._suffix = next((suffix for suffix in _WRITABLE if name.endswith(suffix)), None)
        self.is_checkpoint = self._suffix is None
        if self._path.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise ValueError(
                f"The output {path} is a folder. Add a name, as in {self._path / 'merged'}."
            )
        if self._suffix is None and name.endswith(_UNWRITABLE):
            raise ValueError(
                f"Cannot write {path}. The output ends in {listing(_WRITABLE)}, or is the prefix "
                "of a TensorFlow checkpoint."
            )

    def require_free(self, selections: Sequence[Selection], overwrite: bool) -> None:
        files = checkpoint_files(self._path)
        for selection in selections:
            if any(
                file.samefile(other)
                for file in files
                for other in selection.file.files
                if other.exists()
            ):
                raise ValueError(
                    f"The output {self._path} is also a source, and sources are never changed."
                )
        # Shards without an index are what a killed merge leaves.
        if not overwrite and any(".data-" not in file.suffix for file in files):
            raise FileExistsError(f"{self._path} exists. Choose another output, or set overwrite.")

    def prepare(
        self,
        lazy: Sequence[LazyTensor],
        candidates: Sequence[Sequence[Candidate]],
        selections: Sequence[Selection],
    ) -> Callable[[], None]:
        """Checks that the format can hold the tensors, and returns a function that writes them."""
        if self._suffix is None:
            return lambda: self._write_checkpoint(lazy, candidates)
        if self._suffix == ".weights.h5":
            layers = _one_keras_structure(lazy, selections)
            return lambda: self._write_file(lambda path: keras3.write(path, lazy, layers))
        module = npz if self._suffix == ".npz" else safetensors
        for tensor, _ in lazy:
            module.require_writable(tensor)
        if module is npz:
            return lambda: self._write_file(lambda path: npz.write(path, lazy))
        is_torch = all(s.file.is_from_torch and s.source.layout != "keras" for s in selections)
        return lambda: self._write_file(lambda path: safetensors.write(path, lazy, is_torch))

    def _write_file(self, write: Callable[[Path], None]) -> None:
        with self._scratch() as folder:
            write(folder / "merged")
            atomic.publish(folder / "merged", self._path)

    def _write_checkpoint(
        self, lazy: Sequence[LazyTensor], candidates: Sequence[Sequence[Candidate]]
    ) -> None:
        from distdispatch.weights.formats import checkpoint
        from distdispatch.weights.merging.object_graph import keys_and_graph

        keys, graph = keys_and_graph([tensor for tensor, _ in lazy], candidates)
        keyed = [
            (dataclasses.replace(t, name=key), read)
            for key, (t, read) in zip(keys, lazy, strict=True)
        ]
        with self._scratch() as folder:
            checkpoint.write(folder, self._path, keyed, graph)

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        """An empty folder beside the output. Its name is fixed, so a killed merge's is swept."""
        folder = self._path.with_name(f".{self._path.name}.partial")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = locks.acquire(folder / "lock", waits=False)
        except filelock.Timeout:
            raise RuntimeError(f"Another merge is writing {self._path}.") from None
        try:
            shutil.rmtree(folder / "files", ignore_errors=True)
            (folder / "files").mkdir()
            yield folder / "files"
        finally:
            lock.release()
            shutil.rmtree(folder, ignore_errors=True)


def _one_keras_structure(
    lazy: Sequence[LazyTensor], selections: Sequence[Selection]
) -> dict[str, str | None]:
    """Keras reads `.weights.h5` by position, so the output must be one model's, with no gaps."""
    files = [selection.file for selection in selections]
    weights = [{name for name, t in file.tensors.items() if not t.is_optimizer} for file in files]
    for selection, names in zip(selections, weights, strict=True):
        if not isinstance(selection.file, keras3.Keras3File) or names != weights[0]:
            raise ValueError(
                f"Keras reads .weights.h5 by position, so it needs Keras 3 sources of one "
                f"structure, and {selection.label} is not. {_INSTEAD}"
            )
    if odd := weights[0] ^ {tensor.name for tensor, _ in lazy if not tensor.is_optimizer}:
        raise ValueError(
            f"Keras reads .weights.h5 by position, and {listing(sorted(odd))} would be missing or "
            f"out of place. {_INSTEAD}"
        )
    assert isinstance(files[0], keras3.Keras3File)
    return files[0].layers
