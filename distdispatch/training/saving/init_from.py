"""Gives a new run its first weights, from earlier runs or weights files."""

import dataclasses
import glob
import logging
from collections.abc import Sequence

import keras
import tensorflow as tf

from distdispatch import run_format
from distdispatch.step.tasks import Task, unique
from distdispatch.text import listing
from distdispatch.training.saving.directory import Saved
from distdispatch.training.saving.keys import model_keys
from distdispatch.training.saving.variables import Inventory, layout
from distdispatch.weights import layer_names
from distdispatch.weights.formats.detect import open_weights
from distdispatch.weights.formats.run import RunFile
from distdispatch.weights.loading.load import load_into
from distdispatch.weights.loading.targets import Loadable, Target
from distdispatch.weights.source import Source, Sources, as_sources
from distdispatch.weights.tensors import Tensor

_logger = logging.getLogger("distdispatch")


def initialize(tasks: Sequence[Task], sources: Sources) -> None:
    """Loads each source into every entry, in order, and lists what none of them holds.

    Raises:
        ValueError: A source matches nothing, does not fit, or its names are ambiguous.
    """
    inventory = Inventory(tasks)
    loaded: set[int | None] = set()
    for source in as_sources(sources):
        with open_weights(source.path) as file:
            run = file.files[0] if isinstance(file, RunFile) else None
            tensors = list(file.tensors.values())
        if run is not None and source == Source(source.path):
            found = _from_run(tasks, inventory, source, Saved.verified(run), tensors)
        else:
            found = _by_name(tasks, inventory, source, "error")
        if not found:
            names = (tensor.layer_name or tensor.name for tensor in tensors)
            raise ValueError(
                f"Nothing in init_from={str(source.path)!r} matches an entry. It holds "
                f"{listing(names)}. Rename them with dd.Source(path, rename=...)."
            )
        loaded |= found
    lacking = {
        task.name: [
            inventory.records[index]["name"]
            for index in map(inventory.index_of, task.variables)
            if index is not None and index not in loaded
        ]
        for task in tasks
    }
    if entries := [entry for entry, names in lacking.items() if names]:
        kept = dict.fromkeys(name for some in lacking.values() for name in some)
        _logger.warning(
            "init_from has nothing that fits %s of %s, which keep their initial values.",
            *(listing(kept), listing(entries, 64)),
        )


def _from_run(
    tasks: Sequence[Task], inventory: Inventory, source: Source, run: Saved, tensors: list[Tensor]
) -> set[int | None]:
    """An entry that the run had is taken whole. Others get the layers that have chosen names."""
    places: dict[int, int] = {}
    others = []
    for task in tasks:
        if (same := _same_entry(task.name, inventory, run)) is None:
            others.append(task)
        else:
            places |= same
    found: set[int | None] = set(places)
    if names := [glob.escape(tensor.name) for tensor in tensors if _has_own_name(tensor)]:
        found |= _by_name(others, inventory, dataclasses.replace(source, include=names), "skip")
    inventory.assign(run.values(places))
    return found


def _same_entry(entry: str, inventory: Inventory, run: Saved) -> dict[int, int] | None:
    """Returns `{index here: index in the run}`, or None unless the run has this very entry."""
    records = run.records
    then = _keys(entry, records, run.manifest["models"])
    now = _keys(entry, inventory.records, inventory.models)
    added = [inventory.records[index]["name"] for key, index in now.items() if key not in then]
    if not then or then.keys() - now.keys() or any("lora_" not in name for name in added):
        return None
    places = {now[key]: index for key, index in then.items()}
    fits = all(layout(inventory.records[i]) == layout(records[j]) for i, j in places.items())
    return places if fits else None


def _keys(entry: str, records: list[run_format.Record], models: list[dict]) -> dict[str, int]:
    keys = dict(model_keys(records, [model for model in models if model["entry"] == entry]))
    in_models = {weight["variable"] for model in models for weight in model["weights"]}
    for index, record in enumerate(records):
        if (record["role"], record["entry"]) == ("model", entry) and index not in in_models:
            keys[record["key"]] = index
    return keys


def _has_own_name(tensor: Tensor) -> bool:
    """Whether someone named a layer around it, and no other entry of the run used that name."""
    chain = tensor.place.chain if tensor.place and not tensor.is_optimizer else ()
    is_named = any(layer_names.is_identity(link, set()) for link in chain)
    return is_named and not chain[0].is_folder


def _by_name(
    tasks: Sequence[Task], inventory: Inventory, source: Source, on_mismatch: str
) -> set[int | None]:
    found: set[int | None] = set()
    for holder in unique(holder for task in tasks for holder in task.holders):
        if (target := _as_target(holder)) is not None:
            try:
                origin = load_into(target, source, on_mismatch=on_mismatch).origin
            except ValueError as error:
                if not str(error).startswith("Nothing in "):
                    raise
                continue
            variables = Target(target).variables
            found |= {inventory.index_of(v) for t, v in variables.items() if t.name in origin}
    return found


def _as_target(holder: object) -> "Loadable | None":
    if isinstance(holder, keras.Layer):
        return holder if holder.weights else None
    if isinstance(holder, (keras.Variable, tf.Variable)):
        return [holder]
    return holder if isinstance(holder, tf.Module) and holder.variables else None
