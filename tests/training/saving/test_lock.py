"""Locks on a shared file system that has no `flock`."""

import errno
import fcntl
import os

import filelock
import numpy as np
import pytest

import distdispatch as dd
from distdispatch import locks
from distdispatch.data.file_caches import FileCache
from distdispatch.group import folder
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


def test_a_group_is_saved_and_opened(tmp_path, number):
    folder.save(tmp_path, 3, {"a": lambda path: path.write_text("weights")})
    with folder.opened(tmp_path, ["a"]) as (generation, files):
        assert (generation, files["a"].read_text()) == (3, "weights")
        with pytest.raises(filelock.Timeout):
            locks.acquire(tmp_path / ".lock", waits=False)


def test_a_merge_is_written(tmp_path, number):
    np.savez(tmp_path / "a.npz", weight=np.ones(2))
    dd.merge([tmp_path / "a.npz"], tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["weight"].tolist() == [1, 1]


def test_one_reader_at_a_time_fills_a_cache(tmp_path, number):
    first = FileCache(bytes(tmp_path / "cache"))
    assert first.is_usable and not FileCache(bytes(tmp_path / "cache")).is_usable
    first.release()
    assert FileCache(bytes(tmp_path / "cache")).is_usable
