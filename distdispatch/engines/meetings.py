"""The places in a forward or backward pass where replicas need each other's values."""

import abc
import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeVar

import tensorflow as tf

from distdispatch.devices.batches import TENSORS, Batch, on_host
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.sums import Place, Sums

Kind = Literal["sum", "join", "share_out"]
_Nest = TypeVar("_Nest")
_logger = logging.getLogger("distdispatch")
_this_thread = threading.local()


def whole_batch(nest: _Nest) -> _Nest:
    """Returns every replica's rows of each tensor, in the batch's order, with gradients.

    Call it in an Objective's `loss_fn`, a loss or a layer, and write one-device code from there
    on. On one device, or outside a Trainer, it returns its argument.

    Raises:
        ValueError: A tensor has no rows, or the call is inside `tf.cond`, a loop or a
            `tf.function` of its own, where replicas cannot meet.

    Example:
        >>> dd.whole_batch({"scores": tf.constant([1.0, 2.0])})["scores"].numpy()
        array([1., 2.], dtype=float32)
    """
    meetings = current()
    if meetings is None:
        return nest
    return tf.nest.map_structure(lambda x: meetings.join(x) if isinstance(x, TENSORS) else x, nest)


def current() -> "Meetings | None":
    """Returns the meetings of the replica that this thread is tracing for a Trainer."""
    return getattr(_this_thread, "meetings", None)


@dataclasses.dataclass(frozen=True, eq=False)
class Meeting:
    """One tensor that a replica sends, and the one that it gets back.

    Attributes:
        origin: For "share_out", the "join" whose gradient it is.
    """

    kind: Kind
    sent: tf.Tensor
    received: tf.Tensor
    origin: "Meeting | None" = None


