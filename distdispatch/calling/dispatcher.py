"""Picks one entry per step and calls it across all devices."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from distdispatch.calling import in_graph
from distdispatch.calling.entry import Branch, Scope, Shared, between_replicas
from distdispatch.calling.interrupts import Relay
from distdispatch.calling.outputs import COMBINES, Output
from distdispatch.checks import one_of, whole_number
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.compat import versions
from distdispatch.devices import batches, scopes
from distdispatch.devices.batches import Batch, Specs
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.replicas import Replicas, replicas_met
from distdispatch.engines.py_function import PyFunctionEngine
from distdispatch.engines.tracing import Trace, blame_entry
from distdispatch.options import ENGINES
from distdispatch.policies import Policy
from distdispatch.policies.picker import Picker
from distdispatch.registry import as_registry


@dataclasses.dataclass(frozen=True)
class Result:
    """One call. Inside a `tf.function` the fields are tensors, and it can be returned as it is.

    Attributes:
        step: The step of the call, counted from 0.
        index: The picked entry's position in the registry.
        name: The picked entry's name.
        value: The replicas' outputs, combined.
    """

    step: "int | tf.Tensor"
    index: "int | tf.Tensor"
    name: "str | tf.Tensor"
    value: Output

    def __tf_flatten__(self) -> tuple[None, tuple[Any, ...]]:
        return None, (self.step, self.index, self.name, self.value)

    @classmethod
    def __tf_unflatten__(cls, metadata: None, fields: tuple[Any, ...]) -> "Result":
        return cls(*fields)


class Dispatcher:
    """Picks one entry per call, and runs it on every replica with a shard of the batch.

    Args:
        registry: A `Registry`, or `{name: target}` for equal weights.
        strategy: `None` means the current scope, else the models' scope, else one device.
        policy: From `dd.policies`; `None` picks by weight.
        seed: With the step, decides the pick.
        engine: "py_function" runs a plain function eagerly and traces the rest when first
            picked. "graph" traces every entry at the first call.
        jit_compile: Whether to compile every entry with XLA.
        combine: "concat", "sum", "mean" (weighted by shard size) or "none".
        output_signature: The specs of `value`, so that plain functions need not be traced when
            the call is inside a `tf.function`.

    Raises:
        TypeError: An entry cannot be called, or is a Keras 2 model.
        ValueError: An option is unknown, a model was built outside the strategy's scope, or the
            workers of a cluster differ in their settings.

    Example:
        >>> entries = {"double": lambda x: 2 * x, "negate": tf.negative}
        >>> dispatch = dd.Dispatcher(entries, policy=dd.policies.cycle())
        >>> for result in (dispatch(np.array([1, 2])) for _ in range(2)):
        ...     print(result.name, result.value.numpy())
        double [2 4]
        negate [-1 -2]
    """

    def __init__(
        self,
        registry: Mapping[str, Any],
        *,
        strategy: tf.distribute.Strategy | None = None,
        policy: Policy | None = None,
        seed: int = 0,
        engine: str = "py_function",
        jit_compile: bool = False,
        combine: str = "concat",
        output_signature: Specs = None,
    ) -> None:
        entries = as_registry(registry)
        one_of("combine", combine, COMBINES)
        specs = tf.nest.flatten(output_signature)
        if not all(spec is None or isinstance(spec, tf.TypeSpec) for spec in specs):
            raise TypeError(f"output_signature must hold tf.TensorSpecs; got {output_signature!r}.")
        self._is_lazy = one_of("engine", engine, ENGINES) == "py_function"
        self._picker = Picker(entries, policy, seed)
        self._replicas = Replicas(_strategy_for(entries, strategy))
        self._engine = PyFunctionEngine(len(self._replicas.ids))
        self._exchange = Exchange(self._replicas)
        names = self._picker.names
        self._branches = {
            i: Branch(names[i], entries[names[i]], self._exchange, combine, jit_compile)
            for i in self._picker.active
        }
        self._has_plain_entries = any(branch.is_plain for branch in self._branches.values())
        self._jit_compile = jit_compile
        self._per_replica = combine == "none"
        self._signature = output_signature
        self._fully_traced: list[Trace] = []
        self._lock = threading.Lock()
        # A cluster's workers match their calls by order, so calls there must not overlap.
        self._call_lock: Scope = (
            threading.RLock() if self._replicas.in_cluster else contextlib.nullcontext()
        )
        self._step = 0
        self._counts = [0] * len(names)
        with tf.init_scope(), batches.on_host():
            self._anchor = tf.Variable(0.0, name="dispatch_anchor")
            self._exchange.require_same(self._picker.description(), "Give all the same settings.")

    @property
    def step(self) -> int:
        """The step of the next call. Assign to it to go on from somewhere else."""
        return self._step

    @step.setter
    def step(self, step: "int | tf.Tensor | tf.Variable") -> None:
        with self._lock:
            self._step = whole_number("step", np.asarray(step)[()] if tf.is_tensor(step) else step)

    @property
    def counts(self) -> dict[str, int]:
        """How often each entry was called."""
        return dict(zip(self._picker.names, self._counts, strict=True))

    def __call__(self, /, *batch: Batch, **shared: object) -> Result:
        """Picks an entry, and calls it on every replica.

        An entry's own exception arrives with its type, and a note that names the entry.

        Args:
            *batch: Nests of arrays or tensors, which are split along axis 0.
            **shared: Values that every replica gets whole.

        Raises:
            ValueError: The batch cannot be split, or the outputs cannot be combined.
            TypeError: An argument or an output cannot become a tensor.
            RuntimeError: The call is under a gradient tape or inside an XLA function.
            ConnectionError: Another worker of the cluster has stopped.
        """
        if not tf.executing_eagerly() and tf_compat.inside_xla():
            raise RuntimeError(
                "A Dispatcher cannot run inside an XLA function, because it picks in Python. Give "
                f"jit_compile=True to the Dispatcher instead. {in_graph.ALTERNATIVES}"
            )
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            return self._call_on_replica(batch, shared)
        if tf_compat.tape_is_recording():
            raise RuntimeError(in_graph.TAPE_MESSAGE)
        batch = batches.as_tensors(batch, "The batch")
        if not tf.executing_eagerly():
            with between_replicas(self._replicas):
                return self._call_in_graph(batch, shared)
        if not self._is_lazy:
            return self._pick_and_call(batch, shared)
        if threading.current_thread() is threading.main_thread() and self._next_is_plain():
            relay = Relay()
            return relay.call(lambda: self._call_in_engine(batch, shared, relay.listening))
        return self._call_in_engine(batch, shared, contextlib.nullcontext)

    def _call_in_engine(self, batch: Batch, shared: Shared, around: Callable[[], Scope]) -> Result:
        return self._engine.call(lambda: self._pick_and_call(batch, shared, around))

    def _next_is_plain(self) -> bool:
        if not self._has_plain_entries:
            return False
        with self._lock:
            return self._branches[self._picker.pick(self._step)].is_plain

    def _pick(self) -> tuple[int, int]:
        with self._lock:
            step = self._step
            index = self._picker.pick(step)
            self._step += 1
            self._counts[index] += 1
        return step, index

    def _pick_and_call(
        self, batch: Batch, shared: Shared, around: Callable[[], Scope] = contextlib.nullcontext
    ) -> Result:
        with self._call_lock, between_replicas(self._replicas):
            if not self._is_lazy:
                self._trace_all(batch, _with_tensors(shared))
            step, index = self._pick()
            branch = self._branches[index]
            if self._replicas.in_cluster:
                facts = {"step": step, "pick": branch.name}
                self._exchange.require_same(facts, "Keep them in step.")
            try:
                if branch.is_plain and self._is_lazy:
                    value = branch.across_replicas(batch, shared, around)
                else:
                    value = branch.call_traced(batch, _with_tensors(shared))
            except Exception as error:
                self._exchange.blame_peers(error)
                blame_entry(error, branch.name, self._jit_compile)
                raise
        return Result(step, index, branch.name, self._as_result_value(value))

    def _trace_all(self, batch: Batch, shared: Shared) -> None:
        if any(trace.signature.accepts((batch, shared)) for trace in self._fully_traced):
            return
        for branch in self._branches.values():
            try:
                trace = branch.traces.find(batch, shared)
            except Exception as error:
                blame_entry(error, branch.name, self._jit_compile)
                raise
        self._fully_traced.append(trace)

    def _pick_in_graph(self) -> tuple[tf.Tensor, tf.Tensor]:
        def pick() -> tuple[tf.Tensor, tf.Tensor]:
            step, index = self._pick()
            with batches.on_host():
                return tf.constant(step, tf.int64), tf.constant(index, tf.int32)

        with batches.on_host():
            step, index = tf.py_function(pick, [], [tf.int64, tf.int32])
            return tf.ensure_shape(step, []), tf.ensure_shape(index, [])

    def _call_in_graph(self, batch: Batch, shared: Shared) -> Result:
        signature = self._signature
        if self._per_replica and signature is not None:
            signature = (signature,) * len(self._replicas.ids)
        step, index = self._pick_in_graph()
        call = in_graph.EmbeddedCall(Branch.across_replicas, signature, self._is_lazy)
        value = call.build(index, self._branches, (batch, shared))
        value = in_graph.without_gradient(value, self._anchor, (batch, shared))
        return Result(
            step, index, tf.gather(self._picker.names, index), self._as_result_value(value)
        )

    def _call_on_replica(self, batch: Batch, shared: Shared) -> Result:
        context = tf.distribute.get_replica_context()
        if tf.executing_eagerly():
            step, index = context.merge_call(lambda _: self._pick())
            branch = self._branches[index]
            return Result(step, index, branch.name, branch.on_this_replica(batch, shared))
        # Under a tape even plain functions are traced, so that the gradients are right.
        eagerly = self._is_lazy and not tf_compat.tape_is_recording()
        call = in_graph.EmbeddedCall(Branch.on_this_replica, self._signature, eagerly)
        try:
            step, index = context.merge_call(lambda _: self._pick_in_graph())
            value = call.build(index, self._branches, (batch, shared))
        except RuntimeError as error:
            if not replicas_met(error):
                raise
            raise RuntimeError(
                "Inside strategy.run, replicas cannot meet within control flow or a nested "
                "tf.function, so they can neither agree on a pick there nor reduce inside an "
                f"entry. Call the Dispatcher outside strategy.run. {in_graph.ALTERNATIVES}"
            ) from error
        if eagerly and self._has_plain_entries:
            value = in_graph.without_gradient(value, self._anchor, (batch, shared))
        return Result(step, index, tf.gather(self._picker.names, index), value)

    def _as_result_value(self, value: Output) -> Output:
        return self._replicas.distribute(value) if self._per_replica else value


def _strategy_for(
    entries: Mapping[str, Any], strategy: tf.distribute.Strategy | None
) -> tf.distribute.Strategy:
    owned = {}
    for name, target in entries.items():
        versions.refuse_keras_2(target, f"Entry {name!r}")
        if not callable(target):
            raise TypeError(f"Entry {name!r} is an Objective, which only a Trainer can run.")
        owned[name] = scopes.variables_of(target)
    strategy = scopes.choose_strategy(strategy, (v for vs in owned.values() for v in vs))
    for name, variables in owned.items():
        scopes.require_in_scope(strategy, variables, f"Entry {name!r}")
    return strategy


def _with_tensors(shared: Shared) -> Shared:
    """Arrays become inputs of a trace; every other value is a constant in it."""
    return shared and tf.nest.map_structure(
        lambda x: tf.convert_to_tensor(x) if isinstance(x, (np.ndarray, np.generic)) else x, shared
    )
