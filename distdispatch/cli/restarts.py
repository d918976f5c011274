"""Runs this machine's workers, and starts them again when one is killed or loses a peer."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from distdispatch import run_format
from distdispatch.devices.cluster import processes
from distdispatch.devices.cluster.launcher_link import Event
from distdispatch.devices.cluster.processes import Worker

_logger = logging.getLogger("distdispatch")
_WORKER = (sys.executable, "-m", "distdispatch.cli.worker_main")
_STOPS = (signal.SIGINT, signal.SIGTERM)
# After a failure, the other workers get this long at most to save and to exit by themselves.
_GRACE_SECONDS = 60.0
# A busy machine can keep a sound worker's watchdog silent for a few seconds.
_LEAST_SILENCE = 10.0


def run_with_restarts(
    arguments: Sequence[str],
    *,
    local_workers: int | None,
    directory: Path | None,
    max_restarts: int,
    timeout: float,
) -> None:
    """Returns once the workers have finished the command.

    Args:
        arguments: The command line for each worker.
        local_workers: The size of a cluster on this machine, or None for one worker of the
            cluster that the environment describes.
        directory: Where the run saves. Without one, nothing is started again.
        max_restarts: The most restarts in a row that lead to no later checkpoint.
        timeout: The seconds that a worker may be frozen.

    Raises:
        SystemExit: A worker failed or was stopped, and has said why. It has that worker's status.
        RuntimeError: A worker was lost, and no restart is left.
    """
    workers: list[Worker] = []
    restarts, saved_step = 0, _newest_step(directory)
    with _passing_on_stops(workers) as stops:
        while not stops:
            with processes.started([*_WORKER, *arguments], local_workers) as workers[:]:
                _supervise(workers, stops, timeout)
            _exit_unless_lost(workers, is_restart=restarts > 0)
            if Event.DONE in workers[0].events:  # On a local cluster, the chief has the result.
                return
            if stops:
                break
            cause = _cause(workers)
            if directory is None:
                raise RuntimeError(f"{cause}. With --run_dir, the workers would start again.")
            if (step := _newest_step(directory)) > saved_step:
                restarts, saved_step = 0, step
            if restarts == max_restarts:
                raise RuntimeError(
                    f"{cause}, and no restart is left (--max_restarts={max_restarts}). Run the "
                    f"command again to go on from step {step}."
                )
            restarts += 1
            _logger.warning("%s. Restart %d of %d.", cause, restarts, max_restarts)
    raise SystemExit(128 + stops[0])


def _supervise(workers: Sequence[Worker], stops: Sequence[int], timeout: float) -> None:
    """Waits until all have exited, and kills those that hang."""
    grace, silence = min(timeout, _GRACE_SECONDS), max(timeout, _LEAST_SILENCE)
    while any(worker.returncode is None for worker in workers):
        time.sleep(processes.POLL_SECONDS)
        for worker in workers:
            worker.refresh()
        is_failing = Event.DONE not in workers[0].events and any(map(_has_failed, workers))
        if is_failing:
            grace -= processes.POLL_SECONDS
        for worker in workers:
            # One that is still joining has nothing to save, and TensorFlow holds back its signals.
            is_joining = not worker.events
            is_frozen = worker.events == {Event.ALIVE} and worker.silent_seconds > silence
            if grace < 0 or is_frozen or (is_joining and (is_failing or stops)):
                worker.end()
    for worker in workers:
        worker.refresh()  # One may have told something just before it exited.


def _has_failed(worker: Worker) -> bool:
    return bool(worker.returncode or worker.events - {Event.ALIVE, Event.DONE})


def _exit_unless_lost(workers: Sequence[Worker], is_restart: bool) -> None:
    """Exits after an error or a request to stop, which a restart would not cure."""
    # A first join that times out is a wrong set-up. Later, a machine may be slow to return.
    losses = {Event.LOST_PEER, Event.JOIN_FAILED} if is_restart else {Event.LOST_PEER}
    statuses = []
    for worker in workers:
        status = worker.returncode
        if -status in _STOPS:
            statuses.append(128 - status)
        elif Event.FAILED in worker.events or status - 128 in _STOPS:
            statuses.append(max(status, 1))
        elif status >= 0 and not worker.events & {Event.DONE, *losses}:
            statuses.append(status)
    if statuses:
        raise SystemExit(max(statuses))  # Those that only lost this worker have 1.


def _cause(workers: Sequence[Worker]) -> str:
    def name(index: int) -> str:
        return f"Worker {index}" if len(workers) > 1 else "This machine's worker"

    for index, worker in enumerate(workers):
        if worker.returncode < 0 and not worker.was_ended:
            return f"{name(index)} was ended by {signal.Signals(-worker.returncode).name}"
    for index, worker in enumerate(workers):
        if worker.was_ended:
            return f"{name(index)} did not respond"
    return "Contact with a worker was lost"


def _newest_step(directory: Path | None) -> int:
    checkpoints = run_format.list_checkpoints(directory) if directory else []
    return run_format.step_of(checkpoints[0]) if checkpoints else 0


@contextlib.contextmanager
def _passing_on_stops(workers: Sequence[Worker]) -> Iterator[list[int]]:
    """Sends Ctrl-C and SIGTERM on to the workers of the moment. Yields the signals so far."""
    stops: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        stops.append(number)
        for worker in workers:
            if worker.events:
                worker.send_signal(number)

    handled = [number for number in _STOPS if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in handled}
    try:
        yield stops
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
