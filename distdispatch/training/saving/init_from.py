"""Gives a new run its first weights, from earlier runs or weights files."""

import dataclasses
import glob
import logging
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from distdispatch import run_format
from distdispatch.step.tasks import Task, unique
from distdispatch.text import listing
from distdispatch.training.saving.directory import Saved
from distdispatch.training.saving.keys import model_keys
from distdispatch.training.saving.variables import Inventory, layout
from distdispatch.weights import layer_names
from distdispatch.weights.adapters import peft
from distdispatch.weights.formats.run import RunFile
from distdispatch.weights.loading import gaps, load
from distdispatch.weights.loading.target import Target
from distdispatch.weights.matching.match import NothingMatchesError
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Source, Sources, as_sources
from distdispatch.weights.tensors import Tensor

_logger = logging.getLogger("distdispatch")


def initialize(tasks: Sequence[Task], sources: Sources) -> None:
    """Loads each source into every entry, in order, and logs what none of them holds.

    Args:
        tasks: The run's entries.
        sources: Runs, weights files or `Source`s. Later ones win.

    Raises:
        ValueError: A source fills no layer, does not fit, or its names are ambiguous.
    """
    inventory = Inventory(tasks)
    loaded: set[int | None] = set()
    with peft.opened(as_sources(sources)) as selections:
        for selection in (selection for selection in selections if selection.base is None):
            loader = _Loader(inventory)
            source = selection.source
            if isinstance(selection.file, RunFile) and source == Source(source.path):
                loader.from_run(tasks, selection)
            else:
                adapters = [other for other in selections if other.base is selection]
                loader.by_matching(tasks, [selection, *adapters])
            if not loader.loaded:
                raise NothingMatchesError(
                    f"Nothing in init_from={selection.label!r} fits an entry. {loader.reason}"
                )
            loaded |= loader.loaded
    _log_the_rest(tasks, inventory, loaded)


class _Loader:
    """Loads one source.

    Attributes:
        loaded: The inventory's indices of the variables that it has filled.
        reason: Why it filled none, if so.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.loaded: set[int | None] = set()
        self.reason = (
            "It has no entry of the same name and layers, and no layer with a given name. Take "
            "one of its entries with dd.Source(path, include='ENTRY/*')."
        )

    def from_run(self, tasks: Sequence[Task], selection: Selection) -> None:
        """An entry that the run had is taken whole. Others get the layers that have given names."""
        run = Saved.verified(selection.file.files[0])
        same = {task.name: _same_entry(task.name, self._inventory, run) for task in tasks}
        others = [task for task in tasks if same[task.name] is None]
        if names := [glob.escape(t.name) for t in selection.chosen if _has_own_name(t)]:
            with _narrowed(selection, names) as named:
                self.by_matching(others, [named], skip_resized=True)
        places = {here: there for some in same.values() for here, there in (some or {}).items()}
        self._inventory.assign(run.values(places))
        self.loaded |= places.keys()
        # The matchers fold adapters in, or rescale them, where an entry has other LoRA settings.
        for task in tasks:
            if same[task.name] and _has_other_adapters(task.name, self._inventory, run):
                with _narrowed(selection, [f"{glob.escape(task.name)}/*"]) as entry:
                    self.by_matching([task], [entry])

    def by_matching(
        self, tasks: Sequence[Task], selections: Sequence[Selection], skip_resized: bool = False
    ) -> None:
        """Loads as `load_into` does. An entry that has none of the layers is left as it is."""
        for target in _targets(tasks):
            try:
                found = load.prepare(target, selections, on_conflict="last", skip=skip_resized)
            except NothingMatchesError as error:
                self.reason = str(error)
                continue
            if skip_resized:
                self._leave_out_resized(found, target)
            found.require_fit(remedy="Exclude them, with init_from=dd.Source(path, exclude=...)")
            self.loaded |= {self._inventory.index_of(target.variables[v]) for v in found.values}
            target.assign(found.values)

    def _leave_out_resized(self, found: load.Load, target: Target) -> None:
        """A layer of another size is a new layer, so it takes not even a bias that fits."""
        skipped = set(found.report.skipped)
        layers = {gaps.layer_of(v) for v in target.tensors if v.name in skipped} - {""}
        found.values = {v: x for v, x in found.values.items() if gaps.layer_of(v) not in layers}
        found.gaps = [gap for gap in found.gaps if gap.layer not in layers]
        if skipped:
            self.reason = f"It holds {listing(found.report.skipped)} with other shapes."
            _logger.warning("init_from leaves out the layers that changed size. %s", self.reason)


def _narrowed(selection: Selection, patterns: Sequence[str]) -> Selection:
    return Selection(dataclasses.replace(selection.source, include=patterns), selection.file)


def _same_entry(entry: str, inventory: Inventory, run: Saved) -> dict[int, int] | None:
    """Returns `{index here: index in the run}` if the run has this entry, adapters aside."""
    then = _keys(entry, run.records, run.manifest["models"])
    now = _keys(entry, inventory.records, inventory.models)
    alike = {
        key
        for key in then.keys() & now.keys()
        if layout(run.records[then[key]]) == layout(inventory.records[now[key]])
    }
    differing = (then.keys() | now.keys()) - alike
    if not alike or any("/lora_" not in key for key in differing):
        return None
    return {now[key]: then[key] for key in alike}


def _has_other_adapters(entry: str, inventory: Inventory, run: Saved) -> bool:
    """Whether the run has adapters that the entry lacks, or has with another rank or alpha."""

    def adapters(records: list[run_format.Record], models: list[dict]) -> dict[str, object]:
        scales = {w["variable"]: w.get("lora_scale") for model in models for w in model["weights"]}
        return {
            key: (layout(records[index]), scales.get(index))
            for key, index in _keys(entry, records, models).items()
            if "/lora_" in key
        }

    now = adapters(inventory.records, inventory.models)
    then = adapters(run.records, run.manifest["models"])
    return any(now.get(key) != adapter for key, adapter in then.items())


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
    is_named = any(layer_names.is_chosen(link, set()) for link in chain)
    return is_named and not chain[0].is_folder


def _targets(tasks: Sequence[Task]) -> Iterator[Target]:
    for holder in unique(holder for task in tasks for holder in task.holders):
        if isinstance(holder, (keras.Variable, tf.Variable)):
            yield Target([holder])
        elif isinstance(holder, keras.Layer):
            if holder.weights:
                yield Target(holder)
        elif isinstance(holder, tf.Module) and holder.variables:
            yield Target(holder)


def _log_the_rest(tasks: Sequence[Task], inventory: Inventory, loaded: set[int | None]) -> None:
    for task in tasks:
        indices = [i for i in map(inventory.index_of, task.variables) if i is not None]
        if names := [inventory.records[i]["name"] for i in indices if i not in loaded]:
            _logger.info(
                "init_from has nothing for %s of %r, which keep their initial values.",
                listing(names),
                task.name,
            )
