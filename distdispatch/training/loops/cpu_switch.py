"""Chooses among steps on each CPU device by calling a function, and so skips the other entries.

TensorFlow turns an ordinary switch into one flat graph, and visits the dead ops of every branch at
each step, which doubles a small step's time. A switch that stays a call cannot span devices, so
each device has one to contribute and one to apply.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.data.dataset_stream import DatasetStream
from distdispatch.devices.batches import Batch, Specs
from distdispatch.devices.replicas import Replicas
from distdispatch.engines import switch
from distdispatch.engines.sums import Sums
from distdispatch.engines.tracing import specs_of
from distdispatch.step import outcome, shards
from distdispatch.step.stages import Stages


class _Parcel(NamedTuple):
    """What a switch gave, as one opaque scalar, since its branches must agree in what they return.

    Attributes:
        specs: What is inside, by the entry that was picked.
    """

    tensor: tf.Tensor
    specs: dict[int, Specs]

    def opened(self, index: int) -> Batch:
        leaves = tf.nest.flatten(self.specs[index])
        tensors = tf.raw_ops.OptionalGetValue(
            optional=self.tensor,
            output_types=[spec.dtype for spec in leaves],
            output_shapes=[spec.shape for spec in leaves],
        )
        return tf.nest.pack_sequence_as(self.specs[index], tensors)


def may_branch(stages: Mapping[int, Stages], replicas: Replicas) -> bool:
    """Whether `step` can run these. On a GPU, such a call expects int32 in other memory."""
    return len(stages) > 1 and replicas.share_memory and all(s.runs_apart for s in stages.values())


def step(
    pick: tf.Tensor,
    streams: Mapping[int, DatasetStream],
    stages: Mapping[int, Stages],
    sums: Sums,
    padded: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Adds a step to the graph being traced. `padded` gives the entries' outcomes one shape."""
    replicas = sums.replicas

    def on_pick(branch: Callable[[int], tf.Tensor], by_call: bool = True) -> tf.Tensor:
        cases = {index: functools.partial(branch, index) for index in stages}
        return switch.switch(pick, cases, tf_compat.case_by_call if by_call else tf.switch_case)

    def parcel(branch: Callable[[int], Batch], by_call: bool = True) -> _Parcel:
        specs = {}

        def wrapped(index: int) -> tf.Tensor:
            nest = branch(index)
            specs[index] = specs_of(nest)
            return tf.raw_ops.OptionalFromValue(components=tf.nest.flatten(nest))

        return _Parcel(on_pick(wrapped, by_call), specs)

    def contribute(slot: int, index: int) -> Batch:
        cut = batch.opened(index)
        return stages[index].contribute_on(slot, cut.parts[slot], cut.fractions[slot])

    def apply(slot: int, index: int) -> tf.Tensor:
        terms = [one.opened(index) for one in contributions]
        norm = stages[index].apply(slot, terms, in_switch=False)
        if slot:
            return tf.zeros([])
        scalars = tf.add_n([term.gradients.scalars for term in terms])
        return padded(outcome.pack(batch.opened(index).rows, scalars, norm))

    batch = parcel(lambda index: shards.cut(streams[index].next_in_graph(), sums), by_call=False)
    contributions, outcomes = [], []
    for slot in range(len(replicas.ids)):
        with replicas.on(slot), graphs.calls_on_one_device():
            contributions.append(parcel(functools.partial(contribute, slot)))
    for slot in range(len(replicas.ids)):
        with replicas.on(slot), graphs.calls_on_one_device():
            outcomes.append(on_pick(functools.partial(apply, slot)))
    return outcomes[0]
