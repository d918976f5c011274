"""The few numbers that a step hands to the host, as one vector so that they take one read."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.step.metrics import MetricStore, Value

_ROWS, _NORM, _LOSS = range(3)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Outcomes, averaged.

    Attributes:
        metrics: The mean over the examples of each scalar, and the Keras metrics' results.
        gradient_norm: The mean over the steps that had a finite one, if any had.
        metric_state: The Keras metrics' variables, summed over the replicas.
        results_of: Returns the Keras metrics' results for such a state.
    """

    rows: float
    metrics: dict[str, Value]
    gradient_norm: float | None
    metric_state: list[np.ndarray]
    results_of: Callable[[list[np.ndarray]], dict[str, Value]]


def pack(rows: tf.Tensor, scalars: tf.Tensor, norm: tf.Tensor | None = None) -> tf.Tensor:
    """`scalars` is a vector that starts with the loss."""
    return tf.concat([tf.stack([rows, np.nan if norm is None else norm]), scalars], 0)


def width(scalars: Sequence[str]) -> int:
    return _LOSS + len(scalars)


def with_norm(outcome: np.ndarray, norm: float) -> np.ndarray:
    outcome = outcome.copy()
    outcome[_NORM] = norm
    return outcome


def loss_of(outcome: np.ndarray | tf.Tensor) -> tf.Tensor:
    return outcome[_LOSS]


def summarise(
    scalars: Sequence[str], outcomes: Sequence[np.ndarray], store: MetricStore
) -> Summary:
    table = np.array([outcome[: width(scalars)] for outcome in outcomes], np.float64)
    rows, norms = table[:, _ROWS], table[:, _NORM]
    means = rows @ table[:, _LOSS:] / max(rows.sum(), 1)
    norms = norms[np.isfinite(norms)]
    others, state = store.take()
    named = {**dict(zip(scalars, means.tolist(), strict=True)), **others}
    norm = float(norms.mean()) if len(norms) else None
    return Summary(float(rows.sum()), named, norm, state, store.results_of)
