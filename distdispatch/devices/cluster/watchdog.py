"""Ends a wait for another worker that has lasted too long.

TensorFlow's heartbeats find a worker that is dead or frozen, but not one that is alive and stuck.
The `timeout_seconds` of its collectives would, but it starts a thread for each collective, which
sleeps for the whole timeout. So collectives count their waits here, for one thread to read.
That thread also tells the launcher that the worker is alive, or that the cluster is broken.
"""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator

import tensorflow as tf

from distdispatch.compat import cluster as cluster_compat
from distdispatch.devices.cluster import launcher_link
from distdispatch.devices.cluster.launcher_link import Event

PEER_FAILED = "A worker has ended with an error or on request"
# Peers may still be finishing the last collective that a failing worker took part in.
_LINGER_SECONDS = 1.0
_waits: set[object] = set()
_counters: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
_lock = threading.Lock()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Surrounds a collective that is run eagerly."""
    _waits.add(wait := object())
    try:
        yield
    finally:
        _waits.remove(wait)


def counted(
    collective: Callable[[tf.Tensor], tf.Tensor], tensor: tf.Tensor, counter: tf.Variable
) -> tf.Tensor:
    """Adds a collective to the graph being traced, so that `counter` is odd while it waits.

    Args:
        collective: Makes the op, from `tensor`.
        tensor: What this worker sends. The wait begins once it is computed.
        counter: From `new_counter`; the copy on the collective's device.
    """
    with tf.control_dependencies([tensor]):
        begun = counter.assign_add(1, read_value=False)
    with tf.control_dependencies([begun]):
        result = collective(tensor)
    with tf.control_dependencies([result]):
        counter.assign_add(1, read_value=False)
    return result


def new_counter() -> tf.Variable:
    """Returns a variable for `counted`, whose copy on each device the watchdog reads."""
    counter = tf.Variable(0, trainable=False, dtype=tf.float64)
    with _lock:
        _counters.update({id(copy): copy for copy in getattr(counter, "values", [counter])})
    return counter


def start(timeout: float) -> None:
    """Starts this worker's watchdog, which fails all collectives once one has waited too long.

    Args:
        timeout: The seconds that a collective may wait.
    """
    _cluster_fault()  # The first check needs the chief, which is known to answer now.
    launcher_link.tell(Event.ALIVE)
    stop = threading.Event()
    thread = threading.Thread(
        target=_run, args=(timeout, stop), name="distdispatch-watchdog", daemon=True
    )
    thread.start()
    # A daemon thread that is inside TensorFlow when Python ends aborts the process.
    atexit.register(thread.join, 5)
    atexit.register(stop.set)


def report_failure() -> Event:
    """Tells the launcher why this worker fails, and returns that.

    Unless a lost peer is the cause, it tells the other workers too, so that none is restarted.
    """
    launcher_link.tell(cause := _cluster_fault() or Event.FAILED)
    if cause is Event.FAILED:
        time.sleep(_LINGER_SECONDS)
        if not _cluster_fault():
            with contextlib.suppress(tf.errors.OpError):
                cluster_compat.abort_every_worker(PEER_FAILED)
    return cause


def _run(timeout: float, stop: threading.Event) -> None:
    began: dict[object, float] = {}
    while not stop.wait(min(timeout / 10, 1)):
        now = time.monotonic()
        began = {wait: began.get(wait, now) for wait in _present_waits()}
        if now - min(began.values(), default=now) >= timeout:
            cluster_compat.time_out_collectives(f"No answer for {timeout:g} s.")
        fault = _cluster_fault()
        launcher_link.tell(fault or Event.ALIVE)
        if fault:
            return


def _cluster_fault() -> Event | None:
    """Returns why collectives can no longer run, which even a stuck worker must find out."""
    error = cluster_compat.abort_error()
    if error is None:
        return None
    # Workers that send tensors of different shapes get an InvalidArgumentError.
    is_programs = PEER_FAILED in error.message or isinstance(error, tf.errors.InvalidArgumentError)
    return Event.FAILED if is_programs else Event.LOST_PEER


def _present_waits() -> list[object]:
    """Returns a key for each collective that is waiting. No later wait has the same key."""
    with _lock:
        counters = dict(_counters)
    counts = {key: float(counter.numpy()) for key, counter in counters.items()}
    return [*_waits.copy(), *((key, count) for key, count in counts.items() if count % 2 == 1)]
