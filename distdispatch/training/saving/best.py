"""Where the weights of the best validation are kept."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from distdispatch import run_format
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.step.tasks import Task
from distdispatch.training.reporting.report import Best
from distdispatch.training.saving import variables
from distdispatch.training.saving.directory import RunDirectory, Saved
from distdispatch.training.saving.variables import Inventory


class BestWeights:
    """Keeps the models' weights in the run's directory or, without one, in memory."""

    def __init__(
        self, tasks: Sequence[Task], directory: RunDirectory | None, exchange: Exchange
    ) -> None:
        self._tasks, self._directory, self._exchange = tasks, directory, exchange
        self._in_memory: dict[str, np.ndarray] = {}
        self._verified: tuple[Path, int, int] | None = None  # A sound file, its size and its time.

    @property
    def are_saved(self) -> bool:
        return self._directory is not None

    def are_intact(self, best: Best) -> bool:
        """Whether the saved weights can be read. On a cluster, every worker must call it."""
        is_chief = self._directory is not None and self._directory.is_chief
        return bool(self._exchange.share(is_chief and self._can_read(best))[0])

    def keep(self, best: Best) -> None:
        inventory = Inventory(self._tasks)
        if self._directory is None:
            keys = (record["key"] for record in inventory.records)
            self._in_memory = dict(zip(keys, inventory.values(), strict=True))
            return
        if self._directory.is_chief:
            # A checkpoint that is being written needs the weights that these would replace.
            self._directory.writer.finish()
            manifest = {
                "step": best["step"],
                "best": best,
                "entries": [task.name for task in self._tasks],
                "variables": inventory.records,
                "models": inventory.models,
            }
            values = variables.checked(inventory.records, map(variables.read, inventory.variables))
            self._directory.write_best(manifest, values)
            self._verified = self._stamp(best)
        self._exchange.share("saved")

    def restore(self, best: Best) -> None:
        """Assigns the weights. LoRA that was enabled since then is set to add nothing."""
        inventory = Inventory(self._tasks)
        indices = {record["key"]: index for index, record in enumerate(inventory.records)}
        if self._directory is None:
            kept = set(self._in_memory)
            inventory.assign((indices[key], self._in_memory[key]) for key in kept & set(indices))
        else:
            path = self._path_of(best)
            if not path.exists():
                raise FileNotFoundError(f"The best weights, {path}, have been removed.")
            saved = Saved.verified(path)
            stored = {record["key"]: index for index, record in enumerate(saved.records)}
            kept = set(stored)
            inventory.assign(saved.values({indices[k]: stored[k] for k in kept & set(indices)}))
        inventory.assign(
            (index, np.zeros(record["shape"], record["dtype"]))
            for index, record in enumerate(inventory.records)
            if record["key"] not in kept
            and record["name"].endswith("_b")
            and "lora_" in record["name"]
        )

    def _can_read(self, best: Best) -> bool:
        try:
            if (stamp := self._stamp(best)) != self._verified:
                Saved.verified(self._path_of(best))
                self._verified = stamp
        except (FileNotFoundError, run_format.DamagedError):
            return False
        return True

    def _stamp(self, best: Best) -> tuple[Path, int, int]:
        path = self._path_of(best)
        status = path.stat()
        return path, status.st_size, status.st_mtime_ns

    def _path_of(self, best: Best) -> Path:
        assert self._directory is not None
        return run_format.checkpoint_path(self._directory.best, best["step"])
