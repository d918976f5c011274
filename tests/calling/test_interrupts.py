"""Ctrl-C reaches an entry that is plain Python."""

import signal
import threading
import time

import numpy as np
import pytest

import distdispatch as dd
from tests.processes import python

X = np.ones((4, 1), "float32")


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize("dd_strategy", [2], indirect=True)
def test_ctrl_c_is_raised_in_the_entry_and_the_dispatcher_goes_on(dd_strategy, is_distributed):
    events = []

    def slow(x):
        if not events:
            events.append("started")
            try:
                press_ctrl_c()
                for _ in range(3000):
                    time.sleep(0.01)
            except KeyboardInterrupt:
                events.append("interrupted")
                raise
        return x

    dispatch = dd.Dispatcher({"slow": slow}, strategy=dd_strategy if is_distributed else None)
    with pytest.raises(KeyboardInterrupt):
        dispatch(X)
    np.testing.assert_array_equal(dispatch(X).value, X)
    assert events == ["started", "interrupted"]


@pytest.mark.parametrize("dd_strategy", [2], indirect=True)
def test_ctrl_c_does_not_wait_for_an_entry_that_is_blocked(dd_strategy):
    released, ended = threading.Event(), threading.Event()

    def blocked(x, blocks):
        if blocks:
            try:
                press_ctrl_c()
                released.wait(30)
            finally:
                ended.set()
        return x

    dispatch = dd.Dispatcher({"blocked": blocked}, strategy=dd_strategy)
    with pytest.raises(KeyboardInterrupt):
        dispatch(X, blocks=True)
    np.testing.assert_array_equal(dispatch(X, blocks=False).value, X)
    assert not ended.is_set()
    released.set()
    assert ended.wait(30)


@pytest.mark.slow
def test_a_program_ends_on_ctrl_c_though_its_entry_is_blocked():
    code = """
import os, signal, time, numpy, distdispatch as dd
def blocked(x):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1000)
dd.Dispatcher({"blocked": blocked}, strategy=dd.mirrored_strategy(2))(numpy.ones(2))
"""
    assert "KeyboardInterrupt" in python("-c", code, status=-signal.SIGINT, timeout=40).stderr
