"""Builds the Job of a job file, or of the record that its run keeps."""

import logging
import math
import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

import keras
import msgspec
import tensorflow as tf

from distdispatch import policies
from distdispatch.encoders import model as encoders
from distdispatch.encoders import pretrained
from distdispatch.encoders.config import Config
from distdispatch.job import Job
from distdispatch.job_files import batches, spans, splits
from distdispatch.job_files import spec as specs
from distdispatch.job_files.job import FileJob
from distdispatch.job_files.kinds import KINDS, Kind
from distdispatch.job_files.kinds.base import Trunk
from distdispatch.job_files.optimizer import HEADS_SPEED_UP, FineTuning
from distdispatch.job_files.reading import Rows
from distdispatch.job_files.record import Record
from distdispatch.job_files.spec import Spec, Task
from distdispatch.registry import Registry
from distdispatch.text import printable
from distdispatch.training.hooks.validation import Validation
from distdispatch.training.reporting.report import Metrics

_logger = logging.getLogger("distdispatch")
HELD_OUT_BATCH = 4  # Times as many rows as in training, which also holds the gradients.
_MINILM_WEIGHTS, _MINILM_RATE = 10.6e6, 2e-4
_LORA_SPEED_UP = 5
_FEWEST_STEPS, _MOST_EPOCHS = 300, 20
_FEWEST_BETWEEN_VALIDATIONS = 50

# Rows by task, and then by "train", "validation" or "test".
Splits = Mapping[str, Mapping[str, Rows]]


def job_from_file(path: str | os.PathLike[str]) -> Job:
    """Returns the Job that a job file describes. Call it in the strategy's scope.

    It logs what it has read for each task, and then loads the encoder. It runs no file's code.

    Args:
        path: A TOML file, as docs/job-files.md describes.

    Raises:
        FileNotFoundError: A file or the encoder is missing.
        ValueError: A key or a value is wrong. The message has the file and the line.
    """
    spec = specs.read(Path(path).expanduser())
    data = {name: splits.read_task(task) for name, task in spec.tasks.items()}
    for name, task in spec.tasks.items():
        _logger.info("%s", "\n".join(splits.account(name, task, data[name])))
    found = pretrained.find(spec.encoder, spec.max_length)
    labels = {name: own.labels for name, own in data.items()}
    tasks = {name: _settled(task, data[name]) for name, task in spec.tasks.items()}
    record = Record(
        msgspec.structs.replace(spec, tasks=tasks), labels, found.config, found.tokenizer
    )
    kinds = _kinds(record, encoders.load(found, takes_segments=_takes_segments(record)))
    return _training_job(record, kinds, {name: own.splits for name, own in data.items()})


def job_of_record(record: Record, rows: Splits) -> FileJob:
    """Returns a job to load a run's weights into. It has data only for the tasks in `rows`."""
    kinds = _kinds(record, encoders.build(record.config, takes_segments=_takes_segments(record)))
    optimizer = keras.optimizers.SGD()  # It has no state to make.
    data = _batches(record, kinds, rows)
    return FileJob(
        {name: kind.objective(optimizer) for name, kind in kinds.items()},
        {name: data.get(name, {}).get("train", []) for name in kinds},
        train=True,
        eval_data=_closing(data),
        record=record,
        kinds=kinds,
    )


def default_rate(config: Config) -> float:
    """Falls with the encoder's size: 2e-4 for MiniLM, 5e-5 for BERT-base, 2e-5 for BERT-large."""
    return min(_MINILM_RATE * (_MINILM_WEIGHTS / config.block_weights) ** (2 / 3), 5e-4)


