"""One label for a text or a pair."""

import numpy as np
import tensorflow as tf

from distdispatch.job_files import scores
from distdispatch.job_files.kinds.base import Arrays, Kind, Tensors, balanced, short
from distdispatch.job_files.reading import Rows
from distdispatch.tables.table import Cell


class Classification(Kind):
    monitored = "accuracy"
    _weights: np.ndarray | None = None

    def start_from(self, rows: Rows) -> None:
        if self.task.class_weight:
            self._weights = balanced(np.array(rows.targets), len(self.labels))

    def columns(self, top: int) -> dict[str, object]:
        ranks = ["", *(f"_{rank}" for rank in range(2, min(top, len(self.labels)) + 1))]
        return {
            f"{rank}{end}": kind for rank in ranks for end, kind in [("", str), ("_score", float)]
        }

    def scores(self, outputs: Arrays) -> dict[str, float]:
        actual, predicted = outputs["label"], outputs["predicted"]
        accuracy = float(np.mean(actual == predicted))
        return {"accuracy": accuracy, "macro_f1": scores.macro_f1(actual, predicted)}

    def _targets(self, rows: Rows) -> dict[str, object]:
        return {"label": np.array(rows.targets, np.int64)}

    def _loss(self, batch: Tensors, training: bool) -> dict[str, object]:
        logits, labels = self._call(batch, training), batch["label"]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        if training and self._weights is not None:
            losses *= tf.gather(self._weights, labels)
        outputs = {"label": labels, "predicted": tf.argmax(logits, -1)}
        return {"loss": losses, "outputs": outputs}

    def _cells(self, output: np.ndarray, top: int) -> list[Cell]:
        best = np.argsort(-output, kind="stable")[:top]
        return [cell for label in best for cell in (self.labels[label], short(output[label]))]
