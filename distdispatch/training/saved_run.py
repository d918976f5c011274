"""Gives entries the weights of a run's directory, which is only read, and may be in use."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import keras
import msgspec
import tensorflow as tf

from distdispatch import run_format
from distdispatch.data.sources import Data
from distdispatch.options import Options
from distdispatch.policies import Policy
from distdispatch.run_format import Checkpoint, DamagedError, Manifest
from distdispatch.step.averages import Averages
from distdispatch.step.objective import Objective
from distdispatch.training.reporting.report import Best
from distdispatch.training.saving import migrations, resuming
from distdispatch.training.saving.phases import Phases
from distdispatch.training.saving.variables import Inventory, in_words, layout
from distdispatch.training.trainer import Trainer

_logger = logging.getLogger("distdispatch")


@dataclasses.dataclass(frozen=True)
class Loaded:
    """Which weights the models hold.

    Attributes:
        best: The validation that they won, or None if they are the last.
    """

    step: int
    best: Best | None


class RunReader(Trainer):
    """A Trainer to evaluate a job with. It has no directory of its own, which it would lock."""

    def __init__(
        self,
        registry: Mapping[str, keras.Model | Objective],
        data: Data,
        strategy: tf.distribute.Strategy,
        policy: Policy | None,
        options: Options,
    ) -> None:
        options = dataclasses.replace(options, directory=None, engine=Options.engine)
        super().__init__(registry, data, strategy=strategy, policy=policy, **vars(options))
        self._registry = dict(registry)

    def load(self, directory: Path) -> Loaded:
        """Leaves the variables as the run's own final evaluation has them.

        That is the last checkpoint, with its moving averages in the models, and over that the best
        weights, if there are any.

        Raises:
            ValueError: The run has no sound checkpoint, or its models are not these.
        """
        best = _load_newest(directory / run_format.BEST, self._load_best)
        last = _load_newest(directory, functools.partial(self._load_last, with_weights=not best))
        if (loaded := best or last) is None:
            raise ValueError(f"{directory} has no checkpoint that can be read.")
        return loaded

    def _load_best(self, file: Checkpoint, manifest: Manifest) -> Loaded | None:
        if "best" not in manifest:
            return None  # Another run is in the folder.
        with file.parsing():
            best = msgspec.convert(manifest["best"], Best)
        inventory = Inventory(self._tasks)
        _require_same_models(file, manifest, inventory)
        _assign(file, manifest, inventory, {"model"})
        return Loaded(manifest["step"], best)

    def _load_last(self, file: Checkpoint, manifest: Manifest, with_weights: bool) -> Loaded | None:
        if "best" in manifest:
            return self._load_best(file, manifest)  # The best weights' own folder was named.
        inventory = Phases(self._registry, self._tasks, self._stepper.seeds).inventory()
        _assign(file, manifest, inventory, {"seed", "captured"})
        if with_weights:
            _require_same_models(file, manifest, inventory)
            _assign(file, manifest, inventory, {"model"})
            if any(map(_is_average, manifest["variables"])):
                _require_same_averages(file, manifest, inventory)
                _assign(file, manifest, inventory, {"optimizer"})
                Averages(self._tasks).put_in()
        return Loaded(manifest["step"], None)


def _load_newest(
    folder: Path, load: Callable[[Checkpoint, Manifest], Loaded | None]
) -> Loaded | None:
    for path in _newest_first(folder):
        try:
            # An open file stays readable when a live run deletes it.
            with contextlib.closing(Checkpoint(path)) as file:
                return load(file, migrations.upgraded_manifest(file))
        except FileNotFoundError:
            continue
        except DamagedError as error:
            _logger.warning("%s Trying the checkpoint before it.", error)
    return None


def _newest_first(folder: Path) -> Iterator[Path]:
    """Looks again after each, since a live run may have replaced all that were there."""
    tried: set[Path] = set()
    while paths := [p for p in run_format.list_checkpoints(folder) if p not in tried]:
        tried.add(paths[0])
        if paths[0].is_file():
            yield paths[0]


def _assign(file: Checkpoint, manifest: Manifest, inventory: Inventory, roles: set[str]) -> None:
    stored = {r.get("key"): (index, layout(r)) for index, r in enumerate(manifest["variables"])}
    inventory.assign(
        (index, file.array(stored[record["key"]][0]))
        for index, record in enumerate(inventory.records)
        if record["role"] in roles and stored.get(record["key"], (0, None))[1] == layout(record)
    )


def _require_same_models(file: Checkpoint, manifest: Manifest, inventory: Inventory) -> None:
    with file.parsing():
        then = {r["key"]: r for r in manifest["variables"] if r["role"] == "model"}
    now = {record["key"]: record for record in inventory.records if record["role"] == "model"}
    if cause := resuming.difference(list(then.values()), list(now.values())):
        raise ValueError(
            f"{file.path} does not fit the recipe's models: {cause}. Use the recipe and the flags "
            "that it was trained with."
        )
    for key in (key for key in then if key not in now):
        raise ValueError(
            f"{file.path} has {in_words(then[key])}, which was added during the run, as by "
            "enable_lora. Use a recipe that builds the models with it."
        )


def _require_same_averages(file: Checkpoint, manifest: Manifest, inventory: Inventory) -> None:
    """An average is known only by its place in its optimizer."""

    def averages(records: list[run_format.Record]) -> Mapping[str, object]:
        return {record["key"]: layout(record) for record in filter(_is_average, records)}

    with file.parsing():
        optimizers = manifest["state"]["phases"]["optimizers"]
        are_same = averages(manifest["variables"]) == averages(inventory.records) and all(
            optimizers[entry]["variables"] in (None, keys)
            for entry, keys in inventory.optimized.items()
        )
    if not are_same:
        raise ValueError(
            f"{file.path} has moving averages (use_ema), and the recipe's optimizers have none, or "
            "train other layers. Use a recipe that compiles the models as they were at that step."
        )


def _is_average(record: run_format.Record) -> bool:
    return record["role"] == "optimizer" and record["name"].endswith("_average")
