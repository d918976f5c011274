"""Restores a checkpoint's variables in a program that is started again from the top.

Such a program first repeats what it did before the checkpoint: its calls of `train` have nothing
left to do, and it freezes, compiles and enables LoRA in between. Each variable gets its value when
it appears, and what still does not fit is judged only before the first new step.
"""

import logging
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from distdispatch.run_format import Record
from distdispatch.step.optimizers import MISSED_STEPS
from distdispatch.text import listing
from distdispatch.training.saving.directory import Saved
from distdispatch.training.saving.keys import OPTIMIZER_ROLES, is_learning_rate
from distdispatch.training.saving.phases import Phases
from distdispatch.training.saving.rate_settings import SavedRate, Setting
from distdispatch.training.saving.variables import Inventory, in_words, layout

_logger = logging.getLogger("distdispatch")
_REPEAT_IT = (
    "Make the same change before training on; a dd.Callback can repeat its change in set_state."
)


def difference(saved: Sequence[Record], present: Sequence[Record]) -> str | None:
    """Says how the saved models differ from the present ones, apart from what may come later."""
    before, here = _of_models(saved), _of_models(present)
    for key in [*(key for key in here if key in before), *before, *here]:
        then, now = before.get(key), here.get(key)
        if then and now and layout(then) == layout(now):
            continue
        if (then and now) or not _may_come_late(then or here[key]):
            return f"it has {in_words(then)} where this run has {in_words(now)}"
    return None


