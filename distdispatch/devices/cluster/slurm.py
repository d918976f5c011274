"""Reads a cluster from the environment that `srun` gives each task."""

import os

from distdispatch.compat import cluster as cluster_compat
from distdispatch.devices.cluster.config import ClusterConfig

# These ports lie below those that Linux gives to outgoing connections.
_FIRST_PORT, _PORTS = 20_000, 12_000
# Coprime to _PORTS and near its golden section, so that a job's ports are spread evenly and jobs
# with nearby ids can share a node.
_STRIDE = 7_417


def slurm_config() -> ClusterConfig:
    """Numbers the workers node by node, whichever way `--distribution` deals out Slurm's ranks.

    Raises:
        ValueError: This process was not started by `srun`.
    """
    nodes = cluster_compat.slurm_tasks(_read("STEP_NODELIST"), _read("STEP_TASKS_PER_NODE"))
    counts = [count for _, count in nodes]
    job, earlier_tasks = int(_read("JOB_ID")), int(_read("STEP_ID")) * max(counts)
    addresses = [
        f"{host}:{_FIRST_PORT + (job + (earlier_tasks + task) * _STRIDE) % _PORTS}"
        for host, count in nodes
        for task in range(count)
    ]
    index = sum(counts[: int(_read("NODEID"))]) + int(_read("LOCALID"))
    return ClusterConfig({"worker": addresses}, "worker", index)


def _read(name: str) -> str:
    try:
        return os.environ[f"SLURM_{name}"]
    except KeyError as error:
        raise ValueError(f"Slurm's environment lacks {error}. Start the job with srun.") from None
