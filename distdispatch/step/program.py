"""An entry's traced pass, as calls on the devices."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from distdispatch.devices import scopes
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import specs_of
from distdispatch.step.backward import Contribution, Pass
from distdispatch.step.context import Context
from distdispatch.step.metrics import MetricStore
from distdispatch.step.parts import Gradient, SparseRows
from distdispatch.step.shards import Shards


class Program:
    """Each method adds calls to the graph being traced. Lists have a value for each local replica.

    Args:
        in_parts: Whether a shard is worked on in micro-batches.

    Attributes:
        sweeps: How often a step goes through its micro-batches. Each sweep but the last only finds
            sums over the whole batch, such as the outputs that a contrastive loss compares. The
            last one computes the gradients, with the same draws (GradCache: Gao and others, 2021).
    """

    def __init__(
        self, traced: Pass, context: Context, metrics: MetricStore, in_parts: bool, for_xla: bool
    ) -> None:
        self.layout, self.is_cut = traced.layout, traced.is_cut
        self._replicas, self._collectives = context.replicas, context.collectives
        self._pass = Replicated(
            context.replicas,
            traced.trace,
            traced.wiring,
            jit_compile=for_xla,
            recomputes=in_parts,
            stand_ins=metrics.stand_ins,
        )
        self.is_compiled = self._pass.is_compiled
        self.sweeps = len(self._pass.stages) if in_parts else 1
        self._result_specs = traced.trace.output_specs
        own = {id(original): stand_in for original, stand_in in metrics.stand_ins}
        self._changed = [own.get(id(variable), variable) for variable in self.layout.changed]
        self._written = [own.get(id(variable), variable) for variable in self.layout.written]

    def specs(self, sweep: int) -> Specs:
        """The specs of one replica's `Contribution` to a sweep."""
        sent = [one.sent for one in self._pass.stages[sweep].all_reduces]
        return self._result_specs if sweep == self.sweeps - 1 else Contribution(specs_of(sent), [])

    def run(
        self, shards: Shards, sweep: int, received: Sequence[Sequence[tf.Tensor]]
    ) -> list[Contribution]:
        """Runs the pass on each replica. `received` has the sums of the earlier sweeps."""
        pairs = zip(shards.parts, shards.first_rows, strict=True)
        arguments = [(part, first_row, shards.total_rows) for part, first_row in pairs]
        if self.sweeps == 1:
            found = self._pass.on_all(arguments, self._collectives.all_sum)
            return found if self.is_cut else self._from_first(found[0])
        found = []
        for slot, mine in enumerate(arguments):
            with self._replicas.on(slot):
                result = self._pass.stage_on(sweep, slot, mine, received[slot])
            found.append(result if sweep == self.sweeps - 1 else Contribution(result, []))
        return found

    def sync_state(self, sums: Sequence[Sequence[tf.Tensor]]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Gives the changed variables their values. Returns the scalars and the predictions."""
        others = len(sums[0]) - len(self._changed)
        if self._changed:
            self._assign_changed.on_all([[list(mine[others:])] for mine in sums])
        return sums[0][0], list(sums[0][1:others])

    def read_state(self) -> list[list[tf.Tensor]]:
        """Returns the values of what the pass writes, such as seeds, for `write_state`."""
        return self._read_written.on_all([()] * len(self._replicas.ids))

    def write_state(self, values: Sequence[Sequence[tf.Tensor]]) -> None:
        self._assign_written.on_all([[list(mine)] for mine in values])

    def state_specs(self, _: object) -> tuple[Specs]:
        """The signature of `write_state`."""
        specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in self._written]
        return ([specs] * len(self._replicas.ids),)

    def _from_first(self, found: Contribution) -> list[Contribution]:
        """Of an uncut batch, the first replica brings everything and the others zeros."""
        contributions = []
        for slot, replica in enumerate(self._replicas.ids):
            with self._replicas.on(slot):
                zeros = (list(map(_nothing_like, some)) for some in found)
                contributions.append(Contribution(*zeros) if replica else found)
        return contributions

    @functools.cached_property
    def _assign_changed(self) -> Replicated:
        return self._assigning(self._changed)

    @functools.cached_property
    def _assign_written(self) -> Replicated:
        return self._assigning(self._written)

    @functools.cached_property
    def _read_written(self) -> Replicated:
        copies = [scopes.copies(variable)[0] for variable in self._written]
        return Replicated.of(self._replicas, lambda: [copy.read_value() for copy in copies], [])

    def _assigning(self, variables: Sequence[tf.Variable]) -> Replicated:
        def assign(values: Sequence[tf.Tensor]) -> None:
            for variable, value in zip(variables, values, strict=True):
                scopes.copies(variable)[0].assign(value, read_value=False)

        specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
        return Replicated.of(self._replicas, assign, [specs])


def _nothing_like(value: Gradient) -> Batch:
    if isinstance(value, SparseRows):
        return SparseRows(*(tf.zeros([0, *one.shape[1:]], one.dtype) for one in value))
    if value.dtype == tf.string:
        return value
    if value.shape.is_fully_defined():
        return tf.zeros(value.shape, value.dtype)
    with tf.device(value.device):  # Or the tensor would be copied here, only to be measured.
        shape = tf.shape(value)
    zeros = tf.zeros(shape, value.dtype)
    zeros.set_shape(value.shape)
    return zeros
