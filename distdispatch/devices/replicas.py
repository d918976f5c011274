"""A strategy's replicas, addressed as a plain list."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches
from distdispatch.devices.scopes import is_default

_Result = TypeVar("_Result")
_collectives_in_turn = threading.RLock()
_running = threading.local()


@dataclasses.dataclass(frozen=True)
class Shards:
    """A batch, split. `parts` has this process's replicas only; `sizes` has all of them."""

    parts: list[Any]
    sizes: Any
    rows: Any


class Replicas:
    """The replicas of a strategy. Lists hold a value for each replica in this process.

    Attributes:
        count: The replicas on all workers.
        ids: The numbers of those in this process. A replica's place in this list is its slot.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.count: int = strategy.num_replicas_in_sync
        self.ids: list[int] = []
        self._slot = strategy.experimental_distribute_values_from_function(self._add_replica)
        self.in_cluster = len(self.ids) < self.count
        self.is_distributed = not is_default(strategy)
        self.devices = list(strategy.extended.worker_devices) if self.is_distributed else [None]
        homes = self.devices if self.is_distributed else tf.config.list_logical_devices()
        self.on_gpus = any("GPU" in str(device) for device in homes)
        self._uses_collectives = self.count > 1 and not tf_compat.reduces_on_one_device(strategy)

    @property
    def place(self) -> tuple[int, int]:
        """This worker's number, which is 0 for the chief, and the number of workers."""
        return self.ids[0] // len(self.ids), self.count // len(self.ids)

    @property
    def share_memory(self) -> bool:
        """Whether they are virtual CPUs of one process, so that a sum needs no copy."""
        return not (self.on_gpus or self.in_cluster)

    def split(self, batch: Any) -> Shards:
        """Splits a global batch. The first replicas take the rows that are left over."""
        rows = batches.count_rows(batch)
        if rows is None:
            return Shards([batch] * len(self.ids), np.ones(self.count, np.int32), self.count)
        sizes = (rows + np.arange(self.count, dtype=np.int32)[::-1]) // self.count
        parts = batches.cut(batch, sizes, self.count)
        return Shards([parts[replica] for replica in self.ids], sizes, rows)

    def on(self, slot: int) -> contextlib.AbstractContextManager[None]:
        """A scope for one replica's ops."""
        return tf.device(self.devices[slot] or ("GPU:0" if self.on_gpus else "CPU:0"))

    def run(self, function: Callable[[int], _Result]) -> list[_Result]:
        """Calls `function(place in this process)` on each replica, through `strategy.run`."""
        results: dict[int, _Result] = {}

        def keep(slot: int) -> None:
            results[slot] = function(slot)

        _running.now = True
        try:
            self.strategy.run(tf.autograph.experimental.do_not_convert(keep), args=(self._slot,))
        finally:
            _running.now = False
        return [results[slot] for slot in range(len(self.ids))]

    def distribute(self, values: Sequence[Any]) -> Any:
        """Returns TensorFlow's per-replica form of a list."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group - self.ids[0]]
        )

    def one_thread_at_a_time(self) -> contextlib.AbstractContextManager[Any]:
        """Guards the strategy's own collectives, which can mix two threads' values or deadlock."""
        return _collectives_in_turn if self._uses_collectives else contextlib.nullcontext()

    def component(self, variable: tf.Variable, slot: int) -> tf.Variable:
        """Returns one replica's copy of a variable."""
        return getattr(variable, "values", (variable,) * len(self.ids))[slot]

    def _add_replica(self, context: tf.distribute.experimental.ValueContext) -> int:
        self.ids.append(int(context.replica_id_in_sync_group))
        return len(self.ids) - 1


def replicas_met(error: RuntimeError) -> bool:
    """Whether TensorFlow raised `error` for an all-reduce inside a nested function or branch."""
    return "merge_call" in str(error)


def _is_useful(record: logging.LogRecord) -> bool:
    # Running a plain function eagerly is what the user asked for, so the advice does not apply.
    return not (getattr(_running, "now", False) and "eagerly has significant" in str(record.msg))


tf.get_logger().addFilter(_is_useful)
