"""One callable entry, run on every replica."""

import contextlib
import logging
from collections.abc import Callable
from typing import TypeAlias

import keras
import tensorflow as tf

from distdispatch.calling.outputs import Leaf, Output, as_outputs, combine_outputs
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches, randomness
from distdispatch.devices.batches import Batch
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.replicas import Replicas, Shards, replicas_met
from distdispatch.devices.scopes import storage
from distdispatch.engines.tracing import Traces

_logger = logging.getLogger("distdispatch")
_FUNCTION = tf.types.experimental.PolymorphicFunction
_GRAPHS = (_FUNCTION, tf.types.experimental.ConcreteFunction, keras.Layer)

Shared: TypeAlias = dict[str, object]  # The keyword arguments, which reach every replica whole.
Scope: TypeAlias = contextlib.AbstractContextManager[object]


def between_replicas(replicas: Replicas) -> Scope:
    """Places splitting and joining on the host. The default, GPU:0, may not be a replica."""
    return batches.on_host() if replicas.is_distributed else contextlib.nullcontext()


class Branch:
    """Splits a batch, calls an entry on each shard, and combines the outputs."""

    def __init__(
        self,
        name: str,
        target: Callable[..., Output],
        exchange: Exchange,
        combine: str,
        jit_compile: bool,
    ) -> None:
        self.name = name
        self.is_plain = not jit_compile and not isinstance(target, _GRAPHS)
        self.traces = Traces(self.across_replicas)
        self._target = target
        self._exchange = exchange
        self._replicas = exchange.replicas
        self._combine = combine
        self._jit_compile = jit_compile
        self._has_collectives = False

    def call_traced(self, batch: Batch, shared: Shared) -> Output:
        """Runs the entry as a graph. Threads take turns only if it has collective ops."""
        trace = self.traces.find(batch, shared)
        if not self._has_collectives:
            return trace(batch, shared)
        with self._replicas.one_thread_at_a_time():
            return trace(batch, shared)

    def across_replicas(
        self, batch: Batch, shared: Shared, around: Callable[[], Scope] = contextlib.nullcontext
    ) -> Output:
        """Runs eagerly, with each shard's call in `around()`, or adds the call to the graph."""
        randomness.reseed_graph(self.name, self._replicas.ids[0])
        with between_replicas(self._replicas):
            shards = self._replicas.split(batch)
            if tf.executing_eagerly():
                outputs = self._run_eagerly(shards, shared, around)
            else:
                outputs = self._replicas.run(lambda i: self._on_shard(i, shards.parts[i], shared))
                graph = tf.compat.v1.get_default_graph()
                self._has_collectives |= tf_compat.launches_collectives(graph)
            return combine_outputs(outputs, self._combine, shards, self._exchange, self.name)

    def on_this_replica(self, batch: Batch, shared: Shared) -> Output:
        """Calls the entry on a batch that is already split."""
        if tf.executing_eagerly():
            return self._target(*batch, **shared)

        def call() -> Output:
            return self._traceable()(*batch, **shared)

        if self._jit_compile and (compiled := self._compiled(call)):
            return compiled()
        return call()

    def _compiled(self, call: Callable[[], Output]) -> tf_compat.ConcreteFunction | None:
        """Returns `call` as XLA code, or None where that would fail on GPUs or sum wrongly."""
        function = tf.function(
            lambda: as_outputs(call(), self.name), jit_compile=True, autograph=False
        )
        reason = "its replicas meet, as in an all_reduce or a synchronised BatchNormalization"
        try:
            concrete = function.get_concrete_function()
        except RuntimeError as error:
            if not replicas_met(error):
                raise
        else:
            if any(op.type.startswith("CudnnRNN") for op in concrete.graph.get_operations()):
                reason = "XLA lacks cuDNN's LSTM and GRU"
            elif not tf_compat.launches_collectives(concrete.graph):
                return concrete
        self._jit_compile = False
        _logger.warning("Entry %r runs without XLA, because %s.", self.name, reason)
        return None

    def _on_shard(self, slot: int, shard: Batch, shared: Shared) -> Output:
        variables = self._target.variables if isinstance(self._target, keras.Layer) else ()
        states = [
            self._replicas.component(storage(state), slot)
            for state in randomness.seed_states(variables if shared.get("training") else ())
        ]
        with randomness.offset_seeds(states, self._replicas.ids[slot]):
            return self.on_this_replica(shard, shared)

    def _run_eagerly(
        self, shards: Shards, shared: Shared, around: Callable[[], Scope]
    ) -> list[Output]:
        empty = [not shards.sizes[replica] for replica in self._replicas.ids]
        if empty[0] or self._combine == "none":
            empty = [False] * len(empty)

        def call(slot: int) -> Output:
            shard = shards.parts[slot]
            if self._replicas.count > 1:
                tf_compat.hold_while_replicas_meet(self._replicas.one_thread_at_a_time())
            if "GPU" in (self._replicas.devices[slot] or ""):
                shard = tf.nest.map_structure(_copied_here, shard)
            try:
                with around():
                    return self._on_shard(slot, shard, shared)
            except Exception:
                # One device would never see an empty shard, on which np.max and others raise.
                if not empty[slot]:
                    raise
                return None

        outputs = self._replicas.run(call)
        filler = outputs[0]
        if any(empty) and self._combine == "concat":
            filler = tf.nest.map_structure(_without_rows, as_outputs(filler, self.name))
        return [filler if skip else output for skip, output in zip(empty, outputs, strict=True)]

    def _traceable(self) -> Callable[..., Output]:
        target = self._target
        if isinstance(target, keras.Layer):
            return target
        # A tf.function is inlined, because an all-reduce cannot be traced inside a nested one.
        if isinstance(target, _FUNCTION) and not tf_compat.is_compiled(target):
            target = target if target.input_signature else target.python_function
        return tf_compat.with_autograph(target)


def _copied_here(leaf: "Leaf | None") -> "Leaf | None":
    """Copies a tensor to the current device once. Eager ops would each copy it anew."""
    return tf.identity(leaf) if isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string else leaf


def _without_rows(leaf: "Leaf | None") -> "Leaf | None":
    return batches.without_rows(leaf) if leaf is not None and leaf.shape.rank else leaf
