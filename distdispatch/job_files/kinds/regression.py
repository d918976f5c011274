"""A number for a text or a pair."""

import keras
import numpy as np
import tensorflow as tf

from distdispatch.job_files import scores
from distdispatch.job_files.kinds.base import Arrays, Kind, Tensors
from distdispatch.job_files.reading import Rows


class Regression(Kind):
    """The head works in standard deviations, so that the labels' unit does not affect training."""

    monitored = "pearson"
    output = "value"

    def start_from(self, rows: Rows) -> None:
        self._unit.kernel.assign([[np.std(rows.targets) or 1.0]])
        self._unit.bias.assign([np.mean(rows.targets)])

    def columns(self, top: int) -> dict[str, object]:
        return {"": float}

    def scores(self, outputs: Arrays) -> dict[str, float]:
        actual, predicted = (outputs[key].astype(np.float64) for key in ("label", "predicted"))
        return {
            "pearson": scores.pearson(actual, predicted),
            "spearman": scores.spearman(actual, predicted),
            "mse": float(np.mean((actual - predicted) ** 2)),
        }

    def _head(self, hidden: keras.KerasTensor, ids: keras.KerasTensor) -> keras.KerasTensor:
        self._unit = keras.layers.Dense(1, trainable=False, name=self._layer_name("unit"))
        return self._unit(self._dense(1)(self._pooled(hidden, ids)))[:, 0]

    def _mean(self, hidden: keras.KerasTensor, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.UnitNormalization()(super()._mean(hidden, ids))

    def _targets(self, rows: Rows) -> dict[str, object]:
        return {"label": np.array(rows.targets, np.float32)}

    def _loss(self, batch: Tensors, training: bool) -> dict[str, object]:
        predicted, labels = self._call(batch, training), batch["label"]
        losses = tf.square((predicted - labels) / self._unit.kernel[0, 0])
        return {"loss": losses, "outputs": {"label": labels, "predicted": predicted}}

    def _answer(self, raw: keras.KerasTensor) -> keras.KerasTensor:
        return raw
