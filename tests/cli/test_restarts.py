"""When the launcher starts workers again. Scripted workers stand in for TensorFlow's."""

import signal
import sys

import psutil
import pytest

from distdispatch.cli import restarts
from distdispatch.cli.main import main

# Its arguments are a folder and, for each attempt, what the last worker does. The others wait.
WORKER = """
import os, pathlib, signal, subprocess, sys, time
from distdispatch.devices.cluster import launcher_link
from distdispatch.devices.cluster.launcher_link import Event, tell
launcher_link.attach()
folder = pathlib.Path(sys.argv[1])
def kill(number=9): os.kill(os.getpid(), number)
def end(event, status): tell(Event[event]); os._exit(status)
def save(step): (folder / "checkpoints" / f"step-{step:012}.zip").touch()
if os.environ.get("DISTDISPATCH_LOCAL_WORKER") == "0":
    time.sleep(100)
with (folder / "attempts").open("a") as file:
    attempt = file.tell()
    file.write("x")
exec(sys.argv[2 + attempt])
"""
DONE = "end('DONE', 0)"


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Returns the number of attempts, and the exception that ended them or None."""
    monkeypatch.setattr(restarts, "_WORKER", (sys.executable, "-c", WORKER, str(tmp_path)))
    monkeypatch.setattr(restarts, "_LEAST_SILENCE", 0)
    (tmp_path / "checkpoints").mkdir()

    def run(*attempts, **changes):
        options = {"local_workers": None, "directory": tmp_path, "max_restarts": 1, "timeout": 0.3}
        before, ending = set(psutil.Process().children()), None
        try:
            restarts.run_with_restarts(attempts, **options | changes)
        except (SystemExit, RuntimeError) as error:
            ending = error
        assert set(psutil.Process().children()) <= before
        return len((tmp_path / "attempts").read_text()), ending

    return run


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("kill()", "ended by SIGKILL"),
        ("end('LOST_PEER', 1)", "Contact with a worker was lost"),
        ("tell(Event.ALIVE); kill(signal.SIGSTOP)", "did not respond"),
        ("tell(Event.LOST_PEER); time.sleep(100)", "did not respond"),
    ],
)
def test_a_lost_worker_starts_again(launch, caplog, fault, cause):
    assert launch(fault, DONE) == (2, None)
    assert f"{cause}. Restart 1 of 1." in caplog.text


@pytest.mark.parametrize(
    "ending, status",
    [
        ("end('FAILED', 1)", 1),
        ("sys.exit(2)", 2),
        ("end('JOIN_FAILED', 1)", 1),
        ("end('LOST_PEER', 130)", 130),
        ("kill(signal.SIGTERM)", 143),
        ("os.kill(os.getppid(), signal.SIGTERM); time.sleep(100)", 143),
    ],
)
def test_errors_and_requests_to_stop_are_not_tried_again(launch, ending, status):
    attempts, error = launch(ending, DONE)
    assert (attempts, error.code) == (1, status)


def test_the_count_starts_afresh_only_after_a_later_checkpoint(launch):
    script = ["kill()", "save(10); kill()", "save(20); kill()", "save(20); kill()", DONE]
    attempts, error = launch(*script)
    assert attempts == 4 and "--max_restarts=1" in str(error) and "step 20" in str(error)


def test_a_restart_waits_again_for_a_machine_that_is_slow_to_return(launch):
    assert launch("kill()", "end('JOIN_FAILED', 1)", DONE, max_restarts=2) == (3, None)


def test_without_a_directory_nothing_starts_again(launch):
    attempts, error = launch("kill()", DONE, directory=None, local_workers=2)
    assert attempts == 1 and "Worker 1 was ended by SIGKILL. With --run_dir" in str(error)


def test_a_result_is_not_printed_twice(launch):
    assert launch("tell(Event.DONE); kill(signal.SIGABRT)", DONE) == (1, None)


def test_a_killed_workers_children_go_with_it(launch, tmp_path):
    start = "(folder / 'child').write_text(str(subprocess.Popen(['sleep', '100']).pid)); kill()"
    launch(start, DONE)
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_signal_handlers_are_put_back(launch):
    before = signal.getsignal(signal.SIGTERM)
    launch(DONE)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize(
    "flags, expected",
    [(["--allow_from=node1"], "--allow_from has 'node1'"), (["--slurm"], "not both")],
)
def test_wrong_flags_are_refused_before_a_worker_starts(capsys, flags, expected):
    assert main(["run", "digits", "--local_workers=2", *flags]) == 2
    assert expected in capsys.readouterr().err
