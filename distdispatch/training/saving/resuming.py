"""Hands a checkpoint's variables to a program that is started again from the top.

Such a program first repeats what it did before the checkpoint: its calls of `train` have nothing
left to do, and it freezes, compiles and enables LoRA in between. Each variable gets its value when
it appears, and what is still amiss is judged only before the first new step.
"""

import logging
from collections.abc import Callable, Iterable

import tensorflow as tf

from distdispatch.run_format import Record
from distdispatch.text import listing
from distdispatch.training.saving.changes import Changes
from distdispatch.training.saving.directory import Saved
from distdispatch.training.saving.keys import is_learning_rate
from distdispatch.training.saving.rate_settings import SavedRate, Setting
from distdispatch.training.saving.variables import Inventory, in_words, layout

_logger = logging.getLogger("distdispatch")
_REPEAT_IT = (
    "Make the same change before training on; a dd.Callback can repeat its change in set_state."
)


class Resumption:
    """Lasts from opening a checkpoint to the first step after it."""

    def __init__(self, saved: Saved, changes: Changes) -> None:
        self.saved = saved
        self.step: int = saved.manifest["step"]
        self._changes = changes
        self._records = saved.records
        self._indices = {r["key"]: index for index, r in enumerate(self._records)}
        self._optimizers = saved.manifest.get("optimizers", {})
        self._restored: dict[str, tf.Variable] = {}

    def difference(self, inventory: Inventory) -> str | None:
        """Says how the saved models differ from these, apart from what may be added later."""
        saved, here = _of_models(self._records), _of_models(inventory.records)
        for key in [*(key for key in here if key in saved), *saved, *here]:
            then, now = saved.get(key), here.get(key)
            if then and now and layout(then) == layout(now):
                continue
            if (then and now) or not _may_come_late(then or here[key]):
                return f"it has {in_words(then)} where this run has {in_words(now)}"
        return None

    def hand_out(self, inventory: Inventory) -> None:
        """Restores the variables and optimizers that have appeared since the last call."""
        if difference := self.difference(inventory):
            raise ValueError(f"{self.saved.path} does not fit the models: {difference}.")
        optimizers = {entry for entry in inventory.optimized if self._is_saved(entry, inventory)}
        places = self._claim(
            inventory, lambda record: record["role"] != "optimizer" or record["entry"] in optimizers
        )
        rates = {i: places.pop(i) for i in list(places) if is_learning_rate(inventory.records[i])}
        inventory.assign(self.saved.values(places))
        for index, value in self.saved.values(rates):
            settings = self._records[rates[index]].get("settings")
            rate = self._changes.rates[id(inventory.variables[index])]
            rate.saved = SavedRate(float(value), settings and [Setting(*s) for s in settings])  # type: ignore[arg-type]
            rate.rewind(self._changes.step)

    def hand_out_weights(self, inventory: Inventory) -> None:
        """Restores the new weights that fit. Any that do not are for `hand_out` to refuse."""

        def fits(record: Record) -> bool:
            return layout(record) == layout(self._records[self._indices[record["key"]]])

        inventory.assign(self.saved.values(self._claim(inventory, fits)))

    def hand_out_again(self, inventory: Inventory) -> None:
        """Undoes what the program did to the weights between its phases, such as `restore_best`.

        The checkpoint has that already, and the steps after it.
        """
        for key in _of_models(inventory.records):
            self._restored.pop(key, None)
        self.hand_out(inventory)

    def finish(self, inventory: Inventory, has_callbacks: bool) -> list[str]:
        """Settles the variables for the first new step. Returns the entries that go on as saved.

        Raises:
            ValueError: The program has not repeated a change that the checkpoint depends on.
        """
        here = _of_models(inventory.records)
        for key, record in _of_models(self._records).items():
            if key not in here:
                raise ValueError(
                    f"{self.saved.path} has {in_words(record)}, which the model lacks. It was "
                    f"added during the run, as by enable_lora. {_REPEAT_IT}"
                )
        restored = [entry for entry in inventory.optimized if self._is_saved(entry, inventory)]
        self._judge_optimizers([e for e in inventory.optimized if e not in restored], inventory)
        if self._changes.step < self.step:
            self._mention_changed_layers(here.values())
            if self._changes.step:
                self.hand_out_again(inventory)
        self.hand_out(inventory)
        for rate in self._changes.rates.values():
            rate.go_on(self.step, has_callbacks)
        generations = self._changes.generations
        generations.update({e: max(n, self._generation(e)) for e, n in generations.items()})
        return restored

    def _claim(self, inventory: Inventory, is_wanted: Callable[[Record], bool]) -> dict[int, int]:
        """Returns `{index here: saved index}` for the variables that are yet to be restored."""
        places = {}
        for index, record in enumerate(inventory.records):
            key, variable = record["key"], inventory.variables[index]
            is_new = key in self._indices and self._restored.get(key) is not variable
            if is_new and is_wanted(record):
                places[index] = self._indices[key]
                self._restored[key] = variable
        return places

    def _generation(self, entry: str) -> int:
        return int(self._optimizers[entry]["generation"]) if self._optimizers else 0

    def _is_saved(self, entry: str, inventory: Inventory) -> bool:
        """Whether the entry's optimizers can be the ones whose state the checkpoint has."""
        if self._changes.generations[entry] > self._generation(entry):
            return False
        if self._optimizers and self._optimizers[entry]["variables"] != inventory.optimized[entry]:
            return False
        return _slots(self._records, entry) == _slots(inventory.records, entry)

    def _judge_optimizers(self, entries: list[str], inventory: Inventory) -> None:
        generations = self._changes.generations
        if behind := [entry for entry in entries if generations[entry] < self._generation(entry)]:
            raise ValueError(
                f"{listing(behind)} had been compiled again by step {self.step}, and now has "
                f"another optimizer or other layers to train. {_REPEAT_IT} Or start a new "
                "directory from this one, with init_from."
            )
        changed = [e for e in entries if generations[e] == self._generation(e)]
        # A restored optimizer may since have taken on unfrozen layers, or passed to the next entry
        # that shares it. It has its state all the same.
        restored = set(map(id, self._restored.values()))
        has_state: dict[str | None, bool] = {}
        for record, variable in zip(inventory.records, inventory.variables, strict=True):
            if record["role"] == "optimizer":
                has_state.setdefault(record["entry"], id(variable) in restored)
        if changed := [entry for entry in changed if not has_state.get(entry, True)]:
            _logger.warning(
                "The optimizer of %s is of another kind than at step %d, or trains other layers, "
                "so its state starts afresh.",
                *(listing(changed), self.step),
            )

    def _mention_changed_layers(self, records: Iterable[Record]) -> None:
        saved = _of_models(self._records)
        changed = [
            record["name"]
            for record in records
            if record["key"] not in saved
            or saved[record["key"]].get("trained", record["trained"]) != record["trained"]
        ]
        if changed:
            _logger.warning(
                "The run goes on with %s added, frozen or unfrozen since its checkpoint.",
                listing(changed),
            )


def _of_models(records: Iterable[Record]) -> dict[str, Record]:
    return {record["key"]: record for record in records if record["role"] in ("model", "seed")}


def _slots(records: Iterable[Record], entry: str) -> dict[str, tuple[list[int], str]]:
    """An optimizer has no variable for its rate under a schedule, so the rate is left out."""
    own = [r for r in records if r["role"] == "optimizer" and r["entry"] == entry]
    return {record["key"]: layout(record) for record in own if not is_learning_rate(record)}


def _may_come_late(record: Record) -> bool:
    return record.get("late", False) or record["name"].rpartition("/")[2].startswith("lora_")
