"""Starts TensorFlow without its noise."""

import contextlib
import os
from pathlib import Path

from absl import flags

from distdispatch.cli import redirects
from distdispatch.cli.errors import UsageError
from distdispatch.compat import versions
from distdispatch.weights.formats import detect, paths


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
    with contextlib.nullcontext() if verbose else redirects.stderr_held_back():
        versions.require_keras_3()
        import tensorflow as tf

        tf.config.list_physical_devices()
    if not verbose:
        tf.get_logger().setLevel("ERROR")


def prepare_to_read(path: str, verbose: bool) -> None:
    """Reports a wrong path as wrong usage, and starts TensorFlow quietly if the file needs it."""
    try:
        resolved = paths.resolve(Path(path).expanduser())
    except FileNotFoundError as error:
        raise UsageError(str(error)) from None
    if detect.is_checkpoint(resolved):
        load_tensorflow(verbose)
