"""Small messages between the workers of a cluster."""

import functools
import json
import threading
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from distdispatch.compat import cluster as cluster_compat
from distdispatch.compat import graphs
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices.batches import Batch, on_host
from distdispatch.devices.cluster import watchdog
from distdispatch.devices.replicas import Replicas

Json: TypeAlias = Any  # Whatever `json.dumps` takes; its shape is the caller's to know.

_PEER_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)


class Exchange:
    """Passes values between the workers' hosts. On one machine its calls cost nothing.

    Every worker must make the same calls in the same order, and first use its Exchanges in the
    same order. Each has a collective group of its own, so that two may be in use at once.

    Args:
        replicas: The replicas of the job's strategy.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self._lock = threading.Lock()
        self._gathers: dict[tf.TensorSpec, tf_compat.ConcreteFunction] = {}

    def joined(self, tensor: tf.Tensor) -> tf.Tensor:
        """Joins every worker's tensor along axis 0, the chief's first."""
        if not self.replicas.in_cluster:
            return tensor
        with on_host():
            sent = _widened(tensor)
            gather = self._traced_gather(sent) if tf.executing_eagerly() else self._gather
            return tf.cast(self._watched(gather, sent), tensor.dtype)

    def total(self, tensor: tf.Tensor) -> tf.Tensor:
        """Sums every worker's tensor."""
        if not self.replicas.in_cluster:
            return tensor
        with on_host():
            return tf.cast(self._watched(self._hosts.all_reduce, _widened(tensor)), tensor.dtype)

    def share(self, message: Json) -> list[Json]:
        """Returns each worker's JSON message, the chief's first."""
        if not self.replicas.in_cluster:
            return [message]
        text = json.dumps(message).encode() + b"\n"
        words = np.frombuffer(text + b" " * (-len(text) % 4), np.int32)
        try:
            with self._lock, on_host():
                everyone = self.joined(tf.constant(words)).numpy().tobytes()
        except tf.errors.OpError as error:
            self.blame_peers(error)
            raise
        return [json.loads(line) for line in everyone.split(b"\n")[:-1]]

    def require_same(self, facts: Mapping[str, Json], remedy: str) -> None:
        """Raises ValueError on every worker, and says what differs, unless all agree.

        Args:
            facts: The values to compare, by the names that the message uses.
            remedy: A sentence that ends the message.
        """
        chief, *others = self.share(facts)
        differences = [
            f"{key}: the chief has {_difference(chief.get(key), other.get(key))} and worker "
            f"{worker} has {_difference(other.get(key), chief.get(key))}"
            for worker, other in enumerate(others, 1)
            for key in {**chief, **other}
            if chief.get(key) != other.get(key)
        ]
        if differences:
            raise ValueError(f"The workers differ in {'; '.join(differences[:5])}. {remedy}")

    def require_same_batches(self, fingerprints: Mapping[str, int]) -> None:
        """Raises on every worker unless all have the same `{source's label: fingerprint}`."""
        chief, *others = self.share(fingerprints)
        for worker, other in enumerate(others, 1):
            if differing := [label for label in chief if other.get(label) != chief[label]]:
                raise ValueError(
                    f"{differing[0]} gives worker {worker} other batches than the chief. Seed its "
                    "shuffles, or make it a function of tf.distribute.InputContext that returns "
                    "one worker's shard."
                )

    def blame_peers(self, error: BaseException) -> None:
        """Raises ConnectionError if `error` is a failed collective, which means a lost worker."""
        if not (self.replicas.in_cluster and isinstance(error, tf.errors.OpError)):
            return
        if isinstance(error, _PEER_ERRORS) or "Collective ops is aborted" in error.message:
            if watchdog.PEER_FAILED in error.message:
                cause = "has ended with an error or on request; its own output says which"
            elif isinstance(error, tf.errors.DeadlineExceededError):
                cause = "did not answer in time"
            else:
                cause = "has stopped or cannot be reached"
            raise ConnectionError(
                f"Another worker {cause}. When all start again, a run with a directory resumes "
                "from its last checkpoint."
            ) from error

    def _watched(self, collective: Callable[[tf.Tensor], tf.Tensor], sent: tf.Tensor) -> tf.Tensor:
        if not tf.executing_eagerly():
            return watchdog.counted(collective, sent, self._counter)
        with watchdog.waiting():
            return collective(sent)

    def _gather(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._hosts.all_gather(tensor, 0)

    def _traced_gather(self, tensor: tf.Tensor) -> tf_compat.ConcreteFunction:
        spec = tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype)
        if spec not in self._gathers:
            function = tf.function(self._gather, autograph=False)
            self._gathers[spec] = function.get_concrete_function(spec)
        return self._gathers[spec]

    @functools.cached_property
    def _counter(self) -> tf.Variable:
        with graphs.at_top_level(), on_host():
            return watchdog.new_counter()

    @functools.cached_property
    def _hosts(self) -> cluster_compat.Collectives:
        return cluster_compat.host_collectives(self.replicas.strategy, self.replicas.place[1])


def fingerprint(batch: Batch) -> int:
    """Returns a checksum that is equal for equal batches."""
    checksum = 0
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        if leaf is not None:
            checksum = zlib.crc32(tf.io.serialize_tensor(leaf).numpy(), checksum)
    return checksum


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the same values in one of the few types that collective ops take."""
    if tensor.dtype == tf.bfloat16:
        return tf.cast(tensor, tf.float32)
    if tensor.dtype.is_bool or (tensor.dtype.is_integer and tensor.dtype != tf.int32):
        return tf.cast(tensor, tf.int64)
    return tensor


def _difference(mine: Json, theirs: Json) -> str:
    if isinstance(mine, dict) and isinstance(theirs, dict):
        mine = {key: value for key, value in mine.items() if theirs.get(key) != value}
    text = repr(mine)
    return text if len(text) < 200 else f"{text[:200]}..."
