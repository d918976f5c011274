"""Worker processes on this machine."""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

from distdispatch.devices import nvidia
from distdispatch.devices.cluster.launcher_link import DESCRIPTOR_VARIABLE, Event

POLL_SECONDS = 0.05
_logger = logging.getLogger("distdispatch")
_INDEX_VARIABLE = "DISTDISPATCH_LOCAL_WORKER"


class Worker(subprocess.Popen[bytes]):
    """A worker process, as its launcher sees it.

    Args:
        command: A program that calls `launcher_link.attach`.
        variables: What to add to its environment.
        stdin: Its standard input, or None for the launcher's.

    Attributes:
        events: What it has told the launcher.
        silent_seconds: The time since it last told anything, or 0 before it first does.
        was_ended: Whether the launcher killed it.
    """

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], stdin: int | None = None
    ) -> None:
        self.events: set[Event] = set()
        self.silent_seconds, self.was_ended = 0.0, False
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        with theirs:
            super().__init__(
                command,
                stdin=stdin,
                env={**os.environ, **variables, DESCRIPTOR_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that it gets a terminal's Ctrl-C once, from us.
            )

    def refresh(self) -> None:
        """Updates `returncode` and the attributes. Call it once every `POLL_SECONDS`."""
        self.poll()
        # Polls are counted, not the clock, so that a launcher that was suspended blames nobody.
        self.silent_seconds += POLL_SECONDS if self.events else 0
        with contextlib.suppress(BlockingIOError):
            while told := self._link.recv(4096):
                self.events.update(map(Event, told))
                self.silent_seconds = 0.0

    def end(self) -> None:
        """Kills it if it still runs."""
        if self.poll() is None:
            self.was_ended = True
            self.kill()
            self.wait()

    def clean_up(self) -> None:
        """Ends it, and after a failure its children, which may hold its port or its lock."""
        self.end()
        if self.returncode:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._link.close()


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
def started(command: Sequence[str], count: int | None) -> Iterator[list[Worker]]:
    """Starts workers, and leaves none of them running.

    Args:
        command: What each runs.
        count: The size of a new cluster on 127.0.0.1, or None for one worker of the cluster that
            the environment describes.
    """
    with contextlib.ExitStack() as stack:
        workers = []
        for variables in _local_variables(count) if count else [{}]:
            workers.append(Worker(command, variables, subprocess.DEVNULL if count else None))
            stack.callback(workers[-1].clean_up)
        yield workers


def wait(workers: Sequence[Worker], *, grace: float, timeout: float = float("inf")) -> list[int]:
    """Returns the indices of the workers that ended, in the order in which they did.

    Args:
        workers: From `started`.
        grace: The seconds to wait for the others once one has failed.
        timeout: The seconds to wait in all.
    """
    ended: list[int] = []
    deadline = time.monotonic() + timeout
    while len(ended) < len(workers) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        for index, worker in enumerate(workers):
            worker.refresh()
            if index not in ended and worker.returncode is not None:
                ended.append(index)
                if worker.returncode:
                    deadline = min(deadline, time.monotonic() + grace)
    return ended


def worker_index() -> int | None:
    """Returns this process's place among local workers, or None if it is not one."""
    return int(os.environ[_INDEX_VARIABLE]) if _INDEX_VARIABLE in os.environ else None


def _local_variables(count: int) -> list[dict[str, str]]:
    gpus = deal_gpus(nvidia.visible_gpus(), count)
    return [
        {"TF_CONFIG": config, _INDEX_VARIABLE: str(index), "CUDA_VISIBLE_DEVICES": gpus[index]}
        for index, config in enumerate(tf_configs(count))
    ]


def deal_gpus(gpus: Sequence[str], workers: int) -> list[str]:
    """Returns each worker's CUDA_VISIBLE_DEVICES: equally many GPUs of its own, or none for all.

    NCCL cannot join two processes on one GPU, and a GPU cannot sum with a CPU.

    Args:
        gpus: The visible GPUs, as CUDA_VISIBLE_DEVICES names them.
        workers: How many workers share them.
    """
    each, left_over = divmod(len(gpus), workers)
    if left_over and each:
        _logger.warning("Each worker gets %d GPU(s), which leaves %d unused.", each, left_over)
    elif left_over:
        _logger.warning(
            "%d workers cannot each have one of %d GPU(s), so all run on CPUs.", workers, len(gpus)
        )
    return [",".join(gpus[index * each : (index + 1) * each]) for index in range(workers)]
