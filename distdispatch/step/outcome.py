"""The few numbers that a step hands to the host, as one vector so that they take one read."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from distdispatch.step.metrics import Value

_ROWS, _NORM, _LOSS = range(3)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Outcomes, averaged.

    Attributes:
        metrics: The mean over the examples of each scalar, and the Keras metrics' results.
        gradient_norm: The mean over the steps that had a finite one, if any had.
    """

    rows: float
    metrics: dict[str, Value]
    gradient_norm: float | None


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
    scalars: Sequence[str], outcomes: Sequence[np.ndarray], others: Mapping[str, Value]
) -> Summary:
    table = np.array([outcome[: width(scalars)] for outcome in outcomes], np.float64)
    rows, norms = table[:, _ROWS], table[:, _NORM]
    means = rows @ table[:, _LOSS:] / max(rows.sum(), 1)
    norms = norms[np.isfinite(norms)]
    named = {**dict(zip(scalars, means.tolist(), strict=True)), **others}
    return Summary(float(rows.sum()), named, float(norms.mean()) if len(norms) else None)
