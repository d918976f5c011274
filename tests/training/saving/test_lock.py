"""A run's directory on a shared file system that has no `flock`."""

import errno
import fcntl
import os

import pytest

from distdispatch.training.saving.lock import locked
from tests.processes import python

pytestmark = pytest.mark.filterwarnings("ignore:flock")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def number(request, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    return request.param


def test_a_second_run_is_still_kept_out(tmp_path, number):
    for _ in range(2):
        with locked(tmp_path), pytest.raises(BlockingIOError, match="in use"), locked(tmp_path):
            pass


@pytest.mark.slow
def test_the_lock_of_a_killed_run_is_free_again(tmp_path, number):
    program = f"""
import fcntl, os, pathlib
def flock(*arguments): raise OSError({number}, "no flock")
fcntl.flock = flock
from distdispatch.training.saving.lock import locked
with locked(pathlib.Path({str(tmp_path)!r})): os.kill(os.getpid(), 9)
"""
    python("-c", program, status=-9)
    with locked(tmp_path):
        assert str(os.getpid()) in (tmp_path / ".holder").read_text()
