"""The few numbers that a pick hands to the host, as one vector so that they take one read."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from distdispatch.step.metrics import MetricStore, State, Value

_ROWS, _NORM, _LOSS = range(3)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Outcomes, averaged.

    Attributes:
        metrics: The mean over the examples of each scalar, and the Keras metrics' results.
        gradient_norm: The mean over the steps that had a finite one, if any had.
        metric_state: The Keras metrics' variables.
        store: Knows those metrics.
    """

    rows: float
    metrics: dict[str, Value]
    gradient_norm: float | None
    metric_state: State
    store: MetricStore


def pack(rows: tf.Tensor, scalars: tf.Tensor, squares: Sequence[tf.Tensor]) -> tf.Tensor:
    """`scalars` is a vector that starts with the loss. `squares` add up to the squared norm."""
    norm = tf.cast(tf.sqrt(tf.add_n(list(squares))), tf.float32) if squares else np.nan
    return tf.concat([tf.stack([tf.cast(rows, tf.float32), norm]), scalars], 0)


def width(scalars: Sequence[str]) -> int:
    return _LOSS + len(scalars)


def loss_of(outcome: np.ndarray | tf.Tensor) -> tf.Tensor:
    return outcome[_LOSS]


def summarise(
    scalars: Sequence[str], outcomes: Sequence[np.ndarray], metrics: MetricStore
) -> Summary:
    """Takes the metrics' results, which starts them afresh."""
    table = np.array([outcome[: width(scalars)] for outcome in outcomes], np.float64)
    rows, norms = table[:, _ROWS], table[:, _NORM]
    means = rows @ table[:, _LOSS:] / max(rows.sum(), 1)
    norms = norms[np.isfinite(norms)]
    results, state = metrics.take()
    named = {**dict(zip(scalars, means.tolist(), strict=True)), **results}
    norm = float(norms.mean()) if len(norms) else None
    return Summary(float(rows.sum()), named, norm, state, metrics)
