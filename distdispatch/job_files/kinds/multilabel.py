"""Any number of labels for a text."""

import keras
import numpy as np
import tensorflow as tf

from distdispatch.job_files import scores
from distdispatch.job_files.batches import NO_LABEL, Ragged
from distdispatch.job_files.kinds.base import Arrays, Kind, Tensors
from distdispatch.job_files.reading import Rows
from distdispatch.tables.table import Cell


class Multilabel(Kind):
    monitored = "micro_f1"
    _positive_weights: np.ndarray | float = 1.0

    def start_from(self, rows: Rows) -> None:
        """Each label starts at its share of the rows, so that the first steps need not learn it."""
        counts = np.bincount(self._labels_of(rows).values, minlength=len(self.labels))
        odds = ((counts + 1) / (len(rows.targets) - counts + 1)).astype(np.float32)
        if self.task.class_weight:
            self._positive_weights = 1 / odds
        else:
            self._last.bias.assign(np.log(odds))

    def columns(self, top: int) -> dict[str, object]:
        return {"": list[str]}

    def scores(self, outputs: Arrays) -> dict[str, float]:
        actual, predicted = outputs["label"], outputs["predicted"]
        counts = [chosen.sum(0) for chosen in (actual & predicted, predicted, actual)]
        micro = scores.f1(*(int(some.sum()) for some in counts))
        return {"micro_f1": micro, "macro_f1": scores.f1(*counts)}

    def _labels_of(self, rows: Rows) -> Ragged:
        return Ragged.of([sorted(set(some)) for some in rows.targets], NO_LABEL)

    def _targets(self, rows: Rows) -> dict[str, object]:
        return {"label": self._labels_of(rows)}

    def _loss(self, batch: Tensors, training: bool) -> dict[str, object]:
        logits = self._call(batch, training)
        labels = tf.reduce_max(tf.one_hot(batch["label"], len(self.labels)), 1)
        weights = self._positive_weights if training else 1.0
        losses = tf.nn.weighted_cross_entropy_with_logits(labels, logits, weights)
        outputs = {"label": labels > 0, "predicted": logits > 0}
        return {"loss": tf.reduce_sum(losses, 1), "outputs": outputs}

    def _answer(self, raw: keras.KerasTensor) -> keras.KerasTensor:
        return keras.ops.sigmoid(raw)

    def _cells(self, output: np.ndarray, top: int) -> list[Cell]:
        return [[self.labels[label] for label in np.flatnonzero(output > 0.5).tolist()]]
