"""A tf.data iterator whose saved position includes the order of the epochs to come.

Each `shuffle` counts its epochs in a resource that all of its iterators share. TensorFlow saves
the count only through an iterator that is still open, and a later stage closes its input as soon
as that has ended. A position saved near the end of an epoch would thus resume with an earlier
epoch's order. A witness, an iterator that is never read, saves and restores the count instead.
"""

from typing import Any

import tensorflow as tf

from distdispatch.compat import datasets as data_compat

UNSAVABLE = (tf.errors.FailedPreconditionError, tf.errors.UnimplementedError)


class SavableIterator:
    """`iterator` gives the batches that `iter(dataset)` would, with one exception.

    A shuffle that opens only when read, behind another shuffle or `concatenate`, starts with the
    order of its second epoch.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.iterator = _idle_iterator(dataset)
        self._witnesses: list[Any] = []
        self._has_inner_shuffles = False
        if shuffles := data_compat.shuffles_in(dataset):
            try:
                start = data_compat.save_position(self.iterator)
            except UNSAVABLE:
                return
            self._witnesses = list(map(_idle_iterator, shuffles))
            data_compat.restore_position(self.iterator, start)  # Opening them counted as an epoch.
            ops, _ = data_compat.dataset_traits(dataset)
            self._has_inner_shuffles = any(op.startswith("Shuffle") for op in ops)

    def save(self) -> list[bytes]:
        """Returns the iterator's position, followed by the witnesses' where they are needed."""
        position = data_compat.save_position(self.iterator)
        are_all_open = data_compat.open_shuffles(position) >= len(self._witnesses)
        if are_all_open and not self._has_inner_shuffles:
            return [position]
        before = None
        # A prefetching thread may start an epoch meanwhile. It rests once its buffer is full.
        while (counts := list(map(data_compat.save_position, self._witnesses))) != before:
            before, position = counts, data_compat.save_position(self.iterator)
        return [position, *counts]

    def restore(self, positions: list[bytes]) -> None:
        for iterator, position in zip([self.iterator, *self._witnesses], positions, strict=False):
            data_compat.restore_position(iterator, position)


def _idle_iterator(dataset: tf.data.Dataset) -> Any:
    """An iterator that reads nothing until it is asked to."""
    options = tf.data.Options()
    options.experimental_warm_start = False
    return iter(dataset.with_options(options))
