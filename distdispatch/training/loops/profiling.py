"""Records some steps with TensorFlow's profiler."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from distdispatch import run_format
from distdispatch.options import Options
from distdispatch.text import printable

_logger = logging.getLogger("distdispatch")


class Profiler:
    """Records the steps of `options.profile`. On a cluster, only the chief does.

    Attributes:
        is_recording: Whether the steps that run now go into the trace.
    """

    def __init__(self, options: Options, is_chief: bool) -> None:
        first, last = options.profile or (0, -1)
        self._steps, self._is_chief = range(first, last + 1), is_chief
        self._directory = options.directory
        self._is_pending = is_chief and bool(self._steps)
        self.is_recording = False

    @contextlib.contextmanager
    def training_from(self, step: int) -> Iterator[None]:
        """Surrounds a call of `train`. What has been recorded is written, also after an error.

        Raises:
            ValueError: There is no directory to write to.
        """
        if self._steps and self._directory is None:
            raise ValueError("profile writes into the run's directory. Give the Trainer one.")
        if self._is_pending and step >= self._steps.stop:
            self._is_pending = False
            _logger.warning("Nothing is profiled: the run is already at step %d.", step)
        try:
            yield
        finally:
            self._stop()

    def go_to(self, step: int, stop: int) -> int:
        """Starts or stops recording before `step`. Returns how far the steps may then run."""
        if step not in self._steps:
            self._stop()
        elif self._is_chief and not self.is_recording:
            tf.profiler.experimental.start(str(self._folder))
            self.is_recording, self._is_pending = True, False
        edges = self._steps.start, self._steps.stop
        return min([stop, *(edge for edge in edges if edge > step)])

    @property
    def _folder(self) -> Path:
        assert self._directory is not None
        return Path(self._directory).expanduser().absolute() / run_format.TENSORBOARD

    def _stop(self) -> None:
        if self.is_recording:
            self.is_recording = False
            tf.profiler.experimental.stop()
            _logger.info("The profile is in %r.", str(self._folder))


def named_step(entries: Sequence[str], number: int) -> tf.profiler.experimental.Trace:
    """Returns a context that the profiler shows as one step."""
    # The overview counts only the steps whose names start with "train" and have no "/". A "#" would
    # start the event's arguments, and `_r` makes it the root of a step.
    name = printable(" + ".join(entries)).replace("#", "%23").replace("/", "%2F")
    return tf.profiler.experimental.Trace(f"train {name}", step_num=number, _r=1)
