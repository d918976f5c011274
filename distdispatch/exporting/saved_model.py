"""One SavedModel for all entries, in a folder that appears whole or not at all."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import keras
import tensorflow as tf

from distdispatch import atomic
from distdispatch.compat import graphs, saved_models
from distdispatch.compat import keras as keras_compat
from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch, Specs, on_host
from distdispatch.devices.replicas import Replicas
from distdispatch.exporting import signatures
from distdispatch.registry import as_registry
from distdispatch.step.objective import Objective
from distdispatch.terminal import progress_bar
from distdispatch.text import listing, suggestion

_CONTENTS = {saved_models.GRAPH_FILE, "fingerprint.pb", "keras_metadata.pb", "variables", "assets"}


def export(
    entries: Mapping[str, keras.Model | Objective],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    inputs: Mapping[str, Specs | Batch] | None = None,
    files: Mapping[str, bytes] | None = None,
) -> None:
    """Writes one SavedModel, with a signature for each entry under the entry's name.

    It holds one copy of each weight that a prediction reads, and nothing of the optimizers, the
    strategy or the devices. On a cluster only the chief writes.

    Args:
        entries: Keras models, and `Objective`s that have a `predict_fn`.
        path: The folder to make. It appears whole or not at all.
        overwrite: Whether to replace a SavedModel that is there. Nothing else is ever replaced.
        inputs: `{name: inputs}`, as one batch or as `tf.TensorSpec`s, for the entries that have no
            `keras.Input`. The batch axis is left open, and so is a batch's length.
        files: `{name: content}` of files to put beside it, such as labels.

    Raises:
        FileExistsError: `path` is taken.
        TypeError: An entry is of another kind, or takes or returns ragged or sparse tensors.
        ValueError: An entry has nothing to predict with, unknown inputs, or calls Python.

    >>> model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(2)])
    >>> dd.export({"a": model}, "exported")
    >>> tf.saved_model.load("exported").signatures["a"](x=tf.ones((5, 3)))["output_0"].shape
    TensorShape([5, 2])
    """
    registry, inputs = as_registry(entries), {} if inputs is None else inputs
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be {{name: inputs}}; got a {type(inputs).__name__}.")
    for name in (name for name in inputs if name not in registry):
        hint = suggestion(str(name), registry)
        raise ValueError(f"inputs has {name!r}, which is not an entry. {hint}")
    if not _is_chief(registry):
        return
    files = files or {}
    for name in (name for name in files if name in _CONTENTS or Path(name).name != name):
        raise ValueError(f"files has {name!r}. Give a plain name that the SavedModel does not use.")
    folder = checked_folder(path, overwrite, files)
    with graphs.at_top_level(), on_host(), progress_bar(len(registry) + 1) as begin:
        traced, seeds = {}, keras.random.SeedGenerator()  # A trace does not keep the seeds alive.
        with keras_compat.global_seeds_from(seeds):
            for name, target in registry.items():
                begin(f"tracing {name!r}")
                traced[name] = signatures.trace(name, target, inputs.get(name))
        begin(f"writing {folder.name}")
        with atomic.naming(folder), _becoming(folder, overwrite, files) as temporary:
            for name, content in files.items():
                (temporary / name).write_bytes(content)
            try:
                saved_models.write(traced, temporary)
            except tf.errors.OpError as error:  # As from a full disk.
                raise OSError(errno.EIO, error.message) from error


def checked_folder(path: str | os.PathLike[str], overwrite: bool, files: Iterable[str]) -> Path:
    """Returns the folder to write, and raises unless it is free or may be replaced."""
    if "://" in os.fspath(path):
        raise ValueError(f"path must be a local or mounted folder; got {path!r}.")
    folder = Path(path).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a SavedModel is a folder. Choose another.")
    names = set(os.listdir(folder)) if folder.exists() else set()
    if others := names - {*_CONTENTS, *files} if saved_models.GRAPH_FILE in names else names:
        raise FileExistsError(
            f"{folder} holds {listing(sorted(others))}, which an export would delete. Choose a "
            "new folder."
        )
    if names and not overwrite:
        raise FileExistsError(
            f"{folder} holds a SavedModel already. Choose another folder, or replace it with "
            "overwrite=True (--overwrite)."
        )
    return folder


def _is_chief(entries: Mapping[str, keras.Model | Objective]) -> bool:
    holders = (h for e in entries.values() for h in (e.trains if isinstance(e, Objective) else [e]))
    variables = (variable for holder in holders for variable in scopes.variables_of(holder))
    return Replicas(scopes.choose_strategy(None, variables)).place[0] == 0


@contextlib.contextmanager
def _becoming(folder: Path, overwrite: bool, files: Iterable[str]) -> Iterator[Path]:
    """Gives a temporary folder, which takes the place of `folder` if nothing fails."""
    new, old = (folder.with_name(f".tmp-{uuid.uuid4().hex}") for _ in range(2))
    new.mkdir(parents=True)
    try:
        yield new
        if checked_folder(folder, overwrite, files).exists():
            folder.rename(old)  # No folder can be renamed over one that has files.
        atomic.publish(new, folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
