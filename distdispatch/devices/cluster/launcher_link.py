"""A worker's end of the socket to the process that launched it."""

import contextlib
import ctypes
import enum
import os
import signal
import sys
import threading

DESCRIPTOR_VARIABLE = "DISTDISPATCH_LAUNCHER_FD"
_PR_SET_PDEATHSIG = 1
_descriptor: int | None = None


class Event(enum.IntEnum):
    """What a worker tells its launcher, in one byte."""

    ALIVE = enum.auto()  # It has joined, and is not frozen. The watchdog repeats this.
    DONE = enum.auto()  # Its work is finished.
    FAILED = enum.auto()  # It or a peer had an error, or was asked to stop.
    LOST_PEER = enum.auto()  # A peer is dead, frozen or stuck.
    JOIN_FAILED = enum.auto()  # Not every worker joined.


told: set[Event] = set()


def attach() -> None:
    """Takes up the link in a new worker, and ends the worker if the launcher dies."""
    global _descriptor
    _descriptor = descriptor = int(os.environ.pop(DESCRIPTOR_VARIABLE))
    os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        # Unlike the thread, this also ends a worker that is frozen or holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def exit_when_closed() -> None:
        with contextlib.suppress(OSError):
            os.read(descriptor, 1)
        os._exit(1)

    threading.Thread(target=exit_when_closed, name="distdispatch-launcher", daemon=True).start()


def is_attached() -> bool:
    """Whether this process is a worker that a launcher started."""
    return _descriptor is not None


def tell(event: Event) -> None:
    """Tells the launcher, if there is one."""
    told.add(event)
    if _descriptor is not None:
        with contextlib.suppress(OSError):
            os.write(_descriptor, bytes([event]))
