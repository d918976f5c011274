"""TensorFlow's coordination service, and its collectives between hosts."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Protocol

import tensorflow as tf
from tensorflow.python.distribute import cross_device_utils
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver
from tensorflow.python.eager import context

# A strategy that the user makes, and a cluster's, number their groups from 1.
_host_group_keys = itertools.count(1_000_000)
_LONE_GROUP_KEYS = 900_000_000


class Collectives(Protocol):
    """One device's side of a group's collective ops. `all_gather` only works in a graph."""

    def all_reduce(self, tensor: tf.Tensor, /) -> tf.Tensor: ...

    def all_gather(self, tensor: tf.Tensor, axis: int, /) -> tf.Tensor: ...


def host_collectives(strategy: tf.distribute.Strategy, workers: int) -> Collectives:
    """Joins a new group of the workers' CPUs. Every worker must join groups in the same order."""
    device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    host = device.replace(device_type="CPU", device_index=0).to_string()
    keys = cross_device_utils.CollectiveKeys(next(_host_group_keys))
    options = tf.distribute.experimental.CommunicationOptions()
    launcher: Collectives = cross_device_utils.CollectiveReplicaLauncher(
        keys.get_group_key([host]), workers, keys, host, options
    )
    return launcher


def limit_waits(jobs: Mapping[str, Sequence[str]], seconds: float) -> None:
    """Bounds the wait for workers to join, which is an hour by default, and for a heartbeat."""
    milliseconds = int(seconds * 1000)
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{next(iter(jobs))}/replica:0/task:0",
        cluster_register_timeout_in_ms=milliseconds,
        # Half, because TensorFlow notices a lost heartbeat up to one period late.
        heartbeat_timeout_in_ms=min(milliseconds // 2, 30_000),
        shutdown_barrier_timeout_in_ms=milliseconds,
        coordinated_jobs=[
            context.coordination_config_pb2.CoordinatedJob(name=job, num_tasks=len(addresses))
            for job, addresses in jobs.items()
        ],
    )
    # Otherwise the chief, which has registered at once, waits for the others for ever.
    context.context().coordination_service.cluster_register_with_barrier = True


def slurm_tasks(node_list: str, tasks_per_node: str) -> list[tuple[str, int]]:
    """Returns each host and its number of tasks, in Slurm's order. The resolver sorts them."""
    hosts = slurm_cluster_resolver.expand_hostlist(node_list)
    counts = slurm_cluster_resolver.expand_tasks_per_node(tasks_per_node)
    return list(zip(hosts, counts, strict=True))


def connect_without_proxy() -> None:
    """Makes TensorFlow's gRPC channels ignore http_proxy and its kin. Downloads still use them."""
    options = [os.environ.get("TF_GRPC_DEFAULT_OPTIONS"), "grpc.enable_http_proxy=0"]
    os.environ["TF_GRPC_DEFAULT_OPTIONS"] = ",".join(filter(None, options))


def abort_error() -> tf.errors.OpError | None:
    """Returns the error that has aborted this worker's collectives, if one has.

    TensorFlow has no getter for it, so this runs a collective whose group is this worker alone.
    """
    server = context.context()._collective_ops_server_def
    group_key = _LONE_GROUP_KEYS + 2 * server.task_index + (server.job_name == "chief")
    try:
        with tf.device("CPU:0"):
            tf.raw_ops.CollectiveReduceV2(
                input=[0.0],
                group_size=1,
                group_key=group_key,
                instance_key=1,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )
    except tf.errors.OpError as error:
        return error
    return None


def time_out_collectives(message: str) -> None:
    """Makes this worker's collectives, running and future, raise DeadlineExceededError."""
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def abort_every_worker(message: str) -> None:
    """Makes every worker's collectives, running and future, raise an error with `message`."""
    context.context().report_error_to_cluster(tf.errors.ABORTED, message)
