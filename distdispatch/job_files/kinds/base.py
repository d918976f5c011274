"""What all kinds of task share."""

import abc
import dataclasses
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from distdispatch.encoders import model as encoders
from distdispatch.encoders.config import Config
from distdispatch.encoders.tokenizer import Tokenizer
from distdispatch.job_files import batches
from distdispatch.job_files.batches import Examples
from distdispatch.job_files.reading import Input, Rows
from distdispatch.job_files.spec import Task
from distdispatch.step.objective import Objective
from distdispatch.tables.table import Cell

_PRODUCT_SCALE = 4  # The elements of unit vectors are small, and their products smaller.

Tensors: TypeAlias = Mapping[str, tf.Tensor]
Arrays: TypeAlias = Mapping[str, np.ndarray]
# Returns the model's output for each of the examples' rows, in their order.
Predict: TypeAlias = Callable[[Examples], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Trunk:
    """The encoder that the tasks share."""

    model: keras.Model
    config: Config
    tokenizer: Tokenizer


class Kind(abc.ABC):
    """One task on the shared encoder.

    Attributes:
        output: The name of the exported model's output.
        model: From "ids", and "segments" for a pair, to the head's raw output.
    """

    output = "probabilities"

    def __init__(self, name: str, task: Task, labels: Sequence[str], trunk: Trunk) -> None:
        self.name, self.task, self.labels, self.trunk = name, task, labels, trunk
        self._takes_segments = task.joins_pair and trunk.config.has_segments
        names = ["ids", "segments"][: 1 + self._takes_segments]
        inputs = {key: keras.Input((None,), dtype="int32", name=key) for key in names}
        ids = inputs["ids"]
        if len(trunk.model.inputs) == 1:
            hidden = trunk.model(ids)
        else:
            hidden = trunk.model([ids, inputs.get("segments", ops.zeros_like(ids))])
        self.model = keras.Model(inputs, self._head(hidden, ids), name=self._layer_name("model"))

    def objective(self, optimizer: keras.Optimizer) -> Objective:
        answer = {self.output: self._answer(self.model.output)}
        return Objective(
            self._loss,
            trains=self.model,
            optimizer=optimizer,
            predict_fn=keras.Model(self.model.input, answer),
            score_fn=self.scores,
        )

    def examples(self, rows: Rows) -> Examples:
        """Returns the model's inputs with what the loss needs."""
        examples = self._tokenized(rows.inputs)
        return dataclasses.replace(examples, columns=examples.columns | self._targets(rows))

    def start_from(self, rows: Rows) -> None:  # noqa: B027  Few kinds need it.
        """Fits the untrained head, and the weights of the labels, to the training rows."""

    def answers(self, inputs: Sequence[Input], predict: Predict, top: int) -> list[list[Cell]]:
        """Returns the cells of `columns` for each input."""
        return [self._cells(output, top) for output in predict(self._tokenized(inputs))]

    @property
    @abc.abstractmethod
    def monitored(self) -> str:
        """The metric that decides which weights are best. More is better."""

    @abc.abstractmethod
    def columns(self, top: int) -> dict[str, object]:
        """Returns the type of each column that `predict` adds, by what follows the task's name."""

    @abc.abstractmethod
    def scores(self, outputs: Arrays) -> dict[str, float]:
        """Takes the "outputs" of `_loss` for a whole set."""

    @abc.abstractmethod
    def _loss(self, batch: Tensors, training: bool) -> dict[str, object]: ...

    def _head(self, hidden: keras.KerasTensor, ids: keras.KerasTensor) -> keras.KerasTensor:
        return self._dense(len(self.labels))(self._pooled(hidden, ids))

    def _answer(self, raw: keras.KerasTensor) -> keras.KerasTensor:
        return ops.softmax(raw)

    def _targets(self, rows: Rows) -> dict[str, object]:
        return {}

    def _cells(self, output: np.ndarray, top: int) -> list[Cell]:
        return [short(output)]

    def _tokenized(self, inputs: Sequence[Input]) -> Examples:
        return batches.tokenized(self.trunk.tokenizer, inputs, self._takes_segments)

    def _call(self, batch: Tensors, training: bool) -> tf.Tensor:
        return self.model({key: batch[key] for key in self.model.input}, training=training)

    def _pooled(self, hidden: keras.KerasTensor, ids: keras.KerasTensor) -> keras.KerasTensor:
        """A pair also gets how the means of its two texts compare, which few rows can teach."""
        whole = self._mean(hidden, ids)
        if not self.task.joins_pair:
            return whole
        # Not every encoder has segment ids, and all end the first text with their closing token.
        closes = ops.cast(ops.equal(ids, self.trunk.tokenizer.frame()[1][0]), "int32")
        is_second, pad = (
            ops.greater(ops.cumsum(closes, axis=1), closes),
            self.trunk.tokenizer.pad_id,
        )
        first, second = (
            keras.layers.UnitNormalization()(
                encoders.mean_over_tokens(hidden, own, self.trunk.config)
            )
            for own in (ops.where(is_second, pad, ids), ops.where(is_second, ids, pad))
        )
        return ops.concatenate([whole, ops.abs(first - second), _PRODUCT_SCALE * first * second], 1)

    def _mean(self, hidden: keras.KerasTensor, ids: keras.KerasTensor) -> keras.KerasTensor:
        return encoders.mean_over_tokens(hidden, ids, self.trunk.config)

    def _dense(self, units: int) -> keras.layers.Dense:
        self._last = keras.layers.Dense(
            units, kernel_initializer="zeros", name=self._layer_name("head")
        )
        return self._last

    def _layer_name(self, role: str) -> str:
        """It has a checksum of the labels, so that no resume or load takes a head for others."""
        checksum = zlib.crc32(ascii([self.name, self.task.kind, *self.labels]).encode())
        return f"task_{re.sub('[^A-Za-z0-9]', '', self.name)}_x{checksum:08x}_{role}"


def balanced(labels: np.ndarray, count: int) -> np.ndarray:
    """Returns a weight for each label, with which all labels that occur weigh the same."""
    counts = np.bincount(labels, minlength=count)
    return (len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)


def short(values: np.ndarray) -> Cell:
    """Returns float32 values as Python's floats, without digits that they do not have."""
    return values.astype(str).astype(np.float64).tolist()