class Resumption:
    """Lasts from opening a checkpoint to the first step after it."""

    def __init__(self, saved: Saved, phases: Phases) -> None:
        self._saved, self._phases = saved, phases
        self._step: int = saved.manifest["step"]
        self._records = saved.records
        self._indices = {r["key"]: index for index, r in enumerate(self._records)}
        self._optimizers = phases.saved["optimizers"]
        self._restored: dict[str, tf.Variable] = {}

    def restore_new_variables(self, inventory: Inventory) -> None:
        """Restores the variables and optimizers that have appeared since the last call."""
        if cause := difference(self._records, inventory.records):
            raise ValueError(f"{self._saved.path} does not fit the models: {cause}.")
        owners = {_owner(r) for r in inventory.records if r["role"] in OPTIMIZER_ROLES}
        fitting = {owner for owner in owners if self._has_state_of(*owner, inventory)}

        def is_wanted(record: Record) -> bool:
            if record["role"] == "captured":
                return self._is_same_captured(record)
            return record["role"] not in OPTIMIZER_ROLES or _owner(record) in fitting

        indices = self._take_new(inventory, is_wanted)
        rates = {i: indices.pop(i) for i in list(indices) if is_learning_rate(inventory.records[i])}
        inventory.assign(self._saved.values(indices))
        for index, value in self._saved.values(rates):
            settings = self._records[rates[index]]["settings"]
            rate = self._phases.rates[id(inventory.variables[index])]
            rate.saved = SavedRate(float(value), settings and [Setting(*s) for s in settings])  # type: ignore[arg-type]
            rate.rewind(self._phases.step)

    def restore_new_weights(self, inventory: Inventory) -> None:
        """Restores the new weights that fit. `restore_new_variables` refuses any that do not."""
        inventory.assign(self._saved.values(self._take_new(inventory, self._has_same_layout)))

    def skip_to(self, step: int) -> None:
        """Stands in for the steps up to `step`, which the checkpoint already has.

        That undoes what the program did to the weights before them, such as `load_weights` or
        `restore_best`: the checkpoint has that too.
        """
        for rate in self._phases.rates.values():
            rate.rewind(step)
        inventory = self._phases.inventory()
        for record in inventory.records:
            # Assigned weights also become their own moving averages.
            if record["role"] not in OPTIMIZER_ROLES or record["name"].endswith("_average"):
                self._restored.pop(record["key"], None)
        self.restore_new_variables(inventory)

    def finish(self, has_callbacks: bool) -> None:
        """Settles the variables for the first new step.

        Raises:
            ValueError: The program has not repeated a change that the checkpoint depends on.
        """
        phases, inventory = self._phases, self._phases.inventory()
        here = _of_models(inventory.records)
        for key, record in _of_models(self._records).items():
            if key not in here:
                raise ValueError(
                    f"{self._saved.path} has {in_words(record)}, which the model lacks. It was "
                    f"added during the run, as by enable_lora. {_REPEAT_IT}"
                )
        restored = [e for e in inventory.optimized if self._has_state_of("optimizer", e, inventory)]
        self._judge_optimizers([e for e in inventory.optimized if e not in restored], inventory)
        self._require_idle_optimizers()
        self._mention_changed_captured(inventory.records)
        if phases.step < self._step:
            self._mention_changed_layers(here.values())
            self.skip_to(self._step)
        else:
            self.restore_new_variables(inventory)
        for rate in phases.rates.values():
            rate.go_on(self._step, has_callbacks)
        for entry, generation in phases.generations.items():
            phases.generations[entry] = max(generation, self._optimizers[entry]["generation"])
        self._mention_changed_rates(restored)

    def _take_new(
        self, inventory: Inventory, is_wanted: Callable[[Record], bool]
    ) -> dict[int, int]:
        """Returns `{index here: saved index}` for the variables that are yet to be restored."""
        indices = {}
        for index, record in enumerate(inventory.records):
            key, variable = record["key"], inventory.variables[index]
            is_new = key in self._indices and self._restored.get(key) is not variable
            if is_new and is_wanted(record):
                indices[index] = self._indices[key]
                self._restored[key] = variable
        return indices

    def _saved_record(self, record: Record) -> Record:
        return self._records[self._indices[record["key"]]]

    def _has_same_layout(self, record: Record) -> bool:
        return layout(record) == layout(self._saved_record(record))

    def _is_same_captured(self, record: Record) -> bool:
        """One that appears after the checkpoint's step belongs to a later phase."""
        starts_alike = record.get("initial") == self._saved_record(record).get("initial")
        return self._phases.step < self._step and self._has_same_layout(record) and starts_alike

    def _has_state_of(self, role: str, entry: str, inventory: Inventory) -> bool:
        """Whether the optimizers under `entry` can be the ones whose state the checkpoint has."""
        if role == "optimizer":
            saved = self._optimizers[entry]
            if self._phases.generations[entry] > saved["generation"]:
                return False
            if saved["variables"] not in (None, inventory.optimized[entry]):
                return False
        then, now = _slots(self._records, role, entry), _slots(inventory.records, role, entry)
        return then.keys() == now.keys() and all(
            layout(then[key]) == layout(record) and then[key]["kind"] in (None, record["kind"])
            for key, record in now.items()
        )

    def _judge_optimizers(self, entries: list[str], inventory: Inventory) -> None:
        """Refuses, or warns of, the entries whose optimizers are not the checkpoint's."""
        ahead = {
            e: self._phases.generations[e] - self._optimizers[e]["generation"] for e in entries
        }
        if behind := [entry for entry in entries if ahead[entry] < 0]:
            raise ValueError(
                f"{listing(behind)} had been compiled again by step {self._step}, and now has "
                f"another optimizer or other layers to train. {_REPEAT_IT} Or start a new "
                "directory from this one, with init_from."
            )
        # A restored optimizer may since have taken on unfrozen layers, or passed to the next entry
        # that shares it. It has its state all the same.
        restored = set(map(id, self._restored.values()))
        has_state: dict[str | None, bool] = {}
        for record, variable in zip(inventory.records, inventory.variables, strict=True):
            if record["role"] == "optimizer":
                has_state.setdefault(record["entry"], id(variable) in restored)
        if changed := [e for e in entries if ahead[e] == 0 and not has_state.get(e, True)]:
            _logger.warning(
                "The optimizer of %s is of another kind than at step %d, or trains other layers, "
                "so its state starts afresh.",
                listing(changed),
                self._step,
            )

    def _require_idle_optimizers(self) -> None:
        """One that the program compiles only later could not be told from a new optimizer."""
        saved = {_owner(r)[1] for r in self._records if r["role"] == "idle_optimizer"}
        if unclaimed := saved - self._phases.retired:
            entries = sorted({label.rpartition("@")[0] for label in unclaimed})
            raise ValueError(
                f"{self._saved.path} has the state of an optimizer that {listing(entries)} used "
                "earlier, and that the program has not trained with since it started again. That "
                "state would be lost. Switch optimizers between calls of train, one call for each "
                "turn, and not in a callback; the run then goes on from this checkpoint. Or start "
                "a new directory from this one, with init_from."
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

    def _mention_changed_captured(self, records: Iterable[Record]) -> None:
        for record in records:
            if "initial" in record and record["key"] in self._indices:
                then = self._saved_record(record).get("initial", record["initial"])
                if then != record["initial"]:
                    _logger.warning(
                        "The program now starts the variable %r at %.5g and not at %.5g, so it "
                        "does not get the checkpoint's value.",
                        record["name"],
                        record["initial"],
                        then,
                    )

    def _mention_changed_rates(self, entries: Sequence[str]) -> None:
        had, has = self._phases.saved["learning_rates"], self._phases.learning_rates()
        changed: dict[tuple[str, str], list[str]] = {}
        for entry in entries:
            if entry in had and entry in has:
                now, then = _rate_in_words(has[entry]), _rate_in_words(had[entry])
                if now != then:
                    changed.setdefault((now, then), []).append(entry)
        for (now, then), names in changed.items():
            _logger.warning(
                "The learning rate of %s is now %s, as the program says; the checkpoint had %s.",
                listing(names),
                now,
                then,
            )


def _of_models(records: Iterable[Record]) -> dict[str, Record]:
    return {record["key"]: record for record in records if record["role"] in ("model", "seed")}


def _owner(record: Record) -> tuple[str, str]:
    return record["role"], record["entry"] or ""


def _slots(records: Iterable[Record], role: str, entry: str) -> dict[str, Record]:
    """Leaves out what an optimizer may lack: a rate under a schedule, and missed steps."""
    own = (r for r in records if _owner(r) == (role, entry) and not is_learning_rate(r))
    return {record["key"]: record for record in own if not record["name"].endswith(MISSED_STEPS)}


def _may_come_late(record: Record) -> bool:
    return record.get("late", False) or record["name"].rpartition("/")[2].startswith("lora_")


def _rate_in_words(rate: float | dict[str, float]) -> str:
    parts = rate.values() if isinstance(rate, dict) else [rate]
    return " and ".join(f"{part:.5g}" for part in parts)
