"""Saves a run's variables and the state of its parts, and restores them."""

import contextlib
import copy
import logging
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import msgspec
import numpy as np

from distdispatch.devices.cluster.messages import Exchange
from distdispatch.policies.picker import Picker
from distdispatch.run_format import Manifest
from distdispatch.text import listing
from distdispatch.training.run_state import RunState
from distdispatch.training.saving import resuming, variables
from distdispatch.training.saving.directory import RunDirectory, Saved
from distdispatch.training.saving.phases import Phases
from distdispatch.training.saving.positions import Positions

_logger = logging.getLogger("distdispatch")
# A smaller checkpoint is written in hundredths of a second, and so is on disk before the next step.
BACKGROUND_BYTES = 16 << 20


class Stateful(Protocol):
    """A part of a run that the checkpoint keeps."""

    def get_state(self) -> Any:
        """Returns JSON, in which arrays and bytes may stand too.

        A checkpoint whose state is not of this method's annotated type is a damaged one.
        """

    def set_state(self, state: Any) -> None:
        """Takes back what `get_state` returned."""


class Checkpoints:
    """On a cluster, every worker makes the same calls.

    Args:
        directory: Where the checkpoints are.
        run_state: The step and the counts.
        picker: The run's identity, and what its policy has learned.
        phases: The variables, and how the program has changed them.
        positions: How far the sources have been read.
        others: The other parts to keep, by name.
        pending: Returns the hooks that are still due. A step is saved again if they have changed.
        exchange: Talks to the other workers.
    """

    def __init__(
        self,
        directory: RunDirectory,
        *,
        run_state: RunState,
        picker: Picker,
        phases: Phases,
        positions: Positions,
        others: Mapping[str, Stateful],
        pending: Callable[[], list[str]],
        exchange: Exchange,
    ) -> None:
        self._directory, self._writer, self._exchange = directory, directory.writer, exchange
        self._run_state, self._picker, self._pending = run_state, picker, pending
        self._phases, self._positions = phases, positions
        self._parts: dict[str, Stateful] = {
            "totals": run_state,
            "picker": picker,
            "phases": phases,
            "positions": positions,
            **others,
        }
        self._absent_parts: Manifest = {}  # The saved state of parts that this Trainer lacks.
        self._resumption: resuming.Resumption | None = None
        self._has_stepped = False
        self._last_saved: tuple[int, list[str]] | None = None
        self._spare: list[np.ndarray] = []  # The arrays of the last write, once it has ended.

    def restore(self) -> bool:
        """Restores the newest sound checkpoint, and returns whether there was one.

        Raises:
            ValueError: The directory holds another run, or only damaged checkpoints.
            BlockingIOError: It is in use.
        """
        with self._directory.locked():
            saved = self._directory.read_newest(self._check_types)
            self._exchange.require_same(
                {"restored step": saved and saved.manifest["step"]},
                "Give them one directory on a shared file system.",
            )
            inventory = self._phases.inventory()
            if saved is not None:
                self._require_same_run(saved, inventory)
                states = saved.manifest.pop("state")
                for name, part in self._parts.items():
                    part.set_state(states.pop(name, None))
                self._absent_parts = states
                self._resumption = resuming.Resumption(saved, self._phases)
                self._resumption.restore_new_variables(inventory)
                self._last_saved = self._moment()
                _logger.info("Resuming from step %d.", self._run_state.step)
            self._directory.adopt()
        return saved is not None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds a call of `train`."""
        with self._directory.locked():
            self._directory.require_unchanged()
            for rate in self._phases.rates.values():
                rate.note_programs_change(self._phases.step)
            try:
                yield
            finally:
                for rate in self._phases.rates.values():
                    rate.remember()
                self._writer.finish()
                self._spare = []

    def restore_new_variables(self) -> None:
        """Notes what has appeared in the models, and restores it if no new step was taken yet."""
        inventory = self._phases.inventory()
        if self._resumption is not None:
            self._resumption.restore_new_variables(inventory)

    def restore_new_weights(self) -> None:
        """Like `restore_new_variables`, for the models' weights alone."""
        if self._resumption is not None:
            self._resumption.restore_new_weights(variables.Inventory(self._phases.tasks))

    def note_step(self, step: int) -> None:
        """Notes that the program has trained to `step`, now or before it was started again."""
        if step > self._phases.step:
            if self._resumption is not None:
                self._resumption.skip_to(step)
            self._phases.step = step

    def keep_assigned_weights(self) -> None:
        """Makes weights that are assigned next count, though no `train` has come before."""
        if not self._phases.step and self._resumption is not None:
            for rate in self._phases.rates.values():
                rate.note_programs_change(0)
            self.note_step(self._run_state.step)

    def finish_restoring(self, has_callbacks: bool) -> None:
        """Settles the restored state. Called before any new step."""
        if self._resumption is not None:
            self._resumption.finish(has_callbacks)
            self._resumption = None
        self.note_step(self._run_state.step)
        if not self._has_stepped:
            self._directory.go_on_from(self._run_state.step)
            self._has_stepped = True

    def start_saving(self) -> None:
        """Copies the run's state, and writes it in the background if it is large."""
        if self._resumption is not None:
            return
        inventory = self._phases.inventory()
        self._require_all_listed()
        states = {name: part.get_state() for name, part in self._parts.items()}
        self._writer.finish()  # So that memory holds one copy at a time.
        if self._directory.is_chief and self._last_saved != self._moment():
            manifest = {
                **self._picker.description(),
                **self._run_state.get_state(),  # Here too, for readers that load no TensorFlow.
                "variables": inventory.records,
                "models": inventory.models,
                "state": self._absent_parts | states,
            }
            spare, self._spare = self._spare, []
            arrays = list(variables.copied(map(variables.view, inventory.variables), spare))
            self._start_writing(copy.deepcopy(manifest), arrays)

    def save(self) -> None:
        """Returns on every worker once the checkpoint is on disk."""
        self.start_saving()
        self._writer.finish()
        self._exchange.share("saved")

    def raise_if_failed(self) -> None:
        """Raises the error of a write that has ended in the background."""
        self._writer.check()

    def rescue(self) -> None:
        """Saves after an error, if that needs no other worker."""
        with contextlib.suppress(OSError, FloatingPointError):
            self._writer.finish()
        if not self._positions.need_every_worker:
            with contextlib.suppress(OSError, FloatingPointError, ValueError):
                self.start_saving()
                self._writer.finish()

    def _require_all_listed(self) -> None:
        for task in self._phases.tasks:
            for variable in task.outside.changed():
                raise ValueError(
                    f"Entry {task.name!r} uses the variable {variable.name!r}, which has changed "
                    "and which a checkpoint cannot find, so a resume would lose its value. Create "
                    "it in the strategy's scope with a fixed shape, and make it an attribute of a "
                    "layer or list it in an Objective's `uses`."
                )

    def _moment(self) -> tuple[int, list[str]]:
        return self._run_state.step, self._pending()

    def _start_writing(self, manifest: Manifest, arrays: list[np.ndarray]) -> None:
        moment = self._moment()

        def write() -> None:
            sound = variables.checked(manifest["variables"], arrays)
            self._directory.write(manifest, self._writer.until_cancelled(sound))
            self._last_saved, self._spare = moment, arrays

        self._writer.start(write)
        if sum(array.nbytes for array in arrays) < BACKGROUND_BYTES:
            self._writer.finish()

    def _check_types(self, manifest: Manifest) -> None:
        for name, part in self._parts.items():
            expected = typing.get_type_hints(part.get_state)["return"]
            msgspec.convert(manifest["state"].get(name), expected)

    def _require_same_run(self, saved: Saved, inventory: variables.Inventory) -> None:
        then, now = saved.manifest, self._picker.description()
        difference = resuming.difference(saved.records, inventory.records)
        if then["seed"] != now["seed"]:
            difference = f"its seed is {then['seed']}, and this run's is {now['seed']}"
        if then["entries"] != now["entries"]:
            old, new = then["entries"], now["entries"]
            start = next(i for i in range(len(new) + 1) if old[i : i + 1] != new[i : i + 1])
            difference = (
                f"from entry {start + 1} on it has {listing(old[start:]) or 'none'}, and this run "
                f"has {listing(new[start:]) or 'none'}"
            )
        if difference:
            raise ValueError(
                f"{self._directory.path} holds another run: {difference}. Choose another "
                "directory; init_from can take the weights from this one."
            )
        settings = ("weights", "policy", "picks_per_step")
        if changed := [key for key in settings if then.get(key) != now.get(key)]:
            _logger.warning("The run goes on with other %s than it had.", " and ".join(changed))
