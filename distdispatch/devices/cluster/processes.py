"""Worker processes on this machine, joined over 127.0.0.1."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence

from distdispatch.devices import nvidia

_logger = logging.getLogger("distdispatch")
_MARK = "DISTDISPATCH_LOCAL_WORKER"
_POLL_SECONDS = 0.02


def tf_configs(count: int) -> list[str]:
    """Returns a TF_CONFIG for each worker, with ports that are free now."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]}
    tasks = ({"type": "worker", "index": index} for index in range(count))
    return [json.dumps({"cluster": cluster, "task": task}) for task in tasks]


@contextlib.contextmanager
def started(command: Sequence[str], count: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Starts `command` once for each worker, and leaves none of them running."""
    processes: list[subprocess.Popen[bytes]] = []
    gpus = deal_gpus(nvidia.visible_gpus(), count)
    try:
        for index, config in enumerate(tf_configs(count)):
            environment = {**os.environ, "TF_CONFIG": config, _MARK: str(index)}
            environment |= {"no_grpc_proxy": "127.0.0.1", "CUDA_VISIBLE_DEVICES": gpus[index]}
            # In a session of its own, a worker gets a terminal's Ctrl-C once, from its parent.
            processes.append(
                subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=environment, start_new_session=True
                )
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.communicate()


def wait(
    processes: Sequence[subprocess.Popen[bytes]], *, grace: float, timeout: float = float("inf")
) -> list[int]:
    """Returns the workers that ended, in order. After a failure the others get `grace` seconds."""
    ended: list[int] = []
    deadline = time.monotonic() + timeout
    while len(ended) < len(processes) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for index, process in enumerate(processes):
            if index not in ended and process.poll() is not None:
                ended.append(index)
                if process.returncode:
                    deadline = min(deadline, time.monotonic() + grace)
    return ended


def worker_index() -> int | None:
    """This process's place among local workers, or None if it is not one."""
    return int(os.environ[_MARK]) if _MARK in os.environ else None


def exit_with_parent() -> None:
    """Ends this worker if its parent is killed, which closes the worker's standard input."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, name="distdispatch-parent", daemon=True).start()


def deal_gpus(gpus: Sequence[str], workers: int) -> list[str]:
    """Returns each worker's CUDA_VISIBLE_DEVICES: equally many GPUs of its own, or none for all.

    NCCL cannot join two processes on one GPU, and a GPU cannot sum with a CPU.
    """
    each, left_over = divmod(len(gpus), workers)
    if left_over and each:
        _logger.warning("Each worker gets %d GPU(s), which leaves %d unused.", each, left_over)
    elif left_over:
        _logger.warning(
            "%d workers cannot each have one of %d GPU(s), so all run on CPUs.", workers, len(gpus)
        )
    return [",".join(gpus[index * each : (index + 1) * each]) for index in range(workers)]
