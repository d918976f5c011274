"""Several machines, through TensorFlow's MultiWorkerMirroredStrategy."""

import errno
import logging
import os
import signal
import socket
import threading

import tensorflow as tf

from distdispatch.checks import positive_number
from distdispatch.compat import cluster as cluster_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import local, thread_pool
from distdispatch.devices.cluster import processes as local_cluster
from distdispatch.devices.cluster import watchdog
from distdispatch.devices.cluster.config import ClusterConfig, parse_tf_config
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.replicas import Replicas
from distdispatch.text import listing

_logger = logging.getLogger("distdispatch")
_joined: list[tf.distribute.MultiWorkerMirroredStrategy] = []


def cluster_strategy(
    *, timeout: float = 300.0, slurm: bool = False
) -> tf.distribute.MultiWorkerMirroredStrategy:
    """Joins the cluster that TF_CONFIG describes, and waits for the other workers.

    Call it before any other TensorFlow operation. A later call returns the same strategy.

    Args:
        timeout: The seconds to wait for another worker, at the start and in each step.
        slurm: Whether to read Slurm's environment instead of TF_CONFIG.

    Raises:
        ValueError: The environment does not describe a cluster, or the workers' devices differ.
        RuntimeError: TensorFlow has already started.
        OSError: This worker's port is in use.
        ConnectionError: Not every worker joined within `timeout`.
    """
    timeout = positive_number("timeout", timeout)
    if _joined:
        return _joined[0]
    config = _from_slurm() if slurm else parse_tf_config(os.environ.get("TF_CONFIG", ""))
    if tf_compat.has_started():
        raise RuntimeError(
            "Cannot join a cluster: TensorFlow has already started. Call dd.cluster_strategy() "
            "before the first tensor, variable, model or dataset is made."
        )
    _require_free_port(config.address)
    gpus = local.gpu_count()
    if not gpus and local_cluster.worker_index() is None and (reason := local.why_no_gpu()):
        _logger.warning("No GPU found: this worker runs on its CPU. %s", reason)
    local.grow_gpu_memory()
    thread_pool.reserve(max(gpus, 1))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(config.jobs),
        task_type=config.job,
        task_id=config.index,
        num_accelerators={"GPU": gpus},
    )
    # Left to choose, TensorFlow sums over the hosts even where there are GPUs.
    choices = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=choices.NCCL if gpus and local.has_nccl() else choices.AUTO,
    )
    cluster_compat.limit_waits(config.jobs, timeout)
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except tf.errors.OpError as error:
        raise ConnectionError(
            f"Not all of {listing(config.others)} joined within {timeout:g} s. Check that every "
            "worker was started, with the same cluster, and can be reached."
        ) from error
    finally:
        # TensorFlow has installed a handler of its own, which would swallow SIGTERM.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    watchdog.start(timeout)
    Exchange(Replicas(strategy)).require_same(
        {"GPUs": gpus}, "Show each worker equally many, with CUDA_VISIBLE_DEVICES."
    )
    _joined.append(strategy)
    return strategy


def replica_names(strategy: tf.distribute.Strategy) -> list[str]:
    """Names every replica: `CPU:0` on one machine, `/job:worker/task:1/device:CPU:0` on several."""
    replicas = Replicas(strategy)
    specs = [tf.DeviceSpec.from_string(device) for device in replicas.devices]
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return [f"{spec.device_type}:{spec.device_index}" for spec in specs]
    mine = [spec.replace(replica=None).to_string() for spec in specs]
    return [name for names in Exchange(replicas).share(mine) for name in names]


def _from_slurm() -> ClusterConfig:
    names = ("JOB_ID", "PROCID", "STEP_NODELIST", "STEP_TASKS_PER_NODE")
    try:
        job, rank, nodes, tasks_per_node = (os.environ[f"SLURM_{name}"] for name in names)
    except KeyError as error:
        raise ValueError(f"Slurm's environment lacks {error}. Start the job with srun.") from None
    first_port = 20_000 + int(job) % 10_000  # So that two jobs can share a node.
    addresses = [
        f"{host}:{first_port + task}"
        for host, tasks in cluster_compat.slurm_tasks(nodes, tasks_per_node)
        for task in range(tasks)
    ]
    return ClusterConfig({"worker": addresses}, "worker", int(rank))


def _require_free_port(address: str) -> None:
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host if host in ("127.0.0.1", "localhost") else "", int(port)))
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"is closed ({error})"
            raise OSError(
                f"This worker's port, {address}, {cause}. End the process that holds it, or "
                "choose another port."
            ) from None
