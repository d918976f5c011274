"""What the steps of a run share."""

import dataclasses
import logging
from collections.abc import Callable

import keras

from distdispatch.engines.sums import Sums
from distdispatch.step.update import Updates

_logger = logging.getLogger("distdispatch")


@dataclasses.dataclass(frozen=True)
class Setting:
    """The devices, options and shared traces of one run.

    Attributes:
        seeds: For the draws that name no generator.
        is_saved: Whether the run has checkpoints.
        packs: Whether gradients are packed at once. Several picks add theirs up first.
        on_trace: Called with an entry's name before it is traced, and with None afterwards.
    """

    sums: Sums
    updates: Updates
    seeds: keras.random.SeedGenerator
    jit_compile: bool
    is_saved: bool
    packs: bool
    on_trace: Callable[[str | None], None]
    warned: set[str] = dataclasses.field(default_factory=set)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            _logger.warning("%s", message)
