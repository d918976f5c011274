"""Which epoch's order a tf.data shuffle gives next."""

import functools
import weakref

import tensorflow as tf

from distdispatch.compat import datasets as data_compat
from distdispatch.compat import shuffle_states
from distdispatch.data.pipeline import Pipeline, Stage, is_unseeded

# Reading a count takes time for each slot of the shuffle's buffer: about a second at this size.
_LARGEST_BUFFER_ASKED = 1 << 16

# The reader that fills a cache fixes its order, so all readers start its shuffles at one epoch.
_cached_epochs: weakref.WeakKeyDictionary[Stage, int] = weakref.WeakKeyDictionary()


class EpochCounter:
    """The count that all iterators of a shuffle share. Making this object adds one to it.

    TensorFlow shows the count only in an iterator's state, so this holds one that it never reads.
    """

    def __init__(self, shuffle: Stage) -> None:
        self._iterator = _plain_iterator(shuffle)

    def get(self) -> int:
        return shuffle_states.epoch_in(data_compat.save_position(self._iterator))

    def set(self, epoch: int) -> None:
        # A small shuffle's state stands in for one that would list every slot of a large buffer.
        state = shuffle_states.with_epoch(_unread_state(), epoch)
        data_compat.restore_position(self._iterator, state)


def first_epochs(pipeline: Pipeline) -> list[int]:
    """Returns the epoch at which an iterator that was opened now would start each shuffle."""
    late = pipeline.late_shuffles()
    epochs = []
    for shuffle in pipeline.shuffles:
        epoch = _cached_epochs.get(shuffle)
        if epoch is None:
            epoch = _next_epoch(shuffle) + (shuffle in late)
        if shuffle in pipeline.cached:
            _cached_epochs[shuffle] = epoch
        epochs.append(epoch)
    return epochs


def start_at(pipeline: Pipeline, epochs: list[int]) -> None:
    """Notes the first epochs of a resumed run, for other readers of its caches."""
    for shuffle, epoch in zip(pipeline.shuffles, epochs, strict=True):
        if shuffle in pipeline.cached:
            _cached_epochs[shuffle] = epoch


def rewind_cached(pipeline: Pipeline) -> None:
    """Lets a reader fill a cache in the order in which training fills it."""
    for shuffle in pipeline.shuffles:
        if shuffle in _cached_epochs:
            EpochCounter(shuffle).set(_cached_epochs[shuffle])


def _next_epoch(shuffle: Stage) -> int:
    slots = data_compat.settings_of(shuffle)["buffer_size"]
    if is_unseeded(shuffle) or slots > _LARGEST_BUFFER_ASKED:
        return 0
    return EpochCounter(shuffle).get() - 1


@functools.cache
def _unread_state() -> bytes:
    return data_compat.save_position(_plain_iterator(tf.data.Dataset.range(1).shuffle(1, seed=1)))


def _plain_iterator(shuffle: Stage) -> tf.data.Iterator:
    """An iterator that tf.data adds no stage to, so that any shuffle's state fits any other."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_symbolic_checkpoint = False
    options.experimental_warm_start = False
    return iter(shuffle.with_options(options))