def _training_job(record: Record, kinds: dict[str, Kind], rows: Splits) -> FileJob:
    spec, data = record.spec, _batches(record, kinds, rows)
    steps_per_epoch = sum(len(own["train"]) for own in data.values())
    epochs = spec.epochs or _default_epochs(record.config, steps_per_epoch)
    rate = default_rate(record.config) * (_LORA_SPEED_UP if spec.lora_rank else 1)
    rate = spec.learning_rate or rate
    heads_rate = rate * HEADS_SPEED_UP / (_LORA_SPEED_UP if spec.lora_rank else 1)
    tuning = FineTuning(rate, heads_rate, spec.steps or math.ceil(epochs * steps_per_epoch))
    registry = Registry()
    for name, weight in _weights(spec, rows).items():
        registry.add(name, kinds[name].objective(tuning.optimizer), weight=weight)
    are_weighted = all(task.weight for task in spec.tasks.values())
    validation = Validation(
        {name: own["validation"] for name, own in data.items()},
        every=max(steps_per_epoch, _FEWEST_BETWEEN_VALIDATIONS),
        at_end=True,
        monitor=_monitor(kinds),
        mode="max",
        patience=spec.patience,
    )
    return FileJob(
        registry,
        {name: own["train"] for name, own in data.items()},
        train=True,
        steps=spec.steps,
        epochs=epochs if spec.steps is None else None,
        policy=policies.weighted(temperature=spec.temperature or (1 if are_weighted else 2)),
        validation=validation,
        eval_data=_closing(data),
        on_start=tuning.fit_to,
        record=record,
        kinds=kinds,
    )


def _settled(task: Task, data: splits.TaskData) -> Task:
    """Notes what the training rows show, since a stored run does not have them."""
    if task.kind != "tagging" or task.strict_spans is False:
        return task
    is_strict = spans.are_strict(data.labels, data.splits["train"].targets)
    is_forced = bool(task.strict_spans) and spans.are_span_tags(data.labels)
    return msgspec.structs.replace(task, strict_spans=is_strict or is_forced)


def _takes_segments(record: Record) -> bool:
    has_pairs = any(task.joins_pair for task in record.spec.tasks.values())
    return has_pairs and record.config.has_segments


def _kinds(record: Record, encoder: keras.Model) -> dict[str, Kind]:
    if record.spec.lora_rank:
        encoders.enable_lora(encoder, record.spec.lora_rank)
    encoders.freeze_words(encoder)
    trunk = Trunk(encoder, record.config, record.tokenizer)
    return {
        name: KINDS[task.kind](name, task, record.labels[name], trunk)
        for name, task in record.spec.tasks.items()
    }


def _batches(
    record: Record, kinds: Mapping[str, Kind], rows: Splits
) -> dict[str, dict[str, tf.data.Dataset]]:
    size, data = record.spec.batch_size, dict[str, dict[str, tf.data.Dataset]]()
    for seed, (name, own) in enumerate(rows.items()):
        if "train" in own:
            kinds[name].start_from(own["train"])
        examples = {split: kinds[name].examples(some) for split, some in own.items()}
        say_how_many_were_cut(name, sum(some.cut for some in examples.values()), record)
        data[name] = {
            split: batches.shuffled(some, size, seed)
            if split == "train"
            else batches.in_order(some, HELD_OUT_BATCH * size)
            for split, some in examples.items()
        }
    return data


def say_how_many_were_cut(name: str, count: int, record: Record) -> None:
    if count:
        longest = record.tokenizer.longest
        limit = "max_length" if longest == record.spec.max_length else "the encoder's limit"
        message = "%s: %s text(s) were cut at %d tokens, which is %s."
        _logger.info(message, printable(name), f"{count:,}", longest, limit)


def _closing(data: Mapping[str, Mapping[str, tf.data.Dataset]]) -> dict[str, tf.data.Dataset]:
    return {name: own["test" if "test" in own else "validation"] for name, own in data.items()}


def _default_epochs(config: Config, steps_per_epoch: int) -> int:
    usual = 5 if config.hidden_size < 768 else 3
    return max(usual, min(math.ceil(_FEWEST_STEPS / steps_per_epoch), _MOST_EPOCHS))


def _weights(spec: Spec, rows: Splits) -> dict[str, float]:
    """Beside weights that were given, a task of the mean size weighs 1."""
    sizes = {name: len(own["train"].inputs) for name, own in rows.items()}
    has_given = any(task.weight for task in spec.tasks.values())
    unit = statistics.fmean(sizes.values()) if has_given else 1
    return {name: task.weight or sizes[name] / unit for name, task in spec.tasks.items()}


def _monitor(kinds: Mapping[str, Kind]) -> Callable[[Metrics], float]:
    def mean_score(evaluation: Metrics) -> float:
        values = [evaluation[name][kind.monitored] for name, kind in kinds.items()]
        # A correlation is NaN while the predictions are all alike.
        return statistics.fmean(0.0 if math.isnan(value) else value for value in values)

    return mean_score
