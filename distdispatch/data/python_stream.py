"""Batches from Python iterables."""

import collections
import itertools
import logging
import math
from collections.abc import Iterator

import keras

from distdispatch.data.stream import Source, SourceStream, StreamState
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch
from distdispatch.feeding import feeder
from distdispatch.feeding.stacking import Item

_logger = logging.getLogger("distdispatch")
_END = object()
_EPOCHS_REMEMBERED = 1024


class PythonStream(SourceStream):
    """A Feeder, a `keras.utils.PyDataset` or any other iterable."""

    def __init__(self, label: str, repeats: bool, source: Source) -> None:
        super().__init__(label, repeats, may_block=type(source) not in (list, tuple))
        self._source = source
        self._indexed: keras.utils.PyDataset | None = (
            source if isinstance(source, keras.utils.PyDataset) else None
        )
        self.fingerprint = feeder.outline(source) if self._indexed is None else "PyDataset"
        self._is_seekable = self._indexed is not None or feeder.is_seekable(source)
        if self._is_seekable:
            self.fingerprint += f", length {self.length}"
        if self._indexed is not None:
            self._remedy = "Seed any shuffling and augmentation in it."
        elif not self._is_seekable and feeder.has_order(source):
            self._remedy = "A resume reads it again from its start, so seed what is random in it."
        self._go_to(taken=0, epoch=0, offset=0)

    @property
    def length(self) -> float | None:
        if self._indexed is not None:
            return math.inf if self._indexed.num_batches is None else int(self._indexed.num_batches)
        return feeder.length_of(self._source)

    def get_state(self) -> StreamState:
        state = StreamState(taken=self.taken, source=self.fingerprint, checksums=[])
        # The reading thread may be epochs ahead of the batches that were handed out.
        for epoch, start in reversed(self._epoch_starts.copy()):
            if start < max(self.taken, 1):
                state["epoch"], state["offset"] = epoch, self.taken - start
                break
        # A resume that seeks can read again only the batches of the epoch that it seeks to.
        most = state.get("offset", 0) if self._is_seekable else self.taken
        state["checksums"] = self._last_checksums(most)
        return state

    def set_state(self, state: StreamState) -> None:
        taken, epoch, offset = state["taken"], state.get("epoch"), state.get("offset")
        checksums = []
        if state["source"] != self.fingerprint:
            self._report_change()
            length = self.length
            is_folded = self.repeats and length and length != math.inf
            epoch, offset = divmod(taken, int(length or 1)) if is_folded else (0, taken)
        elif self._remedy:
            checksums = state["checksums"]
            self._expect(checksums, taken)
        if self._is_seekable and epoch is not None and offset is not None:
            self._seek(taken - len(checksums), epoch, offset - len(checksums))
        elif feeder.has_order(self._source):
            self._skip_to(taken - len(checksums))
        elif taken:
            _logger.warning(
                "%s is filled by threads in no fixed order, so the run goes on with other batches "
                "than an unbroken one.",
                self.label,
            )
        self._compare((self.next() for _ in checksums), checksums)

    def _seek(self, taken: int, epoch: int, offset: int) -> None:
        self._forget_waiting()
        if self._indexed is not None:
            for _ in range(epoch):
                self._indexed.on_epoch_begin()
                self._indexed.on_epoch_end()
        self._go_to(taken, epoch, offset)

    def _skip_to(self, taken: int) -> None:
        while self.taken < taken and self._waiting and self.next() is not None:
            pass
        while self.taken < taken and self._next_raw() is not None:
            self.taken += 1

    def _go_to(self, taken: int, epoch: int, offset: int) -> None:
        self._batches: Iterator[Item] | None = None
        self.taken = self._batches_read = taken
        self._epoch, self._offset = epoch, offset
        self._epoch_starts = collections.deque([(epoch, taken - offset)], _EPOCHS_REMEMBERED)

    def _read(self) -> Batch:
        with batches.on_host():
            batch = self._next_raw()
        return None if batch is None else batches.as_tensors(batch, self._subject)

    def _next_raw(self) -> Item:
        while True:
            self._batches = self._batches or self._open(self._offset)
            try:
                batch = next(self._batches, _END)
            except BaseException:
                self._batches = None  # A reader that has raised would look as if it had ended.
                raise
            if batch is None:
                raise ValueError(f"{self.label} gave None for a batch.")
            if batch is not _END:
                self._offset += 1
                self._batches_read += 1
                return batch
            if not self._batches_read:
                raise self._empty()
            if not self.repeats:
                return None
            if not self._offset or not feeder.is_restartable(self._source):
                raise self._cannot_restart()
            if self._indexed is not None:
                self._indexed.on_epoch_end()
            self._batches, self._epoch, self._offset = None, self._epoch + 1, 0
            self._epoch_starts.append((self._epoch, self._batches_read))

    def _open(self, start: int) -> Iterator[Item]:
        if self._indexed is None:
            return feeder.read_from(self._source, start * feeder.is_restartable(self._source))
        source = self._indexed
        source.on_epoch_begin()
        size = source.num_batches
        indices = itertools.count(start) if size is None else range(start, size)
        if source.workers > 1:
            options = {"threads": source.workers, "capacity": source.max_queue_size}
            return iter(feeder.Feeder(indices, map_fn=source.__getitem__, **options))
        return map(source.__getitem__, indices)
