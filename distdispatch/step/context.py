"""What the entries and steps of a run share."""

import dataclasses
import logging
from collections.abc import Callable

import keras

from distdispatch.devices.replicas import Replicas
from distdispatch.engines.collectives import Collectives
from distdispatch.options import Options
from distdispatch.step.parts import Parts

_logger = logging.getLogger("distdispatch")


@dataclasses.dataclass(frozen=True)
class Context:
    """The devices and options of one run.

    Attributes:
        seeds: For the draws that name no generator.
        on_trace: Called with an entry's name before it is traced, and with None afterwards.
    """

    options: Options
    collectives: Collectives
    parts: Parts
    seeds: keras.random.SeedGenerator
    on_trace: Callable[[str | None], None]
    _warned: set[tuple[str, str]] = dataclasses.field(default_factory=set)

    @property
    def replicas(self) -> Replicas:
        return self.collectives.replicas

    def warn_once(self, entry: str, news: str, detail: str) -> None:
        if (entry, news) not in self._warned:
            self._warned.add((entry, news))
            _logger.warning("Entry %r %s: %s", entry, news, detail)
