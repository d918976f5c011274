"""The default engine: a `tf.function` whose `tf.py_function` picks an entry and calls it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import thread_pool
from distdispatch.devices.batches import on_host

_Result = TypeVar("_Result")


class _Callers:
    """Counts the pool threads that py_functions hold. If they held all, nothing could finish."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0

    def try_enter(self, replicas: int, pool: int) -> bool:
        with self._lock:
            # The first caller needs one other thread. Further ones leave the replicas theirs.
            needed = max(replicas, 1) if self._count else 1
            entered = self._count + 1 + needed <= pool
            self._count += entered
            return entered

    def reserve_one(self) -> None:
        with self._lock:
            self._count += 1

    def leave(self) -> None:
        with self._lock:
            self._count -= 1


_callers = _Callers()
_turns: list[tf.CriticalSection] = []
_turns_lock = threading.Lock()


class PyFunctionEngine:
    """Runs Python jobs inside the graph, or straight from Python where that would deadlock."""

    def __init__(self, replicas: int) -> None:
        self._replicas = replicas
        self._pool = thread_pool.size()
        self._idle: list[_Carrier] = []

    def call(self, job: Callable[[], _Result]) -> _Result:
        """Runs `job` in one py_function call."""
        result: _Result = self._carry(job, repeat=False)
        return result

    def repeat(self, job: Callable[[], bool]) -> None:
        """Runs `job` in a graph loop, a py_function call each time, until it returns False."""
        self._carry(job, repeat=True)

    def _carry(self, job: Callable[[], Any], repeat: bool) -> Any:
        if not _callers.try_enter(self._replicas, self._pool):
            while (result := job()) and repeat:
                pass
            return result
        try:
            carrier = self._idle.pop()
        except IndexError:
            carrier = _Carrier()
        try:
            return carrier.carry(job, repeat)
        finally:
            self._idle.append(carrier)
            _callers.leave()


class _Carrier:
    """Takes one job at a time through the graph.

    The job's result and exception go round it, since a py_function loses shapes and types.
    """

    def __init__(self) -> None:
        state: dict[str, Any] = {}
        with on_host():
            answers = {True: tf.constant(True), False: tf.constant(False)}

        def work() -> None:
            tf_compat.keep_thread_state()
            try:
                state["result"] = state["job"]()
            except BaseException as error:
                state["result"], state["error"] = False, error

        def work_and_answer() -> tf.Tensor:
            work()
            return answers[bool(state["result"])]

        def once() -> None:
            with on_host():
                tf.py_function(work, [], [])

        def step() -> tf.Tensor:
            goes_on = tf.py_function(work_and_answer, [], tf.bool)
            goes_on.set_shape([])
            return goes_on

        def loop() -> None:
            with on_host():
                tf.while_loop(lambda more: more, lambda _: [step()], [True], parallel_iterations=1)

        self._state = state
        self._bodies = {False: once, True: loop}
        self._graphs: dict[bool, tuple[tf_compat.ConcreteFunction, Callable[..., object]]] = {}

    def carry(self, job: Callable[[], Any], repeat: bool) -> Any:
        if repeat not in self._graphs:
            function = tf.function(self._bodies[repeat], autograph=False).get_concrete_function()
            self._graphs[repeat] = (function, tf_compat.flat_caller(function))
        self._state["job"] = job
        try:
            self._graphs[repeat][1]([])
            if "error" in self._state:
                raise self._state["error"]
            return self._state["result"]
        finally:
            self._state.clear()


def call_from_graph(
    function: Callable[..., object],
    inputs: Sequence[object],
    kinds: Sequence[tf.DType | tf.TypeSpec],
    nesting: int,
) -> list[tf.Tensor]:
    """A py_function for a user's own graph, which any number of threads may be running.

    Such calls take turns, and those that wait hold no pool thread. `nesting` says how deep
    `function` makes further ones: each depth has its own turn, or it would wait for itself.
    """
    with _turns_lock:
        while len(_turns) <= nesting:
            _callers.reserve_one()
            with tf.init_scope(), on_host():
                _turns.append(tf.CriticalSection(shared_name=f"distdispatch_turn_{len(_turns)}"))
    outputs = _turns[nesting].execute(
        lambda: tf.py_function(function, list(inputs), list(kinds)),
        exclusive_resource_access=False,
    )
    return list(outputs) if kinds else []


def nesting_in(function: tf_compat.ConcreteFunction) -> int:
    """Returns how many levels of `call_from_graph` there are in a function."""
    taken = [depth for depth, turn in enumerate(_turns, 1) if tf_compat.takes_lock(function, turn)]
    return max(taken, default=0)
