"""Keeps the replicas' copies equal around a pass that draws random numbers or writes variables."""

from collections.abc import Sequence

import tensorflow as tf

from distdispatch.devices import randomness
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import specs_of
from distdispatch.step.dry_run import FRACTION, Findings
from distdispatch.step.own_step import zero_unless
from distdispatch.step.packing import Packing


class ReplicaState:
    """Adds to the graph being traced what one replica does before and after its pass.

    Each replica's seeds are shifted and shifted back. What it writes to a drifting variable is
    undone, and all replicas then take the mean change, or for whole numbers the first one's.

    Args:
        metrics: The variables that must stay as they are when the shard is empty.
    """

    def __init__(
        self, replicas: Replicas, findings: Findings, metrics: Sequence[tf.Variable]
    ) -> None:
        self._replicas = replicas
        self._seeds, self._metrics = findings.seeds, list(metrics)
        self._drifting = [v for v in findings.drifting if v.dtype != tf.string]
        self._is_needed = bool(self._seeds or self._drifting or self._metrics)
        if not self._is_needed:
            return
        kept = [tf.TensorSpec(v.shape, v.dtype) for v in (*self._drifting, *self._metrics)]
        changes = [tf.TensorSpec(v.shape, _change_dtype(v)) for v in self._drifting]
        self._packing = Packing(changes)
        self._enter = Replicated.of(replicas, self._before, [])
        self._leave = Replicated.of(replicas, self._after, [kept, FRACTION])
        self._settle: Replicated | None = None

    def enter(self, slot: int) -> list[tf.Tensor]:
        """Returns the values that `leave` needs."""
        return list(self._enter.on(slot)) if self._is_needed else []

    def leave(self, slot: int, kept: list[tf.Tensor], fraction: tf.Tensor) -> list[tf.Tensor]:
        """Returns the replica's share of the changes, to be summed over the replicas."""
        return list(self._leave.on(slot, kept, fraction)) if self._is_needed else []

    def settle(self, slot: int, changes: list[tf.Tensor]) -> None:
        if changes:
            specs = [specs_of(changes)]
            self._settle = self._settle or Replicated.of(self._replicas, self._change, specs)
            self._settle.on(slot, changes)

    def _before(self, slot: int) -> list[tf.Tensor]:
        kept = [tf.identity(copy) for copy in self._copies([*self._drifting, *self._metrics], slot)]
        self._shift_seeds(slot, 1)
        return kept

    def _after(self, slot: int, kept: list[tf.Tensor], fraction: tf.Tensor) -> list[tf.Tensor]:
        self._shift_seeds(slot, -1)
        has_rows, olds = fraction > 0, iter(kept)
        is_first = tf.cast(_replica_id(), tf.int64) == 0
        changes = []
        for copy, old in zip(self._copies(self._drifting, slot), olds, strict=False):
            dtype = _change_dtype(copy)
            change = tf.cast(copy, dtype) - tf.cast(old, dtype)
            if dtype.is_floating:
                changes.append(zero_unless(has_rows, change * tf.cast(fraction, dtype)))
            else:
                changes.append(zero_unless(is_first, change))
            copy.assign(old, read_value=False)
        for copy, old in zip(self._copies(self._metrics, slot), olds, strict=True):
            copy.assign(tf.where(has_rows, copy, old), read_value=False)
        return self._packing.pack(changes)

    def _change(self, slot: int, changes: list[tf.Tensor]) -> None:
        copies = self._copies(self._drifting, slot)
        for copy, change in zip(copies, self._packing.unpack(changes), strict=True):
            copy.assign(tf.cast(tf.cast(copy, change.dtype) + change, copy.dtype), read_value=False)

    def _shift_seeds(self, slot: int, sign: int) -> None:
        for state in self._copies(self._seeds, slot):
            stride = tf.constant([sign * randomness.REPLICA_STRIDE, 0], state.dtype)
            state.assign_add(tf.cast(_replica_id(), state.dtype) * stride, read_value=False)

    def _copies(self, variables: Sequence[tf.Variable], slot: int) -> list[tf.Variable]:
        return [self._replicas.component(variable, slot) for variable in variables]


def _replica_id() -> tf.Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def _change_dtype(variable: tf.Variable) -> tf.DType:
    return variable.dtype if variable.dtype.is_floating else tf.int64
