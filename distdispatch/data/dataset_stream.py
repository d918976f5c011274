"""Batches from tf.data.

A place is a count of batches, with the epoch at which each shuffle started: it holds no data. Only
where reading up to that count would take ever longer is tf.data's own record saved beside it.
"""

import logging
import math
from typing import TypeGuard

import tensorflow as tf

from distdispatch.compat import datasets as data_compat
from distdispatch.data import epochs, old_positions
from distdispatch.data.old_positions import Verdict
from distdispatch.data.pipeline import Pipeline
from distdispatch.data.reader import UNSAVABLE, Reader, Record
from distdispatch.data.stream import SKIPS, IsCancelled, SourceStream, State, Stream
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch

_logger = logging.getLogger("distdispatch")
_IS_RANDOM = (
    "has a random or unordered stage that a resume will not repeat; seed its shuffles and use "
    "tf.random.stateless_* in its maps"
)
_SHARES_SHUFFLES = (
    "has a stage after its shuffle that cannot be copied, so it resumes exactly only if nothing "
    "else reads it"
)
# So few batches are read again sooner than a record is worth its size.
FEWEST_BATCHES_RECORDED = 1000


class DatasetStream(SourceStream):
    """A `tf.data.Dataset`. Its iterator starts threads, so it is made at the first batch."""

    def __init__(
        self, label: str, repeats: bool, dataset: tf.data.Dataset, replicas: int, is_trained: bool
    ) -> None:
        self._length = data_compat.length_of(dataset)
        with batches.on_host():
            self._given = Pipeline(dataset)
            is_repeated = repeats and self._length != math.inf
            self._pipeline = Pipeline(dataset.repeat()) if is_repeated else self._given
            self._first_epochs = epochs.first_epochs(self._given) if is_trained else None
        super().__init__(label, repeats, may_block=self._given.runs_python)
        self._reads_files = self._given.reads_files
        self._reader: Reader | None = None
        self._skipped = 0
        self._has_read = False
        self._records: list[Record] = []
        self._can_record = True
        self._needs_old_record = False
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
    def length(self) -> float | None:
        return self._length

    def open(self) -> tf.data.Iterator:
        """Returns the iterator, which it makes the first time."""
        reader = self._reader or self._start(self._skipped)
        return reader.iterator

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

    def ended(self) -> None:
        """Raises if the dataset should not have ended."""
        if not (self.taken or self._has_read):
            raise self._empty()
        if self.repeats:
            raise self._cannot_restart()

    def shuffles(self) -> list[tf.data.Dataset]:
        counters = self._given.epoch_counters()
        return [] if self._given.can_replace(counters) else counters

    def caveat(self) -> str | None:
        if self._given.is_random:
            return _IS_RANDOM
        if self._given.has_python_state:
            return SKIPS
        return _SHARES_SHUFFLES if self.shuffles() else None

    def save(self) -> tuple[State, bytes | None]:
        state = {
            "taken": self.taken,
            "repeats": self.repeats,
            "source": self._given.fingerprint,
            "first_epochs": self._first_epochs,
        }
        if (record := self._newest_record()) is None:
            return state, None
        state["record"] = {
            "read": record.read,
            "skipped": record.skipped,
            "epochs": record.epochs,
            "is_needed": self._needs_old_record,
        }
        return state, record.state

    def restore(self, state: State, position: bytes | None) -> None:
        taken, record = state["taken"], None
        has_changed = state.get("source", self._given.fingerprint) != self._given.fingerprint
        fits = position is not None and not has_changed and state["repeats"] == self.repeats
        first_epochs = state.get("first_epochs")
        if first_epochs is not None and len(first_epochs) == len(self._given.shuffles):
            self._first_epochs = first_epochs
            epochs.start_at(self._given, first_epochs)
        self._needs_old_record = False
        if position is not None and fits and "record" in state:
            saved = state["record"]
            record = Record(position, saved["read"], saved["skipped"], saved["epochs"])
            self._needs_old_record = saved["is_needed"]
        elif position is not None and fits:
            record, has_changed = self._take_up(old_positions.record_of(state, position))
        if not (record and self._go_by_record(record, taken)):
            self._go_by_count(taken)
            has_changed |= self._needs_old_record
            self._needs_old_record = False
        if has_changed:
            self._report_change()
        elif self._needs_old_record and self._given.has_cache:
            _logger.warning(
                "%s goes on from the copy of its cache that an older distdispatch saved, and "
                "will not see changes to its data. Only a new run directory drops that copy.",
                self.label,
            )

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
            # An old record brings a cache, which must not replace what the user's holds.
            self._reader = Reader(
                self._pipeline, self._first_epochs, skipped, has_own_caches=self._needs_old_record
            )
        self._read_flat = data_compat.flat_reader(self._reader.iterator)
        return self._reader

    def _close(self) -> None:
        self._forget_waiting()
        self._reader, self._has_read, self._records = None, False, []
        self._read_flat = list  # It held the iterator, and with that any file cache.

    def _go_by_count(self, taken: int) -> None:
        if self._reader and self.may_block and self.taken <= taken and not self._given.shuffles:
            # A generator that was peeked at may be unable to start again.
            while self.taken < taken and self.next() is not None:
                pass
        else:
            self._close()
            self.taken = self._skipped = taken

    def _go_by_record(self, record: Record, taken: int) -> bool:
        self._close()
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

    def _take_up(self, old: Record) -> tuple[Record | None, bool]:
        """Returns the record if the run needs it, and whether the pipeline has changed."""
        length = 0 if self._length in (None, math.inf) else int(self._length or 0)
        self._close()
        with batches.on_host():
            verdict = old_positions.judge(old, self._pipeline, self._first_epochs or [], length)
        self._needs_old_record = verdict is Verdict.RECORD
        return old if self._needs_old_record else None, verdict is Verdict.CHANGED

    def _newest_record(self) -> Record | None:
        """A record that was made after reading ahead serves from the next checkpoint on."""
        ahead = self._batches_ahead()
        is_long = self.taken >= FEWEST_BATCHES_RECORDED and self._pipeline.needs_record
        is_wanted = self._can_record and (is_long or self._needs_old_record)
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


def states_shapes(stream: Stream) -> TypeGuard[DatasetStream]:
    return stream.signature is not None
