"""Batches from Python iterables."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras

from distdispatch.devices import batches
from distdispatch.engines.tracing import specs_of
from distdispatch.feeding import feeder
from distdispatch.training.data.stream import SKIPS, State, Stream

_END = object()


class PythonStream(Stream):
    """A Feeder, a `keras.utils.PyDataset` or any other iterable."""

    def __init__(self, label: str, repeats: bool, source: Any) -> None:
        super().__init__(label, repeats)
        self._source = source
        self._is_indexed = isinstance(source, keras.utils.PyDataset)
        self._batches: Iterator[Any] | None = None
        self._epoch = 0
        self._offset = 0

    def next(self) -> Any:
        batch = self._next_raw()
        return None if batch is None else batches.as_tensors(batch, self._subject)

    def peek_signature(self) -> Any:
        batch = self._next_raw()
        if batch is None:
            return None
        self._batches = itertools.chain([batch], self._batches or ())
        self._offset -= 1
        self.taken -= 1
        return specs_of(batches.as_tensors(batch, self._subject))

    def caveat(self) -> str | None:
        if not feeder.has_order(self._source):
            return "is filled by threads in no fixed order, so a resume goes on with new batches"
        if self._is_indexed:
            shuffles = type(self._source).on_epoch_end is not keras.utils.PyDataset.on_epoch_end
            return "resumes exactly only if its on_epoch_end is seeded" if shuffles else None
        return None if feeder.is_seekable(self._source) else SKIPS

    def save(self) -> tuple[State, bytes | None]:
        return {"taken": self.taken, "epoch": self._epoch, "offset": self._offset}, None

    def restore(self, state: State, position: bytes | None) -> None:
        if "epoch" in state and (self._is_indexed or feeder.is_seekable(self._source)):
            for _ in range(state["epoch"] if self._is_indexed else 0):
                self._source.on_epoch_begin()
                self._source.on_epoch_end()
            self.taken, self._epoch, self._offset = state["taken"], state["epoch"], state["offset"]
            self._batches = None
        elif feeder.has_order(self._source):
            while self.taken < state["taken"] and self._next_raw() is not None:
                pass

    def _next_raw(self) -> Any:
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
                self.taken += 1
                return batch
            if not self.taken:
                raise self._empty()
            if not self.repeats:
                return None
            if not self._offset or not feeder.is_restartable(self._source):
                raise self._cannot_restart()
            if self._is_indexed:
                self._source.on_epoch_end()
            self._batches, self._epoch, self._offset = None, self._epoch + 1, 0

    def _open(self, start: int) -> Iterator[Any]:
        if not self._is_indexed:
            return feeder.read_from(self._source, start * feeder.is_restartable(self._source))
        source = self._source
        source.on_epoch_begin()
        size = source.num_batches
        indices = itertools.count(start) if size is None else range(start, size)
        if source.workers > 1:
            options = {"threads": source.workers, "capacity": source.max_queue_size}
            return iter(feeder.Feeder(indices, map_fn=source.__getitem__, **options))
        return map(source.__getitem__, indices)
