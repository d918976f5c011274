"""Several machines, through TensorFlow's MultiWorkerMirroredStrategy."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterable

import tensorflow as tf

from distdispatch.checks import positive_number
from distdispatch.compat import cluster as cluster_compat
from distdispatch.compat import tensorflow as tf_compat
from distdispatch.devices import local, thread_pool
from distdispatch.devices.cluster import admission, launcher_link, watchdog
from distdispatch.devices.cluster import processes as local_cluster
from distdispatch.devices.cluster.config import ClusterConfig, parse_tf_config
from distdispatch.devices.cluster.launcher_link import Event
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.devices.cluster.slurm import slurm_config
from distdispatch.devices.replicas import Replicas
from distdispatch.text import listing

_logger = logging.getLogger("distdispatch")
_joined: list[tf.distribute.MultiWorkerMirroredStrategy] = []


def cluster_strategy(
    *, timeout: float = 300.0, slurm: bool = False, allow_from: str | Iterable[str] = ()
) -> tf.distribute.MultiWorkerMirroredStrategy:
    """Joins the cluster that TF_CONFIG describes, and waits for the other workers.

    Call it before any other TensorFlow operation. A later call returns the same strategy.

    Args:
        timeout: The seconds to wait for another worker, at the start and in each step.
        slurm: Whether to read Slurm's environment instead of TF_CONFIG.
        allow_from: Networks that may connect to this worker besides the cluster's own hosts, such
            as "10.0.0.0/8". "all" turns the filter off, and lets anyone run code here.

    Raises:
        ValueError: The environment does not describe a cluster, or the workers' devices differ.
        RuntimeError: TensorFlow has already started.
        OSError: This worker's port is in use, or this system cannot filter connections to it.
        ConnectionError: Not every worker joined within `timeout`.
    """
    timeout = positive_number("timeout", timeout)
    networks = admission.parse_networks(allow_from)
    if _joined:
        return _joined[0]
    config = slurm_config() if slurm else parse_tf_config(os.environ.get("TF_CONFIG", ""))
    if tf_compat.has_started():
        raise RuntimeError(
            "Cannot join a cluster: TensorFlow has already started. Call dd.cluster_strategy() "
            "before the first tensor, variable, model or dataset is made."
        )
    gpus = local.gpu_count()
    if not gpus and local_cluster.worker_index() is None and (reason := local.why_no_gpu()):
        _logger.warning("No GPU found: this worker runs on its CPU. %s", reason)
    local.grow_gpu_memory()
    thread_pool.reserve(max(gpus, 1))
    try:
        with admission.members_only(config, networks, timeout):
            strategy = _join(config, gpus, timeout)
    except ConnectionError:
        launcher_link.tell(Event.JOIN_FAILED)
        raise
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


def _join(
    config: ClusterConfig, gpus: int, timeout: float
) -> tf.distribute.MultiWorkerMirroredStrategy:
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
    cluster_compat.connect_without_proxy()
    began = time.monotonic()
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except tf.errors.OpError as error:
        if time.monotonic() - began < timeout and "timed out" not in error.message:
            launcher_link.tell(Event.LOST_PEER)
            raise ConnectionError("Another worker was lost while the cluster formed.") from error
        raise ConnectionError(
            f"Not all of {listing(config.others)} joined within {timeout:g} s. Check that every "
            "worker was started, with the same cluster, and can be reached. If a host connects "
            "from another address than its name has, add its network with --allow_from, or "
            "allow_from=."
        ) from error
    finally:
        # TensorFlow has installed a handler of its own, which would swallow SIGTERM.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
