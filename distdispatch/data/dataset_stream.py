"""Batches from tf.data.

A position is a count of batches, with the epoch at which each shuffle started: it holds no data.
Only where reading up to that count would take ever longer is tf.data's own record saved beside it.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import tensorflow as tf

from distdispatch.compat import datasets as data_compat
from distdispatch.data import shuffle_epochs
from distdispatch.data.pipeline import Pipeline
from distdispatch.data.reader import UNSAVABLE, Reader, Record
from distdispatch.data.stream import IsCancelled, SourceStream, Stream, StreamState
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch

_logger = logging.getLogger("distdispatch")
# Below this, replaying is cheaper than saving the iterator.
FEWEST_BATCHES_RECORDED = 1000


class DatasetStream(SourceStream):
    """A `tf.data.Dataset`. Its iterator starts threads, so it is made at the first batch.

    Attributes:
        pipeline: What is read: the dataset, with a `repeat` if it has to start again.
        first_epochs: The epoch at which each shuffle starts, if the stream is trained on.
    """

    def __init__(
        self, label: str, repeats: bool, dataset: tf.data.Dataset, replicas: int, is_trained: bool
    ) -> None:
        self._length = data_compat.length_of(dataset)
        with batches.on_host():
            self._given = Pipeline(dataset)
            is_repeated = repeats and self._length != math.inf
            self.pipeline = Pipeline(dataset.repeat()) if is_repeated else self._given
            self.first_epochs = shuffle_epochs.first_epochs(self._given) if is_trained else None
        super().__init__(label, repeats, may_block=self._given.runs_python)
        self._remedy = _remedy_for(self._given) if is_trained else None
        self._to_compare: list[int] = []  # Checksums of the batches before number `_skipped`.
        self._reads_files = self._given.reads_files
        self._reader: Reader | None = None
        self._read_flat: Callable[[], Sequence[tf.Tensor]] = list
        self._skipped = 0
        self._has_read = False
        self._records: list[Record] = []
        self._can_record = True
        self._needs_record = False  # Whether no count can give the order of the batches.
        specs = tf.nest.flatten(dataset.element_spec)
        if all(isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None for spec in specs):
            batches.check_rows(specs, self._subject)
            rows = specs[0].shape[0]
            # A static size saves work, but a shard that is statically empty breaks Keras.
            even = rows and rows % replicas == 0 and all(spec.shape[0] == rows for spec in specs)
            self.signature = (
                dataset.element_spec if even else batches.with_any_rows(dataset.element_spec)
            )
            self._sizes_vary = not even and len(specs) > 1

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self._given.fingerprint

    @property
    def length(self) -> float | None:
        return self._length

    def open(self) -> tf.data.Iterator:
        """Returns the iterator, which it makes the first time."""
        if self._reader is not None:
            return self._reader.iterator
        checksums, self._to_compare = self._to_compare, []
        iterator = self._start(self._skipped - len(checksums)).iterator
        with batches.on_host():
            self._compare(itertools.islice(iterator, len(checksums)), checksums)
        return iterator

    def remaining(self) -> float | None:
        if self._length == 0:
            raise self._empty()
        if self.repeats:
            return math.inf
        return None if self._length is None else max(self._length - self.taken, 0)

    def next_flat(self, cancelled: IsCancelled | None = None) -> list[tf.Tensor] | None:
        """Like `next`, as a flat list. Only for a stream with a signature."""
        return self._take(cancelled)

    def next_in_graph(self) -> Batch:
        """Adds a read to the graph being traced.

        The caller opens the stream, adds its reads to `taken`, and does not run the graph while
        `has_waiting`.
        """

        def with_spec(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
            """Hides a static batch size that the signature leaves open."""
            if tensor.shape == spec.shape:
                return tensor
            return tf.compat.v1.placeholder_with_default(tensor, spec.shape)

        return tf.nest.map_structure(with_spec, self.open().get_next(), self.signature)

    def next(self, cancelled: IsCancelled | None = None) -> Batch:
        batch = self._take(cancelled)
        if batch is None or self.signature is None:
            return batch
        return tf.nest.pack_sequence_as(self.signature, batch)

    def put_back(self, batch: Batch) -> None:
        super().put_back(batch if self.signature is None else tf.nest.flatten(batch))

    def rewind(self) -> None:
        """Goes back to `taken`, after a graph has read a batch that it could not use."""
        self._go_by_count(self.taken, [])

    def ended(self) -> None:
        """Raises if the dataset should not have ended."""
        if not (self.taken or self._has_read):
            raise self._empty()
        if self.repeats:
            raise self._cannot_restart()

    def get_state(self) -> StreamState:
        state = StreamState(
            taken=self.taken,
            source=self.fingerprint,
            checksums=self._last_checksums(),
            repeats=self.repeats,
            first_epochs=self.first_epochs,
        )
        if (record := self._newest_record()) is not None:
            state["record"] = dataclasses.asdict(record) | {"is_needed": self._needs_record}
        return state

    def set_state(self, state: StreamState) -> None:
        taken, has_changed = state["taken"], state["source"] != self.fingerprint
        first_epochs = state.get("first_epochs")
        if first_epochs is not None and len(first_epochs) == len(self._given.shuffles):
            self.first_epochs = first_epochs
            shuffle_epochs.start_at(self._given, first_epochs)
        if "record" in state and not has_changed and state["repeats"] == self.repeats:
            fields = dict(state["record"])
            self._needs_record = fields.pop("is_needed")
            if self._go_by_record(Record(**fields), taken):
                self._expect([], taken)
                if self._needs_record and self._given.has_cache:
                    _logger.warning(
                        "%s goes on from the copy of its cache that the checkpoint holds, and will "
                        "not see changes to its data. Only a new run directory drops that copy.",
                        self.label,
                    )
                return
            has_changed, self._needs_record = self._needs_record, False
        checksums = []
        if has_changed:
            self._report_change()
        elif self._remedy:
            checksums = state["checksums"]
            self._expect(checksums, taken)
        self._go_by_count(taken, checksums)

    def close(self) -> None:
        """Drops the iterator. The next read makes a new one."""
        self._forget_waiting()
        self._reader, self._has_read, self._records = None, False, []
        self._read_flat = list  # It held the iterator, and with that any file cache.

    def _is_slow(self) -> bool:
        """The first read fills the shuffle buffers, and skips what was read before a resume."""
        return self.may_block or self._reads_files or not self._has_read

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

    def _start(self, skipped: int) -> Reader:
        with batches.on_host():
            # Such a record may bring a cache, which must not replace what the user's holds.
            self._reader = Reader(
                self.pipeline, self.first_epochs, skipped, has_own_caches=self._needs_record
            )
        self._read_flat = data_compat.flat_reader(self._reader.iterator)
        return self._reader

    def _go_by_count(self, taken: int, checksums: list[int]) -> None:
        start = taken - len(checksums)
        if self._reader and self.may_block and self.taken <= start and not self._given.shuffles:
            # A generator that was peeked at may be unable to start again.
            while self.taken < start and self.next() is not None:
                pass
            self._compare((self.next() for _ in checksums), checksums)
        else:
            self.close()
            self.taken = self._skipped = taken
            self._to_compare = checksums

    def _go_by_record(self, record: Record, taken: int) -> bool:
        self.close()
        try:
            with batches.on_host():
                self._start(record.skipped).restore(record)
            self.taken = record.read
            while self.taken < taken and self.next() is not None:
                pass
        except tf.errors.OpError:
            return False
        self._records = [record]
        return True

    def _newest_record(self) -> Record | None:
        """Returns the last record at or before `taken`. One that lies ahead is kept for later."""
        ahead = self._batches_ahead()
        is_long = self.taken >= FEWEST_BATCHES_RECORDED and self.pipeline.needs_record
        is_wanted = self._can_record and (is_long or self._needs_record)
        has_started = self._has_read or self.taken > self._skipped
        if self._reader and is_wanted and has_started and ahead is not None:
            try:
                with batches.on_host():
                    self._records.append(self._reader.record(self.taken + ahead))
            except UNSAVABLE:
                self._can_record = False
        passed = [record for record in self._records if record.read <= self.taken][-1:]
        self._records = passed + [r for r in self._records if r.read > self.taken][-1:]
        return passed[0] if passed else None


def _remedy_for(pipeline: Pipeline) -> str | None:
    if pipeline.is_random:
        return "Seed its shuffles, and make its maps deterministic, with tf.random.stateless_*."
    if pipeline.has_python_state:
        return "A resume runs its Python code again from the start, so seed what is random in it."
    if not pipeline.can_replace(pipeline.epoch_counters()):
        return "A stage after its shuffle cannot be copied, so let nothing else read the dataset."
    return None


def states_shapes(stream: Stream) -> TypeGuard[DatasetStream]:
    return stream.signature is not None
