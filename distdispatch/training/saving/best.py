"""Where the weights of the best validation are kept."""

from collections.abc import Sequence

import numpy as np

from distdispatch import run_format
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.step.tasks import Task
from distdispatch.training.reporting.report import Best
from distdispatch.training.saving import variables
from distdispatch.training.saving.checkpoints import Checkpoints
from distdispatch.training.saving.directory import Saved
from distdispatch.training.saving.variables import Inventory


class BestWeights:
    """Keeps the models' weights in the run's directory or, without one, in memory."""

    def __init__(
        self, tasks: Sequence[Task], checkpoints: Checkpoints | None, exchange: Exchange
    ) -> None:
        self._tasks, self._checkpoints, self._exchange = tasks, checkpoints, exchange
        self._in_memory: dict[str, np.ndarray] = {}

    def keep(self, best: Best) -> None:
        inventory = Inventory(self._tasks)
        if self._checkpoints is None:
            keys = (record["key"] for record in inventory.records)
            self._in_memory = dict(zip(keys, inventory.values(), strict=True))
            return
        if self._checkpoints.directory.is_chief:
            # A checkpoint that is being written needs the weights that these would replace.
            self._checkpoints.writer.finish()
            manifest = {
                "step": best["step"],
                "best": best,
                "entries": [task.name for task in self._tasks],
                "variables": inventory.records,
                "models": inventory.models,
            }
            values = variables.checked(inventory.records, map(variables.read, inventory.variables))
            self._checkpoints.directory.write_best(manifest, values)
        self._exchange.share("saved")

    def restore(self, best: Best) -> None:
        """Assigns the weights. LoRA that was enabled since then is set to add nothing."""
        inventory = Inventory(self._tasks)
        indices = {record["key"]: index for index, record in enumerate(inventory.records)}
        if self._checkpoints is None:
            kept = set(self._in_memory)
            inventory.assign((indices[key], self._in_memory[key]) for key in kept & set(indices))
        else:
            path = run_format.checkpoint_path(self._checkpoints.directory.best, best["step"])
            if not path.exists():
                raise FileNotFoundError(f"The best weights, {path}, have been removed.")
            saved = Saved.verified(path)
            places = {record["key"]: index for index, record in enumerate(saved.records)}
            kept = set(places)
            inventory.assign(saved.values({indices[k]: places[k] for k in kept & set(indices)}))
        inventory.assign(
            (index, np.zeros(record["shape"], record["dtype"]))
            for index, record in enumerate(inventory.records)
            if record["key"] not in kept
            and record["name"].endswith("_b")
            and "lora_" in record["name"]
        )
