"""Moves output by file descriptor, which catches what TensorFlow's C++ code prints too."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    with _redirected(sys.stdout, 1, 2), contextlib.redirect_stdout(sys.stderr):
        yield


@contextlib.contextmanager
def stderr_held_back() -> Iterator[None]:
    """Drops what is printed, unless it may explain an import that fails."""
    with tempfile.TemporaryFile() as held:
        try:
            with _redirected(sys.stderr, 2, held.fileno()):
                yield
        except ImportError:
            held.seek(0)
            os.write(2, held.read())
            raise


@contextlib.contextmanager
def _redirected(stream: TextIO, descriptor: int, target: int) -> Iterator[None]:
    stream.flush()
    original = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        stream.flush()
        os.dup2(original, descriptor)
        os.close(original)
