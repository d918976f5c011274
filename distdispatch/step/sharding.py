"""Gives each variable's optimizer state to one of a machine's devices (ZeRO's first stage).

The state stays whole, so every optimizer is exact. Its owner updates the variable, and the other
devices copy it.
"""

import logging
import math
from collections.abc import Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import keras as keras_compat
from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices import scopes
from distdispatch.devices.replicas import Replicas
from distdispatch.step import optimizers
from distdispatch.step.tasks import Task, unique

_logger = logging.getLogger("distdispatch")
# The owner's slot, by the ids of the optimizer and of the variable that it updates.
Owners: TypeAlias = dict[tuple[int, int], int]


def place(tasks: Sequence[Task], replicas: Replicas, is_sharded: bool, before: Owners) -> Owners:
    """Moves the optimizers' state to its owners, and mirrors the rest. Owners stay as `before`."""
    slots = _shardable_slots(tasks) if is_sharded and len(replicas.ids) > 1 else {}
    owners = {key: before[key] for key in slots if key in before}
    sizes = {key: sum(map(_bytes, some)) for key, some in slots.items()}
    loads = [
        sum(sizes[key] for key in owners if owners[key] == s) for s in range(len(replicas.ids))
    ]
    for key in sorted((key for key in slots if key not in owners), key=lambda key: -sizes[key]):
        owners[key] = loads.index(min(loads))
        loads[owners[key]] += sizes[key]
    homes = {id(slot): owners[key] for key, some in slots.items() for slot in some}
    for task in tasks:
        for optimizer in filter(None, task.optimizers):
            for variable in optimizers.variables_of(optimizer):
                _move(variable, homes.get(id(variable)), replicas)
    return owners


def _shardable_slots(tasks: Sequence[Task]) -> dict[tuple[int, int], list[keras.Variable]]:
    def updaters(some: Sequence[Task]) -> list[keras.Optimizer]:
        given = (optimizer for task in some for optimizer in filter(None, task.optimizers))
        return unique(one for optimizer in given for one in optimizers.updaters_in(optimizer))

    slots, in_own_steps = {}, updaters([task for task in tasks if task.runs_own_step()])
    for updater in updaters(tasks):
        if updater in in_own_steps or not optimizers_compat.works_by_variable(updater):
            _logger.warning(
                "The state of optimizer %r stays on every device, because it must see all "
                "gradients at once: it accumulates, has an own apply, or is in an own train_step.",
                updater.name,
            )
            continue
        variables = optimizers_compat.optimized_variables(updater)
        for variable, some in zip(variables, optimizers_compat.slots_of(updater), strict=True):
            slots[id(updater), id(variable)] = some
    return slots


def _move(variable: keras.Variable, slot: int | None, replicas: Replicas) -> None:
    """Stores a variable on one replica's device, or for None on all."""
    stored = scopes.storage(variable)
    is_mirrored = isinstance(stored, tf.distribute.DistributedValues)
    with graphs.at_top_level(replicas.strategy if slot is None else None), replicas.on(slot or 0):
        if slot is None:
            if is_mirrored or not scopes.mirrors(replicas.strategy):
                return
        elif not is_mirrored and stored.device == tf.zeros([]).device:
            return
        value = tf.identity(scopes.copies(variable)[slot if is_mirrored and slot else 0])
        keras_compat.store_in(variable, tf.Variable(value, False, name=variable.name))


def _bytes(variable: keras.Variable) -> int:
    return int(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size)
