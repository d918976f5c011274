"""Batches from tf.data."""

import contextlib
import io
import logging
from typing import Any, TypeGuard

import tensorflow as tf

from distdispatch.compat import datasets as data_compat
from distdispatch.devices import batches
from distdispatch.devices.randomness import is_stateful_random
from distdispatch.engines.tracing import specs_of
from distdispatch.training.data.positions import UNSAVABLE, SavableIterator
from distdispatch.training.data.stream import SKIPS, State, Stream

_logger = logging.getLogger("distdispatch")
_IS_RANDOM = "has a random or unordered stage that a resume will not repeat"


class DatasetStream(Stream):
    """A `tf.data.Dataset`. Its iterator starts threads, so it is made at the first batch."""

    def __init__(
        self, label: str, repeats: bool, dataset: tf.data.Dataset, replicas: int, is_savable: bool
    ) -> None:
        super().__init__(label, repeats)
        self._original = dataset
        self._iterator: Any = None
        self._is_savable = is_savable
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
            self._read = data_compat.flat_reader(self._iterator)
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
            raise self._cannot_restart()

    def peek_signature(self) -> Any:
        if self.signature is not None:
            return self.signature
        if self._peeked is None:
            self._before_peek = self.save()
            self._peeked = self.next()
        return specs_of(self._peeked)

    def shuffles(self) -> list[Any]:
        return data_compat.shuffles_in(self._original)

    def caveat(self) -> str | None:
        ops, unseeded = data_compat.dataset_traits(self._original)
        if unseeded or any(map(is_stateful_random, ops)):
            return f"{_IS_RANDOM}; seed its shuffles and use tf.random.stateless_* in its maps"
        return SKIPS if ops & {"PyFunc", "EagerPyFunc"} else None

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
            with contextlib.suppress(tf.errors.OpError):
                self.open()
                if self._savable:
                    self._savable.restore(list(map(io.BytesIO(position).read, state["parts"])))
                    self.taken, self._peeked = state["taken"], None
                    return
            _logger.warning("%s has changed, so it is skipped forward by count.", self.label)
            self._iterator, self.taken, self._peeked = None, 0, None
        while (self.taken - (self._peeked is not None)) < state["taken"]:
            if self.next() is None:
                break


def states_shapes(stream: Stream) -> TypeGuard[DatasetStream]:
    return stream.signature is not None
