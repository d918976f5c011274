"""Runs Python in new processes, for what one process cannot show."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Brings up the loopback interface of a new network namespace, and becomes the command.
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x49))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), "TF_CPP_MIN_LOG_LEVEL": "3", **extra}


def python(*arguments, prefix=(), status=0, timeout=240, cwd=ROOT, **variables):
    """Returns the finished process, whose exit status must be `status`."""
    done = subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
    return done


@functools.cache
def loopback_only():
    """A command prefix that hides the network, since TensorFlow listens on every interface."""
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _LOOPBACK_UP]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


def isolated(function):
    """Makes a function run in a new process that sees only the loopback interface."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with tempfile.TemporaryDirectory() as folder:
            message = Path(folder, "message")
            message.write_bytes(pickle.dumps((args, kwargs)))
            code = f"""
import pathlib, pickle, {function.__module__} as module
message = pathlib.Path({str(message)!r})
args, kwargs = pickle.loads(message.read_bytes())
message.write_bytes(pickle.dumps(module.{function.__name__}.__wrapped__(*args, **kwargs)))
"""
            python("-c", code, prefix=loopback_only(), timeout=400, CUDA_VISIBLE_DEVICES="")
            return pickle.loads(message.read_bytes())

    return call
