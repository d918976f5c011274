"""--local_workers: the same command in several processes."""

import signal
import sys
from collections.abc import Sequence

from absl import flags

from distdispatch.devices.cluster import processes as local_cluster

# These depend on where a run happens, so a replay leaves them to the user.
NOT_RECORDED = ("slurm",)
_STOPS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 10.0


def define_flags(values: flags.FlagValues) -> None:
    meaning = "Start a cluster of this many processes on this machine."
    flags.DEFINE_integer("local_workers", None, meaning, 1, flag_values=values)
    meaning = "Join a cluster from Slurm's environment. TF_CONFIG needs no flag."
    flags.DEFINE_bool("slurm", False, meaning, flag_values=values)
    meaning = "The seconds to wait for another worker."
    flags.DEFINE_float("cluster_timeout", 300.0, meaning, 1.0, flag_values=values)


def launch_if_needed(values: flags.FlagValues, arguments: Sequence[str]) -> bool:
    """Runs the command in worker processes, if the flags ask for any. Call it before TensorFlow.

    Args:
        values: The parsed flags, with those of `define_flags`.
        arguments: The command line for each worker, from the command's name on.

    Returns:
        True if workers ran the command, and False if this process must run it.
    """
    if local_cluster.worker_index() is not None:
        local_cluster.exit_with_parent()
        return False
    if values.local_workers:
        _launch(values.local_workers, arguments)
    return bool(values.local_workers)


def _launch(count: int, arguments: Sequence[str]) -> None:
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
