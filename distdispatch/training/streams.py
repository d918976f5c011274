"""A place in a source of batches: it can be advanced, saved and restored."""

import abc
import io
import itertools
import logging
from collections.abc import Iterator
from typing import Any, TypeGuard

import keras
import tensorflow as tf

from distdispatch.devices import batches, internals
from distdispatch.engines.tracing import specs_of
from distdispatch.feeding import feeder
from distdispatch.training.positions import UNSAVABLE, SavableIterator
from distdispatch.training.step import LocalBatches
from distdispatch.training.survey import is_stateful_random

_logger = logging.getLogger("distdispatch")
_SKIPS = "is read again from its start on resume, which is exact only if it repeats its batches"
_IS_RANDOM = "has a random or unordered stage that a resume will not repeat"

_END = object()

State = dict[str, Any]


class Stream(abc.ABC):
    """Batches as tensors. `label` names the source in messages.

    Attributes:
        signature: The specs of every batch, where the source states them.
        taken: The batches handed out so far.
    """

    signature: Any = None

    def __init__(self, label: str, repeats: bool) -> None:
        self.label = label
        self._subject = f"A batch of {label[0].lower()}{label[1:]}"
        self.repeats = repeats
        self.taken = 0

    @abc.abstractmethod
    def next(self) -> Any:
        """Returns the next batch, or None at the end."""

    @abc.abstractmethod
    def peek_signature(self) -> Any:
        """Returns the specs of a batch without taking it, or None at the end."""

    @abc.abstractmethod
    def caveat(self) -> str | None:
        """Says why a resume may not be exact, if it may not."""

    @abc.abstractmethod
    def save(self) -> tuple[State, bytes | None]:
        """Returns the place, and tf.data's own record of it."""

    @abc.abstractmethod
    def restore(self, state: State, position: bytes | None) -> None:
        """Goes to a saved place."""

    def remaining(self) -> float | None:
        """How many batches are sure to come, or None if only reading can tell."""
        return None

    def shuffles(self) -> list[Any]:
        """The tf.data shuffles that it reads through."""
        return []

    def _empty(self) -> ValueError:
        return ValueError(f"{self.label} is empty. Give it at least one batch.")


