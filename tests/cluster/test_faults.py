"""Workers that stop, freeze or never start."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import distdispatch as dd
from distdispatch import run_format
from distdispatch.devices.cluster import processes as local_cluster
from tests.processes import isolated, python

RUN = [
    "-m",
    "distdispatch",
    "run",
    "tests.cluster.scenarios:job",
    "--checkpoint_every=50",
    "--json",
]


@contextlib.contextmanager
def running(folder, environments, *flags):
    """Yields a process for each environment, once the run has saved."""
    command = [sys.executable, *RUN, f"--run_dir={folder}", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, env=os.environ | e, **pipes) for e in environments]
    try:
        while not run_format.list_checkpoints(folder):
            for process in processes:
                assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        yield processes
    finally:
        for process in processes:
            process.kill()


def newest(folder):
    return run_format.Checkpoint(run_format.list_checkpoints(folder)[0])


@isolated
def after_a_signal(folder, victim, number):
    """Returns the status and the messages of each worker that can still exit."""
    environments = [{"TF_CONFIG": config} for config in local_cluster.tf_configs(2)]
    with running(folder, environments, "--cluster_timeout=10", "--max_restarts=0") as workers:
        psutil.Process(workers[victim].pid).children()[0].send_signal(number)
        able = workers if number == signal.SIGTERM else [workers[1 - victim]]
        return [(worker.wait(30), worker.stderr.read()) for worker in able]


@pytest.mark.slow
@pytest.mark.parametrize(
    "victim, number",
    [
        (1, signal.SIGKILL),
        (0, signal.SIGKILL),
        (1, signal.SIGSTOP),
        (0, signal.SIGSTOP),
    ],
)
def test_a_lost_worker_ends_the_other(tmp_path, victim, number):
    ((status, messages),) = after_a_signal(tmp_path, victim, number)
    assert status == 1 and "Another worker" in messages


@pytest.mark.slow
def test_sigterm_to_one_worker_makes_all_save_and_exit(tmp_path):
    assert [status for status, _ in after_a_signal(tmp_path, 1, signal.SIGTERM)] == [143, 143]
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert newest(tmp_path).manifest["step"] == last["step"]


@isolated
def after_signalling_the_launcher(folder, number):
    with running(folder, [{}], "--local_workers=2") as (launcher,):
        workers = psutil.Process(launcher.pid).children()
        launcher.send_signal(number)
        launcher.communicate(timeout=30)  # Returns when the workers have closed the pipes too.
        time.sleep(0.5)
        alive = [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]
        return launcher.returncode, len(workers), len(alive)


@pytest.mark.slow
@pytest.mark.parametrize(
    "number, status",
    [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)],
)
def test_local_workers_leave_no_process_behind(tmp_path, number, status):
    assert after_signalling_the_launcher(tmp_path, number) == (status, 2, 0)


@isolated
def messages_when_alone(index, port_is_taken):
    config = local_cluster.tf_configs(2)[index]
    port = int(json.loads(config)["cluster"]["worker"][index].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)) if port_is_taken else contextlib.nullcontext():
        return python(*RUN, "--cluster_timeout=2", status=1, timeout=60, TF_CONFIG=config).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "index, port_is_taken, expected",
    [(0, False, "joined within 2 s"), (1, False, "--allow_from"), (0, True, "is in use")],
)
def test_a_cluster_that_cannot_form_is_an_error(index, port_is_taken, expected):
    assert expected in messages_when_alone(index, port_is_taken)


@isolated
def raised_by_a_worker():
    def fail_on_the_second():
        if json.loads(os.environ["TF_CONFIG"])["task"]["index"]:
            raise KeyError("mine")

    with pytest.raises(KeyError) as raised:
        dd.testing.run_workers(fail_on_the_second)
    return raised.value


def test_run_workers_brings_back_an_exception_with_its_traceback():
    (note,) = raised_by_a_worker().__notes__
    assert "worker 1" in note and "fail_on_the_second" in note
