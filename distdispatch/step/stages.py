"""The stages of an entry's step for one kind of shard: contribute, sum and apply."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from distdispatch.devices.batches import Batch
from distdispatch.engines.meetings import Host
from distdispatch.engines.replicated import Recording, Replicated
from distdispatch.engines.tracing import specs_of
from distdispatch.step.dry_run import Findings
from distdispatch.step.gradients import Gradients, Layout, ShardPass
from distdispatch.step.metrics import MetricStore
from distdispatch.step.packing import Packing
from distdispatch.step.replica_state import ReplicaState
from distdispatch.step.setting import Setting
from distdispatch.step.shards import Shards


class Terms(NamedTuple):
    """What one replica adds to a step, or the sums over the replicas."""

    gradients: Gradients
    changes: list[tf.Tensor]


class Stages:
    """Each method adds one stage to the graph being traced, and returns its values.

    Attributes:
        layout: What the gradients stand for.
        is_compiled: Whether XLA compiles the gradients.
        runs_apart: Whether each replica can contribute by itself, with `contribute_on`.
        uses_strategy: Whether it runs the strategy's own collectives.
    """

    def __init__(
        self,
        setting: Setting,
        code: ShardPass,
        recording: Recording[Layout],
        findings: Findings,
        metrics: MetricStore,
    ) -> None:
        self.layout = recording.facts
        self._setting, self._code, self._metrics = setting, code, metrics
        self._sums, self._replicas = setting.sums, code.replicas
        with code.being_traced():
            self._pass = Replicated(
                recording, jit_compile=recording.for_xla, stand_ins=metrics.stand_ins
            )
        guarded = metrics.variables if code.may_be_empty else []
        self._state = ReplicaState(self._replicas, findings, guarded)
        self._updates: dict[tuple[int, bool], Replicated] = {}
        self.is_compiled = self._pass.is_compiled
        self.runs_apart = findings.has_one_home and not self._pass.meets
        self.uses_strategy = self._pass.needs_real_replicas

    def contribute(self, shards: Shards, is_sharded: bool) -> list[Terms]:
        """Runs the forward and backward pass on each replica.

        `is_sharded` means that the parts were not cut from one batch.
        """
        kept = []
        for slot in range(len(shards.parts)):
            with self._replicas.on(slot):
                kept.append(self._state.enter(slot))
        unlike = (
            f"The shards of entry {self._code.task.name!r} are not padded alike, so what needs the "
            "whole batch is computed on each shard alone. Pad them to one length."
        )
        host = Host(self._sums, unlike if is_sharded else None)
        with self._code.being_traced(), self._metrics.in_use():
            arguments = list(zip(shards.parts, shards.fractions, strict=True))
            gradients = self._pass.on_all(arguments, host)
        terms = []
        for slot, fraction in enumerate(shards.fractions):
            with self._replicas.on(slot):
                terms.append(Terms(gradients[slot], self._state.leave(slot, kept[slot], fraction)))
        return terms

    def contribute_on(self, slot: int, shard: Batch, fraction: tf.Tensor) -> Terms:
        """One replica's side of `contribute`, on the current device."""
        kept = self._state.enter(slot)
        gradients = self._pass.on(slot, shard, fraction)
        return Terms(gradients, self._state.leave(slot, kept, fraction))

    def sum(self, terms: Sequence[Terms]) -> list[Terms]:
        """Returns, on each replica, the sums over all. Sparse gradients are joined instead."""
        if self._replicas.count == 1:
            return list(terms)
        dense = [(t.gradients.scalars, t.gradients.packs, t.changes) for t in terms]
        summed = all_sum(self._setting, dense)
        rows = [
            [self._joined(parts) for parts in zip(*gradient, strict=True)]
            for gradient in zip(*(t.gradients.rows for t in terms), strict=True)
        ]
        return [
            Terms(Gradients(scalars, packs, [(v[slot], i[slot]) for v, i in rows]), changes)
            for slot, (scalars, packs, changes) in enumerate(summed)
        ]

    def apply(self, slot: int, terms: Sequence[Terms], in_switch: bool) -> tf.Tensor | None:
        """Updates one replica's variables by the sum of `terms`. Returns the gradient's norm."""
        columns = zip(*(term.changes for term in terms), strict=True)
        self.settle(slot, [tf.add_n(list(column)) for column in columns])
        if not (self.layout.dense or self.layout.sparse):
            return None
        gradients, key = [term.gradients for term in terms], (len(terms), in_switch)
        if key not in self._updates:
            task, updates = self._code.task, self._setting.updates
            self._updates[key] = updates.of_entry(task, self.layout, gradients, in_switch)
        return self._updates[key].on(slot, *gradients)

    def settle(self, slot: int, changes: list[tf.Tensor]) -> None:
        """The part of `apply` for the variables that the forward pass writes."""
        self._state.settle(slot, changes)

    def _joined(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self._replicas.share_memory:
            with self._replicas.on(0):
                return [tf.concat(list(parts), 0)] * len(parts)
        joined = self._sums.join(parts)[0]
        for tensor in joined:
            tensor.set_shape([None, *parts[0].shape[1:]])
        return joined


def all_sum(setting: Setting, nests: Sequence[Batch]) -> list[Batch]:
    """Sums each replica's nest of tensors, and returns the sums on each replica's device."""
    sums, replicas = setting.sums, setting.sums.replicas
    flat = [tf.nest.flatten(nest) for nest in nests]
    if replicas.share_memory or replicas.count == 1:
        totals = sums.total(flat)
    else:
        packing = Packing(flat[0], for_network=replicas.in_cluster)

        def reduce(slot: int, mine: list[tf.Tensor]) -> list[tf.Tensor]:
            return packing.unpack(sums.across_devices(packing.pack(mine), slot))

        # A collective takes its rank from its device, so one trace serves all replicas.
        traced = Replicated.of(replicas, reduce, [specs_of(flat[0])])
        totals = traced.on_all([[mine] for mine in flat])
    return [tf.nest.pack_sequence_as(nests[0], total) for total in totals]
