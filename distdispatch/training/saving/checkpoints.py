"""What a run saves, and how it takes it back."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from distdispatch.data.stream import Stream
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.policies.picker import Picker
from distdispatch.run_format import Manifest
from distdispatch.step.tasks import Task
from distdispatch.text import listing
from distdispatch.training import rates
from distdispatch.training.run_state import RunState
from distdispatch.training.saving import variables
from distdispatch.training.saving.changes import Changes
from distdispatch.training.saving.directory import RunDirectory
from distdispatch.training.saving.hook_states import HookStates
from distdispatch.training.saving.places import Places, Sources
from distdispatch.training.saving.resuming import Resumption
from distdispatch.training.saving.writer import Writer

_logger = logging.getLogger("distdispatch")
# A smaller checkpoint is written in hundredths of a second, and so is on disk before the next step.
BACKGROUND_BYTES = 16 << 20


class Checkpoints:
    """On a cluster, every worker makes the same calls."""

    def __init__(
        self,
        directory: RunDirectory,
        tasks: Sequence[Task],
        seeds: keras.random.SeedGenerator,
        streams: Mapping[str, Stream],
        picker: Picker,
        run_state: RunState,
        hook_states: HookStates,
        exchange: Exchange,
        settings: Mapping[str, object],
    ) -> None:
        self.directory = directory
        self.writer = Writer()
        self._tasks, self._picker, self._state = tasks, picker, run_state
        self._hook_states, self._exchange, self._settings = hook_states, exchange, settings
        self._places = Places(streams, exchange)
        self._changes = Changes(tasks, seeds)
        self._resumption: Resumption | None = None
        self._has_begun = False
        self._placed: tuple[int, Sources, dict[str, bytes]] | None = None
        self._saved: tuple[int, list[str]] | None = None
        self._spare: list[np.ndarray] = []  # The arrays of the last write, once it has ended.

    def restore(self) -> bool:
        """Takes back the newest sound checkpoint, and returns whether there was one.

        Raises:
            ValueError: The directory holds another run, or only damaged checkpoints.
            BlockingIOError: It is in use.
        """
        with self.directory.locked():
            saved = self.directory.read_newest()
            self._exchange.require_same(
                {"restored step": saved and saved.manifest["step"]},
                "Give them one directory on a shared file system.",
            )
            inventory = self._changes.inventory()
            if saved is not None:
                self._resumption = Resumption(saved, self._changes)
                self._check_fit(saved.manifest, self._resumption.difference(inventory))
                self._resumption.hand_out(inventory)
                self._picker.set_state(saved.manifest["picker"])
                self._state.restore(saved.manifest)
                self._hook_states.restore(saved)
                self._places.restore(saved.manifest["sources"], saved.positions())
                self._saved = self._moment()
                _logger.info("Resuming from step %d.", self._state.step)
            self.directory.adopt(self._settings)
        self._places.report_caveats()
        return saved is not None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Surrounds a call of `train`."""
        with self.directory.locked():
            self.directory.require_unchanged()
            for rate in self._changes.rates.values():
                rate.take_over(self._changes.step)
            try:
                yield
            finally:
                for rate in self._changes.rates.values():
                    rate.leave()
                self.writer.finish()
                self._spare = []

    def take_up_changes(self) -> None:
        """Restores what has appeared in the models, if the run has taken no new step yet."""
        inventory = self._changes.inventory()
        if self._resumption is not None:
            self._resumption.hand_out(inventory)

    def take_up_new_weights(self) -> None:
        """Like `take_up_changes`, for the models' weights alone."""
        if self._resumption is not None:
            self._resumption.hand_out_weights(variables.Inventory(self._tasks))

    def note_step(self, step: int) -> None:
        """Notes that the program has trained to `step`, now or before it was started again."""
        if self._resumption is not None and step > self._changes.step:
            for rate in self._changes.rates.values():
                rate.rewind(step)
            if self._changes.step and step == self._resumption.step:
                self._resumption.hand_out_again(self._changes.inventory())
        self._changes.step = max(step, self._changes.step)

    def go_on(self, has_callbacks: bool) -> None:
        """Settles the restored state, before the first new step."""
        if self._resumption is not None:
            had = self._resumption.saved.manifest.get("learning_rates")
            had = had or rates.learning_rates(self._tasks)
            entries = self._resumption.finish(self._changes.inventory(), has_callbacks)
            _mention_other_rates(entries, had, rates.learning_rates(self._tasks))
            self._resumption = None
        self.note_step(self._state.step)
        if not self._has_begun:
            self.directory.go_on_from(self._state.step, self._settings)
            self._has_begun = True

    def start_saving(self) -> None:
        """Copies the run's state, and writes it in the background if it is large."""
        if self._resumption is not None:
            return
        if self._placed is None or self._placed[0] != self._state.step:
            self._placed = self._state.step, *self._places.save()
        _, sources, positions = self._placed
        self.writer.finish()  # So that memory holds one copy at a time.
        if self.directory.is_chief and self._saved != self._moment():
            manifest, arrays = self._snapshot()
            manifest |= {"sources": sources, "positions": list(positions)}
            self._start_writing(copy.deepcopy(manifest), arrays, positions)

    def save(self) -> None:
        """Returns on every worker once the checkpoint is on disk."""
        self.start_saving()
        self.writer.finish()
        self._exchange.share("saved")

    def rescue(self) -> None:
        """Saves after an error, if that needs no other worker."""
        with contextlib.suppress(OSError, FloatingPointError):
            self.writer.finish()
        if not self._places.need_every_worker:
            with contextlib.suppress(OSError, FloatingPointError):
                self.start_saving()
                self.writer.finish()

    def _moment(self) -> tuple[int, list[str]]:
        return self._state.step, list(self._hook_states.owed)

    def _snapshot(self) -> tuple[Manifest, list[np.ndarray]]:
        inventory, extras = self._changes.inventory(), self._hook_states.as_variables()
        manifest = {
            **self._state.state(),
            **self._picker.description(),
            "picker": self._picker.get_state(),
            "variables": [*inventory.records, *(record for record, _ in extras)],
            "models": inventory.models,
            "optimizers": {
                entry: {"generation": self._changes.generations[entry], "variables": keys}
                for entry, keys in inventory.optimized.items()
            },
            "learning_rates": rates.learning_rates(self._tasks),
            "hooks": self._hook_states.values,
            "owed": self._hook_states.owed,
        }
        values = itertools.chain(map(variables.view, inventory.variables), (a for _, a in extras))
        spare, self._spare = self._spare, []
        return manifest, list(variables.copied(values, spare))

    def _start_writing(
        self, manifest: Manifest, arrays: list[np.ndarray], positions: dict[str, bytes]
    ) -> None:
        moment = self._moment()

        def write() -> None:
            sound = variables.checked(manifest["variables"], arrays)
            self.directory.write(manifest, self.writer.until_cancelled(sound), positions)
            self._saved, self._spare = moment, arrays

        self.writer.start(write)
        if sum(array.nbytes for array in arrays) < BACKGROUND_BYTES:
            self.writer.finish()

    def _check_fit(self, manifest: Manifest, difference: str | None) -> None:
        now = self._picker.description()
        if manifest["seed"] != now["seed"]:
            difference = f"its seed is {manifest['seed']}, and this run's is {now['seed']}"
        if manifest["entries"] != now["entries"]:
            then, here = manifest["entries"], now["entries"]
            start = next(i for i in range(len(here) + 1) if then[i : i + 1] != here[i : i + 1])
            difference = (
                f"from entry {start + 1} on it has {listing(then[start:]) or 'none'}, and this run "
                f"has {listing(here[start:]) or 'none'}"
            )
        if difference:
            raise ValueError(
                f"{self.directory.path} holds another run: {difference}. Choose another "
                "directory; init_from can take the weights from this one."
            )
        settings = ("weights", "policy", "picks_per_step")
        if changed := [key for key in settings if manifest.get(key) != now.get(key)]:
            _logger.warning("The run goes on with other %s than it had.", " and ".join(changed))


def _mention_other_rates(
    entries: Sequence[str], had: rates.LearningRates, has: rates.LearningRates
) -> None:
    def in_words(rate: float | dict[str, float]) -> str:
        parts = rate.values() if isinstance(rate, dict) else [rate]
        return " and ".join(f"{part:.5g}" for part in parts)

    changed: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        if entry in had and entry in has and in_words(had[entry]) != in_words(has[entry]):
            changed.setdefault((in_words(has[entry]), in_words(had[entry])), []).append(entry)
    for (now, then), names in changed.items():
        _logger.warning(
            "The learning rate of %s is now %s, as the program says; the checkpoint had %s.",
            *(listing(names), now, then),
        )
