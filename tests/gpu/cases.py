"""Runs a test's body on null GPUs, in a process of its own and with a time limit."""

import atexit
import contextlib
import functools
import io
import json
import marshal
import os
import pickle
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import cloudpickle
import pytest

from distdispatch.cli.main import main
from tests import processes
from tests.gpu import null_gpus
from tests.gpu.null_gpus import counted

__all__ = [
    "command_on_null_gpus",
    "counted",
    "engines",
    "on_null_gpus",
    "python_on_null_gpus",
    "run_on_null_gpus",
    "slow_cases",
]

_SECONDS = 120


def slow_cases(*cases):
    """Marks parameters as slow. A case takes seconds, so `make test` runs few of each kind."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


engines = pytest.mark.parametrize("engine", ["py_function", *slow_cases("graph")])


def on_null_gpus(count, *, seconds=_SECONDS):
    """Makes a test run where TensorFlow has not started yet, and will find `count` GPUs.

    The test may take parameters and `tmp_path`, but no fixture that is tied to pytest's process.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            run_on_null_gpus(count, functools.partial(test, **arguments), seconds=seconds)

        return run

    return decorate


def run_on_null_gpus(count, function, *, seconds=_SECONDS):
    """Returns `function()`. An exception, a crash or a hang fails the test, with its stacks."""
    _require_null_gpus()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "case").write_bytes(pickle.dumps((count, seconds, _pickled(function))))
        print(folder, file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        output = (folder / "output").read_text(errors="replace")
        if not (folder / "result").exists():
            ending = {0: "raised", 1: f"hung for {seconds} s"}.get(status, f"crashed ({status})")
            pytest.fail(f"The case {ending} on {count} null GPUs:\n{output}", pytrace=False)
        print(output, end="")
        return pickle.loads((folder / "result").read_bytes())


def command_on_null_gpus(count, *arguments, seconds=_SECONDS):
    """Runs `distdispatch ARGUMENTS... --json`, and returns its output and its `Counts`."""

    def command():
        with counted() as counts, contextlib.redirect_stdout(io.StringIO()) as output:
            assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(output.getvalue()), counts

    return run_on_null_gpus(count, command, seconds=seconds)


def python_on_null_gpus(count, *arguments, **options):
    """`tests.processes.python` on null GPUs, for what needs a whole program."""
    _require_null_gpus()
    options = {**null_gpus.environment(count), **options}
    return processes.python(*arguments, prefix=processes.loopback_only(), **options)


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names in code, which tracebacks and AutoGraph need and cloudpickle drops."""

    def reducer_override(self, value):
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(function):
    _Pickler(file := io.BytesIO()).dump(function)
    return file.getvalue()


def _require_null_gpus():
    if reason := null_gpus.why_unavailable():
        if os.environ.get("CI"):
            pytest.fail(f"CI must run the GPU cases, but {reason}.")
        pytest.skip(reason)


@functools.cache
def _server():
    server = subprocess.Popen(
        [*processes.loopback_only(), sys.executable, "-m", "tests.gpu.null_gpus.server"],
        env=processes.environment(**null_gpus.environment(null_gpus.MOST_GPUS)),
        cwd=processes.ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server