class DatasetStream(Stream):
    """A `tf.data.Dataset`. Its iterator starts threads, so it is made at the first batch."""

    def __init__(
        self, label: str, repeats: bool, dataset: tf.data.Dataset, replicas: int, is_saved: bool
    ) -> None:
        super().__init__(label, repeats)
        self._original = dataset
        self._iterator: Any = None
        # Chained shuffles must give the same order whether or not the run is saved.
        self._is_savable = is_saved or len(self.shuffles()) > 1
        self._savable: SavableIterator | None = None
        self._peeked: Any = None
        self._before_peek: tuple[State, bytes | None] = ({}, None)
        specs = tf.nest.flatten(dataset.element_spec)
        if all(isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None for spec in specs):
            batches.check_rows(specs, self._subject)
            rows = {spec.shape[0] for spec in specs}
            # A static size saves work, but a shard that is statically empty breaks Keras.
            even = len(rows) == 1 and (rows.pop() or 1) % replicas == 0 and specs[0].shape[0]
            self.signature = (
                dataset.element_spec if even else batches.with_any_rows(dataset.element_spec)
            )
            self._sizes_vary = not even and len(specs) > 1

    def open(self) -> Any:
        """Returns the iterator, which it makes the first time."""
        if self._iterator is None:
            ends = self._original.cardinality() != tf.data.INFINITE_CARDINALITY
            dataset = self._original.repeat() if self.repeats and ends else self._original
            self._savable = SavableIterator(dataset) if self._is_savable else None
            self._iterator = self._savable.iterator if self._savable else iter(dataset)
            self._read = internals.flat_reader(self._iterator)
        return self._iterator

    def remaining(self) -> float | None:
        size = int(self._original.cardinality())
        if size == 0:
            raise self._empty()
        if self.repeats or size == tf.data.INFINITE_CARDINALITY:
            return float("inf")
        return None if size < 0 else size - self.taken

    def next_flat(self) -> Any:
        """Like `next`, as a flat list. Only for a stream with a signature."""
        if self._iterator is None:
            self.open()
        try:
            tensors = self._read()
        except tf.errors.OutOfRangeError:
            return self.ended()
        if self._sizes_vary:
            batches.check_rows(tensors, self._subject)
        self.taken += 1
        return tensors

    def next_in_graph(self) -> Any:
        """Adds a read to the graph being traced. The caller opens the stream and counts."""

        def with_spec(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
            """Hides a static batch size that the signature leaves open."""
            if tensor.shape == spec.shape:
                return tensor
            return tf.compat.v1.placeholder_with_default(tensor, spec.shape)

        return tf.nest.map_structure(with_spec, self._iterator.get_next(), self.signature)

    def next(self) -> Any:
        if self._peeked is not None:
            batch, self._peeked = self._peeked, None
            return batch
        batch = next(self.open(), None)
        if batch is None:
            return self.ended()
        self.taken += 1
        return batches.as_tensors(batch, self._subject)

    def ended(self) -> None:
        if not self.taken:
            raise self._empty()
        if self.repeats:
            raise _cannot_restart(self.label)

    def peek_signature(self) -> Any:
        if self.signature is not None:
            return self.signature
        if self._peeked is None:
            self._before_peek = self.save()
            self._peeked = self.next()
        return specs_of(self._peeked)

    def shuffles(self) -> list[Any]:
        return internals.shuffles_in(self._original)

    def caveat(self) -> str | None:
        ops, unseeded = internals.dataset_traits(self._original)
        if unseeded or any(map(is_stateful_random, ops)):
            return f"{_IS_RANDOM}; seed its shuffles and use tf.random.stateless_* in its maps"
        return _SKIPS if ops & {"PyFunc", "EagerPyFunc"} else None

    def save(self) -> tuple[State, bytes | None]:
        if self._peeked is not None:
            return self._before_peek
        parts: list[bytes] = []
        if self._savable:
            try:
                parts = self._savable.save()
            except UNSAVABLE:
                self._savable = None
        state = {"taken": self.taken, "repeats": self.repeats, "parts": list(map(len, parts))}
        return state, b"".join(parts) or None

    def restore(self, state: State, position: bytes | None) -> None:
        if position is not None and state.get("repeats") == self.repeats:
            try:
                self.open()
                assert self._savable
                self._savable.restore(list(map(io.BytesIO(position).read, state["parts"])))
                self.taken, self._peeked = state["taken"], None
                return
            except tf.errors.OpError:
                _logger.warning("%s has changed, so it is skipped forward by count.", self.label)
                self._iterator, self.taken, self._peeked = None, 0, None
        while (self.taken - (self._peeked is not None)) < state["taken"]:
            if self.next() is None:
                break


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
        return None if feeder.is_seekable(self._source) else _SKIPS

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
                raise _cannot_restart(self.label)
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


class ShardedStream(Stream):
    """This worker's own shard of the data, in batches of one replica's size."""

    def __init__(self, inner: Stream, local_replicas: int) -> None:
        super().__init__(inner.label, inner.repeats)
        self._inner = inner
        self._local_replicas = local_replicas
        self._filler: Any = None

    def next(self) -> Any:
        parts = [self._inner.next() for _ in range(self._local_replicas)]
        if parts[0] is None:
            return None
        self._filler = parts[0]
        return LocalBatches(self.nothing()[0] if part is None else part for part in parts)

    def nothing(self) -> LocalBatches:
        """Empty batches, with which a worker that has finished keeps the others company."""
        return LocalBatches([batches.without_rows(self._filler)] * self._local_replicas)

    def peek_signature(self) -> Any:
        signature = self._inner.peek_signature()
        return None if signature is None else LocalBatches([signature] * self._local_replicas)

    def caveat(self) -> str | None:
        return self._inner.caveat()

    def save(self) -> tuple[State, bytes | None]:
        return self._inner.save()

    def restore(self, state: State, position: bytes | None) -> None:
        self._inner.restore(state, position)


def states_shapes(stream: Stream) -> TypeGuard[DatasetStream]:
    return stream.signature is not None


def _cannot_restart(label: str) -> ValueError:
    return ValueError(
        f"{label} has ended and cannot be restarted. Pass a dataset, a list or another source that "
        'can be read again, or set when_exhausted to "drop" or "stop".'
    )
