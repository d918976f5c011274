"""One callable entry, run on every replica."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from distdispatch.calling.outputs import as_outputs, combine_outputs
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import batches, randomness
from distdispatch.devices.replicas import Replicas, Shards
from distdispatch.devices.scopes import storage
from distdispatch.engines.tracing import Traces, compiled

_FUNCTION = tf.types.experimental.PolymorphicFunction
_GRAPHS = (_FUNCTION, tf.types.experimental.ConcreteFunction, keras.Layer)


class Branch:
    """Splits a batch, calls an entry on each shard, and combines the outputs."""

    def __init__(
        self, name: str, target: Any, replicas: Replicas, combine: str, jit_compile: bool
    ) -> None:
        self.name = name
        self.is_plain = not jit_compile and not isinstance(target, _GRAPHS)
        self.traces = Traces(self.across_replicas)
        self._target = target
        self._replicas = replicas
        self._combine = combine
        self._jit_compile = jit_compile

    def across_replicas(self, batch: tuple[Any, ...], shared: dict[str, Any]) -> Any:
        """Runs eagerly, or adds the whole call to the graph being traced."""
        randomness.reseed_graph(self.name, self._replicas.ids[0])
        shards = self._replicas.split(batch)
        if tf.executing_eagerly():
            outputs = self._run_eagerly(shards, shared)
        else:
            outputs = self._replicas.run(lambda i: self._on_shard(i, shards.parts[i], shared))
        return combine_outputs(outputs, self._combine, shards, self._replicas, self.name)

    def on_this_replica(self, batch: tuple[Any, ...], shared: dict[str, Any]) -> Any:
        """Calls the entry on a batch that is already split."""
        if tf.executing_eagerly():
            return self._target(*batch, **shared)
        if self._jit_compile:
            return compiled(lambda: as_outputs(self._traceable()(*batch, **shared), self.name))
        return self._traceable()(*batch, **shared)

    def _on_shard(self, slot: int, shard: tuple[Any, ...], shared: dict[str, Any]) -> Any:
        variables = self._target.variables if isinstance(self._target, keras.Layer) else ()
        states = [
            self._replicas.component(storage(state), slot)
            for state in randomness.seed_states(variables if shared.get("training") else ())
        ]
        with randomness.offset_seeds(states, self._replicas.ids[slot]):
            return self.on_this_replica(shard, shared)

    def _run_eagerly(self, shards: Shards, shared: dict[str, Any]) -> list[Any]:
        empty = [not shards.sizes[replica] for replica in self._replicas.ids]
        if empty[0] or self._combine == "none":
            empty = [False] * len(empty)

        def call(slot: int) -> Any:
            try:
                return self._on_shard(slot, shards.parts[slot], shared)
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

    def _traceable(self) -> Callable[..., Any]:
        target = self._target
        if isinstance(target, keras.Layer):
            return target
        # A tf.function is inlined, because an all-reduce cannot be traced inside a nested one.
        if isinstance(target, _FUNCTION) and not tf_compat.is_compiled(target):
            target = target if target.input_signature else target.python_function
        return tf_compat.with_autograph(target)


def _without_rows(leaf: Any) -> Any:
    return batches.without_rows(leaf) if leaf is not None and leaf.shape.rank else leaf
