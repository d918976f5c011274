"""--local_workers: the same command in several processes."""

import signal
import sys
from collections.abc import Sequence

from distdispatch.devices.cluster import processes as local_cluster

_STOPS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 10.0


def launch(count: int, arguments: Sequence[str]) -> None:
    """Runs the workers, passes signals on, and ends as the first of them to fail did."""
    with local_cluster.started(
        [sys.executable, "-m", "distdispatch", *arguments], count
    ) as workers:

        def pass_on(number: int, frame: object) -> None:
            for worker in workers:
                worker.send_signal(number)

        before = {number: signal.signal(number, pass_on) for number in _STOPS}
        try:
            ended = local_cluster.wait(workers, grace=_GRACE_SECONDS)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    for index in ended:
        status = workers[index].returncode
        if status < 0 and -status not in _STOPS:
            raise RuntimeError(f"Worker {index} was ended by {signal.Signals(-status).name}.")
        if status:
            raise SystemExit(status if status > 0 else 128 - status)
