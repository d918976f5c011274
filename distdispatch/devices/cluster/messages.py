"""Small messages between the workers of a cluster."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from distdispatch.devices.replicas import Replicas

_PEER_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)


class Exchange:
    """Every worker must make the same calls in the same order. On one machine they cost nothing."""

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self._gather = tf.function(
            self._gather_words, input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False
        )

    def share(self, message: Any) -> list[Any]:
        """Returns each worker's JSON message, the chief's first."""
        if not self.replicas.in_cluster:
            return [message]
        text = json.dumps(message).encode() + b"\n"
        words = np.frombuffer(text + b" " * (-len(text) % 4), np.int32)
        try:
            with self.replicas.one_thread_at_a_time():
                everyone = self._gather(words).numpy().tobytes()
        except tf.errors.OpError as error:
            self.blame_peers(error)
            raise
        return [json.loads(line) for line in everyone.split(b"\n")[:-1]]

    def require_same(self, facts: Mapping[str, Any], remedy: str) -> None:
        """Raises on every worker, and says what differs, unless all have the same `facts`."""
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
            late = isinstance(error, tf.errors.DeadlineExceededError)
            cause = "did not answer in time" if late else "has stopped or cannot be reached"
            raise ConnectionError(
                f"Another worker {cause}. Start the job again on every worker; it resumes from "
                "the last checkpoint."
            ) from error

    def _gather_words(self, words: tf.Tensor) -> tf.Tensor:
        rest = [words[:0]] * (len(self.replicas.ids) - 1)
        return self.replicas.gather([words, *rest])


def fingerprint(batch: Any) -> int:
    """Returns a checksum that is equal for equal batches."""
    checksum = 0
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        if leaf is not None:
            checksum = zlib.crc32(tf.io.serialize_tensor(leaf).numpy(), checksum)
    return checksum


def _difference(mine: Any, theirs: Any) -> str:
    if isinstance(mine, dict) and isinstance(theirs, dict):
        mine = {key: value for key, value in mine.items() if theirs.get(key) != value}
    text = repr(mine)
    return text if len(text) < 200 else f"{text[:200]}..."
