"""Starts TensorFlow without its noise, on the devices that the flags ask for."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from distdispatch.cli import redirects, workers
from distdispatch.cli.errors import UsageError
from distdispatch.compat import versions
from distdispatch.weights.formats import detect, paths

if TYPE_CHECKING:
    import tensorflow as tf


def define_verbose(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("verbose", False, "Show TensorFlow's own log lines.", flag_values=values)


def define_devices(values: flags.FlagValues) -> None:
    meaning = "A count, or a list such as GPU:0,GPU:1. Default: every GPU, or two virtual CPUs."
    flags.DEFINE_string("devices", None, meaning, flag_values=values)
    meaning = "Use virtual CPUs where there is no GPU; --nofallback makes that an error."
    flags.DEFINE_bool("fallback", True, meaning, flag_values=values)
    meaning = "Split each GPU into this many logical ones, to try a job for several on one."
    flags.DEFINE_integer("split_gpus", 1, meaning, 1, flag_values=values)


def define_determinism(values: flags.FlagValues) -> None:
    meaning = "Use deterministic kernels, which a bit-exact resume on GPUs needs."
    flags.DEFINE_bool("deterministic", False, meaning, flag_values=values)


def parse_devices(text: str | None) -> int | list[str] | None:
    """Returns the value of --devices as `mirrored_strategy` takes it."""
    if text is None:
        return None
    if text.strip().isdecimal() and int(text) > 0:
        return int(text)
    if ":" not in text:
        raise UsageError(f"--devices={text} is neither a count nor a list such as GPU:0,GPU:1.")
    return [name.strip() for name in text.split(",")]


def load_tensorflow(verbose: bool) -> None:
    """Imports TensorFlow and looks for GPUs. Both print at any log level, so that is hidden."""
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with contextlib.nullcontext() if verbose else redirects.stderr_held_back():
        versions.require_keras_3()
        import tensorflow as tf

        tf.config.list_physical_devices()
    if not verbose:
        tf.get_logger().setLevel("ERROR")


def make_strategy(values: flags.FlagValues) -> "tf.distribute.Strategy":
    """Returns the strategy that the flags of `run` ask for, on a cluster or on this machine."""
    import tensorflow as tf

    from distdispatch.devices.cluster.strategy import cluster_strategy

    if values.deterministic:
        tf.config.experimental.enable_op_determinism()
    devices = parse_devices(values.devices)
    if workers.in_cluster(values):
        if devices not in (None, 1) or values.split_gpus > 1:
            flag = "--split_gpus" if values.split_gpus > 1 else "--devices"
            raise UsageError(
                f"{flag} does not apply on a cluster: a worker uses every GPU that "
                "CUDA_VISIBLE_DEVICES shows it, or else its CPU."
            )
        return cluster_strategy(
            timeout=values.cluster_timeout, slurm=values.slurm, allow_from=values.allow_from
        )
    return local_strategy(values)


def local_strategy(values: flags.FlagValues) -> "tf.distribute.MirroredStrategy":
    """Returns the strategy that the flags of `define_devices` ask for."""
    from distdispatch.devices.local import mirrored_strategy

    devices = parse_devices(values.devices)
    try:
        return mirrored_strategy(devices, fallback=values.fallback, split_gpus=values.split_gpus)
    except ValueError as error:
        raise UsageError(str(error)) from None


def on_first_device(strategy: "tf.distribute.Strategy") -> contextlib.AbstractContextManager[None]:
    """A scope for a recipe's own operations, which would land on GPU:0 even if it is no replica."""
    import tensorflow as tf

    return tf.device(strategy.extended.worker_devices[0])


def prepare_to_read(path: str, verbose: bool) -> None:
    """Reports a wrong path as wrong usage, and starts TensorFlow quietly if the file needs it."""
    try:
        resolved = paths.resolve(Path(path).expanduser())
    except FileNotFoundError as error:
        raise UsageError(str(error)) from None
    if detect.is_checkpoint(resolved):
        load_tensorflow(verbose)
