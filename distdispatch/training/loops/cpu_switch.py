"""Chooses among steps on each CPU device by calling a function, and so skips the other entries.

TensorFlow turns an ordinary switch into one flat graph, and visits the dead ops of every branch at
each step, which doubles a small step's time. A switch that stays a call cannot span devices, so
each device has one to contribute and one to update.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import scopes
from distdispatch.devices.replicas import Replicas
from distdispatch.engines import switch
from distdispatch.engines.tracing import specs_of
from distdispatch.training.loops.span import Entry
from distdispatch.training.step.gradients import Contribution


def may_branch(entries: Mapping[int, Entry]) -> bool:
    """Whether to try `step`. On a GPU, such a call expects int32 arguments in other memory."""
    tasks = [entry.step.task for entry in entries.values()]
    return (
        len(tasks) > 1
        and all(scopes.are_on_cpu(task.variables) for task in tasks)
        and not any(task.runs_own_step() for task in tasks)
    )


def step(
    pick: tf.Tensor,
    entries: Mapping[int, Any],
    replicas: Replicas,
    finish: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Adds a step of prepared entries to the graph. `finish` gives their reports one shape."""
    works: dict[tuple[int, int], tuple[Contribution, Any]] = {}

    def on_pick(branch: Callable[..., Any], slot: int) -> Any:
        def blamed(index: int) -> Any:
            with entries[index].step.blamed():
                return branch(index, slot)

        cases = {index: functools.partial(blamed, index) for index in entries}
        return switch.switch(pick, cases, tf_compat.case_by_call)

    def contribute(index: int, slot: int) -> tf.Tensor:
        entry = entries[index]
        work, sent = entry.step.contribute(_unwrapped(batch, entry.stream.signature), slot)
        works[index, slot] = work, specs_of(sent)
        return _wrapped(sent)

    def update(index: int, slot: int) -> tf.Tensor:
        received = [_unwrapped(one, works[index, i][1]) for i, one in enumerate(parcels)]
        return finish(entries[index].step.update(works[index, slot][0], received, slot))

    def read(index: int) -> tf.Tensor:
        return _wrapped(entries[index].stream.next_in_graph())

    batch = switch.switch(pick, {index: functools.partial(read, index) for index in entries})
    parcels = replicas.run(functools.partial(on_pick, contribute))
    reports = []
    for slot, device in enumerate(replicas.devices):
        with tf.device(device):
            reports.append(on_pick(update, slot))
    return reports[0]


def _wrapped(nest: Any) -> tf.Tensor:
    """One opaque scalar, since the branches of a switch must agree in what they return."""
    return tf.raw_ops.OptionalFromValue(components=tf.nest.flatten(nest))


def _unwrapped(parcel: tf.Tensor, specs: Any) -> Any:
    leaves = tf.nest.flatten(specs)
    tensors = tf.raw_ops.OptionalGetValue(
        optional=parcel,
        output_types=[spec.dtype for spec in leaves],
        output_shapes=[spec.shape for spec in leaves],
    )
    return tf.nest.pack_sequence_as(specs, tensors)
