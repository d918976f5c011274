"""Batches from tf.data."""

import contextlib
import io
import logging
import math
from typing import Any, TypeGuard

import tensorflow as tf

from distdispatch.compat import datasets as data_compat
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch
from distdispatch.devices.randomness import is_stateful_random
from distdispatch.training.data.positions import UNSAVABLE, SavableIterator
from distdispatch.training.data.stream import SKIPS, IsCancelled, SourceStream, State, Stream

_logger = logging.getLogger("distdispatch")
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_IS_RANDOM = "has a random or unordered stage that a resume will not repeat"


class DatasetStream(SourceStream):
    """A `tf.data.Dataset`. Its iterator starts threads, so it is made at the first batch."""

    def __init__(
        self, label: str, repeats: bool, dataset: tf.data.Dataset, replicas: int, is_savable: bool
    ) -> None:
        ops, _ = data_compat.dataset_traits(dataset)
        super().__init__(label, repeats, may_block=bool(ops & _PYTHON_OPS))
        self._length = data_compat.length_of(dataset)
        self._has_read = False
        self._original = dataset
        self._iterator: Any = None
        self._is_savable = is_savable
        self._savable: SavableIterator | None = None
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

    @property
    def length(self) -> float | None:
        return self._length

    def open(self) -> Any:
        """Returns the iterator, which it makes the first time."""
        if self._iterator is None:
            with batches.on_host():
                ends = self._length != math.inf
                dataset = self._original.repeat() if self.repeats and ends else self._original
                self._savable = SavableIterator(dataset) if self._is_savable else None
                self._iterator = self._savable.iterator if self._savable else iter(dataset)
            self._read_flat = data_compat.flat_reader(self._iterator)
        return self._iterator

    def remaining(self) -> float | None:
        if self._length == 0:
            raise self._empty()
        if self.repeats:
            return math.inf
        return None if self._length is None else self._length - self.taken

    def next_flat(self, cancelled: IsCancelled | None = None) -> list[tf.Tensor] | None:
        """Like `next`, as a flat list. Only for a stream with a signature."""
        return self._take(cancelled)

    def next_in_graph(self) -> Any:
        """Adds a read to the graph being traced.

        The caller opens the stream, adds its reads to `taken`, and does not run the graph while
        `has_waiting`.
        """

        def with_spec(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
            """Hides a static batch size that the signature leaves open."""
            if tensor.shape == spec.shape:
                return tensor
            return tf.compat.v1.placeholder_with_default(tensor, spec.shape)

        return tf.nest.map_structure(with_spec, self._iterator.get_next(), self.signature)

    def next(self, cancelled: IsCancelled | None = None) -> Batch:
        batch = self._take(cancelled)
        if batch is None or self.signature is None:
            return batch
        return tf.nest.pack_sequence_as(self.signature, batch)

    def put_back(self, batch: Batch) -> None:
        super().put_back(batch if self.signature is None else tf.nest.flatten(batch))

    def ended(self) -> None:
        """Raises if the dataset should not have ended."""
        if not (self.taken or self._has_read):
            raise self._empty()
        if self.repeats:
            raise self._cannot_restart()

    def _read(self) -> Batch:
        """Returns a flat list where there is a signature."""
        iterator = self.open()
        try:
            if self.signature is None:
                with batches.on_host():
                    batch = batches.as_tensors(iterator.get_next(), self._subject)
            else:
                batch = self._read_flat()
        except tf.errors.OutOfRangeError:
            self.ended()
            return None
        if self.signature is not None and self._sizes_vary:
            batches.check_rows(batch, self._subject)
        self._has_read = True
        return batch

    def shuffles(self) -> list[Any]:
        return data_compat.shuffles_in(self._original)

    def caveat(self) -> str | None:
        ops, unseeded = data_compat.dataset_traits(self._original)
        if unseeded or any(map(is_stateful_random, ops)):
            return f"{_IS_RANDOM}; seed its shuffles and use tf.random.stateless_* in its maps"
        return SKIPS if ops & {"PyFunc", "EagerPyFunc"} else None

    def save(self) -> tuple[State, bytes | None]:
        parts: list[bytes] = []
        if self._savable and not self._waiting:
            try:
                with batches.on_host():
                    parts = self._savable.save()
            except UNSAVABLE:
                self._savable = None
        state = {"taken": self.taken, "repeats": self.repeats, "parts": list(map(len, parts))}
        return state, b"".join(parts) or None

    def restore(self, state: State, position: bytes | None) -> None:
        if position is not None and state.get("repeats") == self.repeats:
            self._forget_waiting()
            with contextlib.suppress(tf.errors.OpError), batches.on_host():
                self.open()
                if self._savable:
                    self._savable.restore(list(map(io.BytesIO(position).read, state["parts"])))
                    self.taken = state["taken"]
                    return
            _logger.warning("%s has changed, so it is skipped forward by count.", self.label)
            self._iterator, self.taken = None, 0
        while self.taken < state["taken"]:
            if self.next() is None:
                break


def states_shapes(stream: Stream) -> TypeGuard[DatasetStream]:
    return stream.signature is not None
