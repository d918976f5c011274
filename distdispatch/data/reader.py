"""An iterator that starts at any batch of a tf.data pipeline."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence

import tensorflow as tf

from distdispatch.compat import dataset_copies, shuffle_states
from distdispatch.compat import datasets as data_compat
from distdispatch.compat.datasets import inputs_of, kind_of
from distdispatch.data import shuffle_epochs
from distdispatch.data.file_caches import FileCache
from distdispatch.data.pipeline import Pipeline, Stage

UNSAVABLE = (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError)


@dataclasses.dataclass(frozen=True)
class Record:
    """An iterator as tf.data serialises it, with the contents of its buffers and caches.

    Attributes:
        read: The batches that the iterator had given.
        skipped: The batch at which its reader had started.
        epochs: Each shuffle's count, or none if `state` has them all. It lacks a shuffle that
            has ended, as happens near the end of an epoch.
    """

    state: bytes
    read: int
    skipped: int
    epochs: list[int]


class Reader:
    """Gives a pipeline's batches from number `skipped` on.

    With `first_epochs` it reads its own copy of the shuffles, so nobody else changes its order.
    Without, it reads the user's shuffles, as any iterator does.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        first_epochs: Sequence[int] | None,
        skipped: int = 0,
        *,
        has_own_caches: bool = False,
    ) -> None:
        self._pipeline = pipeline
        self._skipped = skipped
        self._passed_epochs: dict[Stage, int] = {}
        self._claims: list[FileCache] = []
        weakref.finalize(self, _release, self._claims)
        renewed = [] if first_epochs is None else pipeline.epoch_counters()
        self._copies = self._copy([*renewed, *(pipeline.caches if has_own_caches else ())])
        dataset = dataset_copies.with_spec_of(pipeline.dataset, self._from(pipeline.last, skipped))
        self._counters = []
        if first_epochs is None:
            shuffle_epochs.rewind_cached(pipeline)
        else:
            for shuffle, first in zip(pipeline.shuffles, first_epochs, strict=True):
                self._counters.append(shuffle_epochs.EpochCounter(self._copies[shuffle]))
                self._counters[-1].set(first + self._passed_epochs.get(shuffle, 0))
        options = tf.data.Options()
        options.experimental_warm_start = False  # A record may yet be restored.
        self.iterator = iter(dataset.with_options(options))

    def record(self, read: int) -> Record:
        """Returns the iterator's state.

        Raises:
            UNSAVABLE: A stage has state that tf.data cannot save.
        """
        state = data_compat.save_position(self.iterator)
        counts: list[int] = []
        are_all_open = shuffle_states.open_shuffles(state) >= len(self._counters)
        if self._pipeline.has_inner_shuffles or not are_all_open:
            # A prefetching thread may start an epoch meanwhile. It rests once its buffer is full.
            while (latest := [counter.get() for counter in self._counters]) != counts:
                counts, state = latest, data_compat.save_position(self.iterator)
        return Record(state, read, self._skipped, counts)

    def restore(self, record: Record) -> None:
        data_compat.restore_position(self.iterator, record.state)
        for counter, epoch in zip(self._counters, record.epochs, strict=False):
            counter.set(epoch)

    def _copy(self, renewed: Iterable[Stage]) -> dict[Stage, Stage]:
        """Returns what to read in place of each stage: itself, wherever nothing has to differ."""
        pipeline, renewed = self._pipeline, set(renewed)
        if not pipeline.can_replace(renewed):
            renewed = set()
        copies: dict[Stage, Stage] = {}
        for stage in pipeline.stages:
            inputs = [copies[part] for part in inputs_of(stage)]
            if self._goes_around(stage):
                copies[stage] = inputs[0]
            elif stage in renewed or inputs != inputs_of(stage):
                copies[stage] = dataset_copies.remade(stage, inputs)
            else:
                copies[stage] = stage
        return copies

    def _goes_around(self, stage: Stage) -> bool:
        if kind_of(stage) != "Cache" or not (prefix := data_compat.cache_file_of(stage)):
            return False
        self._claims.append(FileCache(prefix))
        return not self._claims[-1].is_usable and self._pipeline.can_replace([stage])

    def _from(self, stage: Stage, count: int) -> Stage:
        """Returns `stage` less its first `count` elements, doing as little of their work as it can.

        Maps and batches are left out by skipping before them, and whole passes by counting them.
        """
        if not count:
            return self._copies[stage]
        if per_element := self._pipeline.inputs_per_element(stage):
            [source] = inputs_of(stage)
            return dataset_copies.remade(stage, [self._from(source, count * per_element)])
        if period := self._pipeline.period(stage):
            [source] = inputs_of(stage)
            passes, offset = divmod(count, period)
            repeats = data_compat.settings_of(stage)["count"]
            if repeats < 0 or passes < repeats:
                self._passed_epochs = dict.fromkeys(data_compat.stages_of(source), passes)
                later = self._copies[source].repeat(-1 if repeats < 0 else repeats - passes - 1)
                first = dataset_copies.with_spec_of(later, self._from(source, offset))
                return first.concatenate(later)
        return self._copies[stage].skip(count)


def _release(claims: list[FileCache]) -> None:
    for claim in claims:
        claim.release()