class Meetings(abc.ABC):
    """The meetings of one replica, in the graph that is being traced.

    Attributes:
        held: The meetings so far.
        has_joined: Whether user code has asked for the whole batch, even on one device.
        has_reduced: Whether user code has called `all_reduce`.
        has_merged: Whether user code has called `merge_call`, which needs real replicas.
    """

    def __init__(self, replicas: Replicas, slot: int, own: Iterable[tf.Tensor]) -> None:
        self.replicas = replicas
        self.slot = slot
        self.held: list[Meeting] = []
        self.has_joined = self.has_reduced = self.has_merged = False
        self._own = {tensor.name for tensor in own}
        self._graph = tf.compat.v1.get_default_graph()
        self._is_alone = replicas.count == 1

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before, _this_thread.meetings = current(), self
        try:
            yield
        finally:
            _this_thread.meetings = before

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Makes meetings return what they are given, for code that already has the whole batch."""
        before, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = before

    def sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the sum over the replicas."""
        if self._is_alone:
            return tensor

        @tf.custom_gradient
        def summed(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            return self._meet("sum", value, value.shape).received, lambda grad: self.sum(grad)

        return summed(tf.convert_to_tensor(tensor))

    def join(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the rows of all replicas."""
        self.has_joined = True
        if self._is_alone:
            return tensor
        if isinstance(tensor, tf.RaggedTensor):
            values, lengths = self.join(tensor.values), self.join(tensor.row_lengths())
            return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        if isinstance(tensor, tf.SparseTensor):
            return tf.sparse.from_dense(self.join(tf.sparse.to_dense(tf.sparse.reorder(tensor))))
        if not can_join(tensor):
            raise ValueError(
                "The whole batch of a tensor needs numbers or booleans with one row per example; "
                f"got shape {tensor.shape} and dtype {tensor.dtype.name}."
            )

        @tf.custom_gradient
        def joined(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            rows = value.shape[0] and value.shape[0] * self.replicas.count
            meeting = self._meet("join", value, tf.TensorShape([rows, *value.shape[1:]]))
            return meeting.received, lambda grad: self._share_out(grad, meeting)

        return joined(tensor)

    def differs_by_replica(self, tensors: Iterable[object], but: Iterable[tf.Tensor] = ()) -> bool:
        """Whether any of `tensors` depends on the shard, other than through meetings or `but`."""
        seen = {tensor.ref() for tensor in (*but, *(meeting.received for meeting in self.held))}
        waiting = [t for t in tf.nest.flatten(list(tensors), True) if tf.is_symbolic_tensor(t)]
        while waiting:
            tensor = waiting.pop()
            if tensor.graph is not self._graph or tensor.name in self._own:
                return True
            if tensor.ref() not in seen:
                seen.add(tensor.ref())
                waiting += made_from(tensor)
        return False

    def all_reduce(self, tensor: tf.Tensor, is_mean: bool) -> tf.Tensor:
        if self._is_alone:
            return tensor
        self.has_reduced = True
        return self.sum(tensor) / self.replicas.count if is_mean else self.sum(tensor)

    def all_gather(self, tensor: tf.Tensor, axis: int) -> tf.Tensor:
        if axis == 0:
            return self.join(tensor)
        swapped = tf.experimental.numpy.swapaxes(tensor, 0, axis)
        return tf.experimental.numpy.swapaxes(self.join(swapped), 0, axis)

    def merge(self) -> None:
        self.has_merged = True

    @abc.abstractmethod
    def _exchange(
        self, kind: Kind, sent: tf.Tensor, shape: tf.TensorShape, origin: Meeting | None
    ) -> Meeting: ...

    def _share_out(self, gradient: tf.Tensor, origin: Meeting) -> tf.Tensor:
        @tf.custom_gradient
        def shared(value: tf.Tensor) -> tuple[tf.Tensor, object]:
            meeting = self._meet("share_out", value, origin.sent.shape, origin)
            return meeting.received, lambda grad: self.join(tf.convert_to_tensor(grad))

        return shared(tf.convert_to_tensor(gradient))

    def _meet(
        self, kind: Kind, sent: tf.Tensor, shape: tf.TensorShape, origin: Meeting | None = None
    ) -> Meeting:
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise ValueError(
                "Replicas cannot meet inside tf.cond, a loop or a tf.function of its own, as "
                "whole_batch, all_gather, all_reduce and an optimizer's apply need them to. Move "
                "the call out. To accumulate gradients, set the optimizer's "
                "gradient_accumulation_steps, with a compiled model or a dd.Objective."
            )
        self.held.append(self._exchange(kind, tf.identity(sent), shape, origin))
        return self.held[-1]


class MarkedMeetings(Meetings):
    """Leaves a placeholder at each meeting, where the graph is cut afterwards."""

    def _exchange(
        self, kind: Kind, sent: tf.Tensor, shape: tf.TensorShape, origin: Meeting | None
    ) -> Meeting:
        return Meeting(kind, sent, tf.compat.v1.placeholder(sent.dtype, shape, "meeting"), origin)


class LiveMeetings(Meetings):
    """Meets the other replicas at once, inside `strategy.run`."""

    def __init__(self, host: "Host", slot: int, own: Iterable[tf.Tensor]) -> None:
        super().__init__(host.sums.replicas, slot, own)
        self._host = host

    def _exchange(
        self, kind: Kind, sent: tf.Tensor, shape: tf.TensorShape, origin: Meeting | None
    ) -> Meeting:
        number = len(self.held)

        def meet(strategy: tf.distribute.Strategy, values: object) -> object:
            asked = None if origin is None else self.held.index(origin)
            mine = strategy.experimental_local_results(values)
            return self.replicas.distribute(self._host.hold(number, kind, mine, asked))

        received = tf.distribute.get_replica_context().merge_call(meet, args=(sent,))
        return Meeting(kind, sent, tf.ensure_shape(received, shape), origin)


class Host:
    """Holds the meetings of one pass over all replicas, in the graph around them.

    Args:
        unlike: Logged once if replicas bring tensors that cannot be joined. None means that they
            come from one batch, so that they always can.
    """

    def __init__(self, sums: Sums, unlike: str | None) -> None:
        self.sums = sums
        self._unlike = unlike
        self._places: dict[int, list[Place]] = {}

    def hold(
        self, number: int, kind: Kind, sent: Sequence[tf.Tensor], origin: int | None
    ) -> list[tf.Tensor]:
        """Returns what each replica gets back. Meetings are numbered within the pass."""
        if kind == "sum":
            return [total for (total,) in self.sums.total([[tensor] for tensor in sent])]
        if origin is not None:
            return self.sums.share_out(sent, self._places[origin])
        joined, self._places[number], agree = self.sums.join(sent)
        if self._unlike:
            with on_host():
                tf.cond(agree, lambda: None, self._add_warning)
        return joined

    def _add_warning(self) -> None:
        tf.numpy_function(self._warn, [], [])

    def _warn(self) -> None:
        if self._unlike:
            _logger.warning("%s", self._unlike)
            self._unlike = None


def can_join(value: Batch) -> bool:
    """Whether it is a tensor of numbers or booleans that has rows."""
    if not isinstance(value, TENSORS):
        return False
    dtype = value.dtype
    return bool(value.shape.rank) and (dtype.is_floating or dtype.is_integer or dtype.is_bool)


def made_from(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Returns the tensors that a tensor's value is computed from."""
    op = tensor.op
    # `tf.custom_gradient`, and so each meeting, passes arguments and results through one IdentityN.
    return [op.inputs[tensor.value_index]] if op.type == "IdentityN" else list(op.inputs)
