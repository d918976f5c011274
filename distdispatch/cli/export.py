"""`distdispatch export`: a run's best or last weights as one SavedModel."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags

from distdispatch.cli import startup, stored_run
from distdispatch.cli.errors import UsageError
from distdispatch.job import Job
from distdispatch.job_files import serving
from distdispatch.job_files.job import FileJob
from distdispatch.step.objective import Objective
from distdispatch.text import listing, printable

if TYPE_CHECKING:
    from distdispatch.devices.batches import Batch

USAGE = "distdispatch export RUN --output=FOLDER [flags] [the recipe's flags]"
_OPTIONS = ("seed",)
_logger = logging.getLogger("distdispatch")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The SavedModel's folder.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "Replace a SavedModel that is there.", flag_values=values)
    stored_run.define_flags(values, _OPTIONS)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    run, _ = stored_run.parse(values, arguments, _OPTIONS, takes_file=False)
    if not values.output:
        raise UsageError("Name the folder to write: --output=FOLDER.")
    startup.load_tensorflow(values.verbose)
    import tensorflow as tf

    from distdispatch.compat import tensorflow as tf_compat
    from distdispatch.exporting import saved_model

    # Before the models are built.
    beside = serving.NAMES if isinstance(run, stored_run.JobRun) else ()
    saved_model.checked_folder(values.output, values.overwrite, beside)
    if not tf_compat.has_started():
        tf.config.set_visible_devices([], "GPU")  # The run may still be training on them.
    strategy = tf.distribute.get_strategy()
    job = run.build(values, strategy)
    names = values.task or _predicting_entries(job)
    _, loaded = run.load(job, strategy)
    entries = {name: job.registry[name] for name in names}
    inputs = _example_inputs(job, names)
    files = serving.files_of(job, names) if beside and isinstance(job, FileJob) else {}
    saved_model.export(
        entries, values.output, overwrite=values.overwrite, inputs=inputs, files=files
    )
    print(f"Exported {stored_run.in_words(loaded)}, to {printable(values.output)}")
    print(f"Signatures: {printable(', '.join(entries))}")
    if files:
        print(f"Beside them: {', '.join(files)}")


def _predicting_entries(job: Job) -> list[str]:
    entries = job.registry.items()
    lacking = [name for name, e in entries if isinstance(e, Objective) and e.predict_fn is None]
    if len(lacking) == len(entries):
        raise ValueError(f"There is nothing to export: give {listing(lacking)} a predict_fn.")
    if lacking:
        _logger.warning("Left out for lack of a predict_fn: %s.", listing(lacking))
    return [name for name in job.registry if name not in lacking]


def _example_inputs(job: Job, names: Sequence[str]) -> dict[str, "Batch"]:
    """Returns the inputs of a training batch, for the entries that have no `keras.Input`."""
    import keras
    import tensorflow as tf

    from distdispatch.data.sources import open_streams
    from distdispatch.devices.batches import LocalBatches
    from distdispatch.devices.replicas import Replicas
    from distdispatch.exporting import signatures

    names = [name for name in names if signatures.declared_inputs(job.registry[name]) is None]
    if not names:
        return {}
    replicas, examples = Replicas(tf.distribute.get_strategy()), {}
    streams = open_streams(job.data, list(job.registry), replicas, repeats=False)
    for name in filter(streams.__contains__, names):
        if (batch := streams[name].next()) is not None:
            streams[name].put_back(batch)  # Entries may share a source that has one batch.
            batch = batch[0] if isinstance(batch, LocalBatches) else batch
            is_model = isinstance(job.registry[name], keras.Model)
            examples[name] = keras.utils.unpack_x_y_sample_weight(batch)[0] if is_model else batch
    return examples
