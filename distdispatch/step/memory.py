"""What happens when a step runs out of memory."""

from collections.abc import Sequence

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.devices import scopes
from distdispatch.devices.replicas import Replicas
from distdispatch.step.entry import Work


class OutOfMemoryError(MemoryError):
    """A step did not fit.

    Attributes:
        is_undone: Whether all state is as it was before the step, so that it may be saved.
    """

    def __init__(self, works: Sequence[Work], is_undone: bool) -> None:
        picks = " and ".join(
            f"{work.variant.entry.task.name!r} on a batch of shape {_shapes(work)}"
            for work in works
        )
        super().__init__(
            f"A device ran out of memory in entry {picks}. Set micro_batch to fewer rows than a "
            "device gets, or shard_optimizer. Neither changes the result, and a saved run goes on "
            "with either."
        )
        self.is_undone = is_undone


class UpdateGate:
    """Holds an update back until all gradients are there, and counts those that it lets through.

    So after a failure it is known whether any weight can have moved.
    """

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self.finished = 0
        with graphs.at_top_level(replicas.strategy), replicas.on(0):
            alone = tf.VariableSynchronization.ON_READ
            self._begun = tf.Variable(0, False, dtype=tf.float64, synchronization=alone)

    def open(self, squares: Sequence[Sequence[tf.Tensor]]) -> list[tf.Operation]:
        """Takes each part's squared norms. In a graph, returns each row's op to wait for."""
        gates = []
        for slot, mine in enumerate(zip(*squares, strict=True)):
            with self._replicas.on(slot):
                # Always 1. TensorFlow drops a control dependency on a function without effects.
                one = tf.cast(tf.not_equal(tf.add_n(list(mine)), -1), tf.float64)
                counter = self._replicas.component(self._begun, slot)
                gates.append(counter.assign_add(one, read_value=False))
        return [] if tf.executing_eagerly() else gates

    def has_opened(self) -> bool:
        """Whether an update has begun and not finished, on any device."""
        return any(scopes.read(copy) > self.finished for copy in scopes.copies(self._begun))


def _shapes(work: Work) -> str:
    leaves = (leaf for leaf in tf.nest.flatten(work.batch) if leaf is not None and leaf.shape.rank)
    return ", ".join(dict.fromkeys(str(tuple(leaf.shape)) for leaf in leaves))
