"""The program of a worker process: runs a command, and tells the launcher how it ended."""

import contextlib
import os
import sys

from distdispatch.cli.main import main
from distdispatch.devices.cluster import launcher_link
from distdispatch.devices.cluster.launcher_link import Event


def _run() -> None:
    launcher_link.attach()
    try:
        raise SystemExit(main())
    except SystemExit as ending:
        if not ending.code:
            launcher_link.tell(Event.DONE)
        elif Event.ALIVE in launcher_link.told:
            _leave_cluster(ending.code if isinstance(ending.code, int) else 1)
        raise


def _leave_cluster(status: int) -> None:
    from distdispatch.devices.cluster import watchdog

    if watchdog.report_failure() is Event.LOST_PEER:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(status)  # An orderly exit would wait for the lost worker.


if __name__ == "__main__":
    _run()
