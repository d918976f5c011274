"""Starts TensorFlow without its noise."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from absl import flags

from distdispatch.cli.errors import UsageError
from distdispatch.devices import backend


def define_verbose(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("verbose", False, "Show TensorFlow's own log lines.", flag_values=values)


def define_devices(values: flags.FlagValues) -> None:
    meaning = "A count, or a list such as GPU:0,GPU:1. Default: every GPU, or two virtual CPUs."
    flags.DEFINE_string("devices", None, meaning, flag_values=values)
    meaning = "Use virtual CPUs where there is no GPU; --nofallback makes that an error."
    flags.DEFINE_bool("fallback", True, meaning, flag_values=values)


def parse_devices(text: str | None) -> int | list[str] | None:
    if text is None:
        return None
    if text.strip().isdecimal() and int(text) > 0:
        return int(text)
    if ":" not in text:
        raise UsageError(f"--devices={text} is neither a count nor a list such as GPU:0,GPU:1.")
    return [name.strip() for name in text.split(",")]


def load_tensorflow(verbose: bool) -> None:
    """Imports TensorFlow and looks for GPUs, which both print whatever the log level is."""
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with contextlib.nullcontext() if verbose else _stderr_held_back():
        backend.require_keras_3()
        import tensorflow as tf

        tf.config.list_physical_devices()
    if not verbose:
        tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def _stderr_held_back() -> Iterator[None]:
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except ImportError:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
