"""The flags of a cluster, and the choice between launching workers and being one."""

import os
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from distdispatch.cli import restarts
from distdispatch.cli.errors import UsageError
from distdispatch.devices.cluster import admission, launcher_link

# These depend on where a run happens, so a replay leaves them to the user.
NOT_RECORDED = ("slurm", "allow_from")


def define_flags(values: flags.FlagValues) -> None:
    meaning = "Start a cluster of this many processes on this machine."
    flags.DEFINE_integer("local_workers", None, meaning, 1, flag_values=values)
    meaning = "Join a cluster from Slurm's environment. TF_CONFIG needs no flag."
    flags.DEFINE_bool("slurm", False, meaning, flag_values=values)
    meaning = "The seconds to wait for another worker."
    flags.DEFINE_float("cluster_timeout", 300.0, meaning, 1.0, flag_values=values)
    meaning = (
        "Networks that may connect to a worker besides the cluster's hosts: 10.0.0.0/8,... or all."
    )
    flags.DEFINE_multi_string("allow_from", [], meaning, flag_values=values)
    meaning = "With --run_dir, how often lost workers start again without a later checkpoint."
    flags.DEFINE_integer("max_restarts", 3, meaning, 0, flag_values=values)


def in_cluster(values: flags.FlagValues) -> bool:
    """Whether the flags or the environment describe a cluster."""
    return bool(values.local_workers or values.slurm or os.environ.get("TF_CONFIG", "").strip())


def launch_if_needed(values: flags.FlagValues, arguments: Sequence[str]) -> bool:
    """Runs the command in worker processes, if it is for a cluster. Call it before TensorFlow.

    Args:
        values: The parsed flags, with those of `define_flags`.
        arguments: The command line for each worker, from the command's name on.

    Returns:
        True if workers ran the command, and False if this process must run it.
    """
    try:
        admission.parse_networks(values.allow_from)
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    if values.local_workers and values.slurm:
        raise UsageError("Give --local_workers or --slurm, not both: srun starts Slurm's workers.")
    if launcher_link.is_attached() or not in_cluster(values):
        return False
    restarts.run_with_restarts(
        arguments,
        local_workers=values.local_workers,
        directory=Path(values.run_dir).expanduser() if values.run_dir else None,
        max_restarts=values.max_restarts,
        timeout=values.cluster_timeout,
    )
    return True
