"""An entry's step as functions that Python calls, traced for each kind of batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from distdispatch.devices.batches import Batch, LocalBatches, Specs
from distdispatch.engines.tracing import Trace, Traces, specs_of, tensors_in
from distdispatch.step import shards
from distdispatch.step.shards import Shards
from distdispatch.step.step import Step

_MOST_TRACES, _MOST_COMPILATIONS = 4, 16


class Ready(NamedTuple):
    """A step that only remains to be run."""

    trace: Trace
    inputs: list[tf.Tensor]


class Launcher:
    """Gets a batch ready for its entry's step, while the step before it may still be running.

    Args:
        work: Traces what to do with shards of some specs, and whether their source is sharded.
            By default, the whole step.
    """

    def __init__(self, step: Step, work: Callable[[Shards, bool], Trace] | None = None) -> None:
        self.step = step
        self._sums = step.setting.sums
        # CPUs gain nothing from a copy ahead, and a second call would cost a small step dearly.
        self._sends_ahead = work is not None or self._sums.replicas.on_gpus
        self._work = work or self._whole_step
        self._varied = Traces(self._first_part)
        self._stated: Trace | None = None
        self._second_parts: dict[Trace, Trace] = {}
        self._signatures: list[Specs] = []
        self._shapes: dict[tuple[tf.TensorShape, ...], Specs] = {}

    def ready(self, batch: Batch) -> Ready:
        return self._ready(self._varied.find(batch), tensors_in(batch))

    def ready_flat(self, tensors: list[tf.Tensor], signature: Specs) -> Ready:
        """For a source that states its shapes, whose batches need no looking at."""
        return self._ready(self._stated or self._state(signature), tensors)

    def trace(self, signature: Specs, *, is_stated: bool) -> None:
        """Traces before the first batch."""
        if self._signatures:
            return
        first = self._state(signature) if is_stated else self._varied.add(signature)
        if self._sends_ahead:
            self._second_part(first)

    def _state(self, signature: Specs) -> Trace:
        self._stated = Trace(self._first_part, (signature,))
        return self._stated

    def _ready(self, first: Trace, tensors: list[tf.Tensor]) -> Ready:
        if self.step.setting.jit_compile:
            self._count_shapes(tensors)
        if not self._sends_ahead:
            return Ready(first, tensors)
        return Ready(self._second_part(first), list(first.run_flat(tensors)))

    def _first_part(self, batch: Batch) -> Batch:
        self._count_traces(specs_of(batch))
        cut = shards.cut(batch, self._sums)
        if self._sends_ahead:
            return shards.sent_ahead(cut, self._sums.replicas)
        with self.step.announced():
            return self.step.build(cut, is_sharded=isinstance(batch, LocalBatches))

    def _second_part(self, first: Trace) -> Trace:
        if first not in self._second_parts:
            is_sharded = isinstance(first.signature[0], LocalBatches)
            with self.step.announced():
                self._second_parts[first] = self._work(first.output_specs, is_sharded)
        return self._second_parts[first]

    def _whole_step(self, specs: Shards, is_sharded: bool) -> Trace:
        return Trace(functools.partial(self.step.build, is_sharded=is_sharded), (specs,))

    def _count_traces(self, specs: Specs) -> None:
        self._signatures.append(specs)
        if len(self._signatures) == _MOST_TRACES + 1:
            remedy = "Give all its batches one structure, rank and dtype."
            self._warn("is traced again and again", self._signatures[-2], specs, remedy)

    def _count_shapes(self, tensors: list[tf.Tensor]) -> None:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes in self._shapes or len(self._shapes) > _MOST_COMPILATIONS:
            return
        self._shapes[shapes] = specs_of(tensors)
        if len(self._shapes) > _MOST_COMPILATIONS:
            *_, before, now = self._shapes.values()
            remedy = "Pad its batches to a few lengths, or use jit_compile=False."
            self._warn("is compiled by XLA again and again", before, now, remedy)

    def _warn(self, what: str, before: Specs, now: Specs, remedy: str) -> None:
        pairs = zip(*map(_described, (before, now)), strict=False)
        change = next(((a, b) for a, b in pairs if a != b), ("one structure", "another"))
        self.step.setting.warn_once(
            f"Entry {self.step.task.name!r} {what}, because its batches keep changing: the last "
            f"time from {change[0]} to {change[1]}. {remedy}"
        )


def _described(specs: Specs) -> list[str]:
    leaves = [spec for spec in tf.nest.flatten(specs) if isinstance(spec, tf.TypeSpec)]
    return [f"{spec.dtype.name} of shape {spec.shape}" for spec in leaves]
