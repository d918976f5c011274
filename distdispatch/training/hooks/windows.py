"""Means over several spans of steps."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from distdispatch.training.reporting.report import Metrics


class Means(TypedDict):
    """The parts of a Report that cover some steps. Each is keyed by entry."""

    metrics: Metrics
    gradient_norms: dict[str, float]
    cosines: dict[str, dict[str, float]]


class Window(TypedDict):
    """Means, how much stands behind each entry's, and the time that the steps took. It is JSON."""

    means: Means
    weights: dict[str, float]
    steps: int
    seconds: float


def empty() -> Window:
    means = Means(metrics={}, gradient_norms={}, cosines={})
    return Window(means=means, weights={}, steps=0, seconds=0.0)


def joined(first: Window, second: Window) -> Window:
    """Returns one window over the steps of both."""
    weights = dict(first["weights"])
    shares = {}
    for entry, weight in second["weights"].items():
        weights[entry] = weights.get(entry, 0) + weight
        shares[entry] = weight / weights[entry] if weights[entry] else 0.0

    def by_entry(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
        means = {**old, **new}
        return means | {e: _mean(old[e], new[e], shares.get(e, 0.0)) for e in old if e in new}

    old, new = first["means"], second["means"]
    means = Means(
        metrics=by_entry(old["metrics"], new["metrics"]),
        gradient_norms=by_entry(old["gradient_norms"], new["gradient_norms"]),
        cosines=by_entry(old["cosines"], new["cosines"]),
    )
    steps, seconds = first["steps"] + second["steps"], first["seconds"] + second["seconds"]
    return Window(means=means, weights=weights, steps=steps, seconds=seconds)


def _mean(old: Any, new: Any, share_of_new: float) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | new | {k: _mean(old[k], new[k], share_of_new) for k in old if k in new}
    if np.shape(old) != np.shape(new):  # The model was compiled again, with another metric.
        return new
    return (np.multiply(old, 1 - share_of_new) + np.multiply(new, share_of_new)).tolist()
