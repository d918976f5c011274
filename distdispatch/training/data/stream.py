"""A place in a source of batches: it can be advanced, saved and restored."""

import abc
from typing import Any

from distdispatch.devices import batches
from distdispatch.devices.batches import LocalBatches

SKIPS = "is read again from its start on resume, which is exact only if it repeats its batches"

State = dict[str, Any]


class Stream(abc.ABC):
    """Batches as tensors. `label` names the source in messages.

    Attributes:
        signature: The specs of every batch, where the source states them.
        taken: The batches handed out so far.
    """

    signature: Any = None

    def __init__(self, label: str, repeats: bool) -> None:
        self.label = label
        self._subject = f"A batch of {label[0].lower()}{label[1:]}"
        self.repeats = repeats
        self.taken = 0

    @abc.abstractmethod
    def next(self) -> Any:
        """Returns the next batch, or None at the end."""

    @abc.abstractmethod
    def peek_signature(self) -> Any:
        """Returns the specs of a batch without taking it, or None at the end."""

    @abc.abstractmethod
    def caveat(self) -> str | None:
        """Says why a resume may not be exact, if it may not."""

    @abc.abstractmethod
    def save(self) -> tuple[State, bytes | None]:
        """Returns the place, and tf.data's own record of it."""

    @abc.abstractmethod
    def restore(self, state: State, position: bytes | None) -> None:
        """Goes to a saved place."""

    def remaining(self) -> float | None:
        """How many batches are sure to come, or None if only reading can tell."""
        return None

    def shuffles(self) -> list[Any]:
        """The tf.data shuffles that it reads through."""
        return []

    def _empty(self) -> ValueError:
        return ValueError(f"{self.label} is empty. Give it at least one batch.")

    def _cannot_restart(self) -> ValueError:
        return ValueError(
            f"{self.label} has ended and cannot be restarted. Pass a dataset, a list or another "
            'source that can be read again, or set when_exhausted to "drop" or "stop".'
        )


class ShardedStream(Stream):
    """This worker's own shard of the data, in batches of one replica's size."""

    def __init__(self, inner: Stream, local_replicas: int) -> None:
        super().__init__(inner.label, inner.repeats)
        self._inner = inner
        self._local_replicas = local_replicas
        self._filler: Any = None

    def next(self) -> Any:
        parts = [self._inner.next() for _ in range(self._local_replicas)]
        if parts[0] is None:
            return None
        self._filler = parts[0]
        return LocalBatches(self.nothing()[0] if part is None else part for part in parts)

    def nothing(self) -> LocalBatches:
        """Empty batches, with which a worker that has finished keeps the others company."""
        return LocalBatches([batches.without_rows(self._filler)] * self._local_replicas)

    def peek_signature(self) -> Any:
        signature = self._inner.peek_signature()
        return None if signature is None else LocalBatches([signature] * self._local_replicas)

    def caveat(self) -> str | None:
        return self._inner.caveat()

    def save(self) -> tuple[State, bytes | None]:
        return self._inner.save()

    def restore(self, state: State, position: bytes | None) -> None:
        self._inner.restore(state, position)
