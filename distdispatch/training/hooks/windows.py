"""Means over several spans of steps."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict, TypeVar

import numpy as np

from distdispatch.step.outcome import Summary
from distdispatch.training.reporting.report import Metrics

Amounts: TypeAlias = dict[str, float]  # By entry.
_Value = TypeVar("_Value")


class Means(TypedDict):
    """The parts of a Report that cover some steps. Each is keyed by entry."""

    metrics: Metrics
    gradient_norms: dict[str, float]
    cosines: dict[str, dict[str, float]]
    seconds: dict[str, dict[str, float]]


class Window(TypedDict):
    """Means, the examples and picks behind each entry's, and the time they took.

    The result of a Keras metric such as AUC is no mean, so each entry's `metric_states` are joined.
    """

    means: Means
    rows: Amounts
    picks: Amounts
    timed_picks: Amounts
    metric_states: dict[str, list[np.ndarray]]
    steps: int
    seconds: float


def empty() -> Window:
    means = Means(metrics={}, gradient_norms={}, cosines={}, seconds={})
    return Window(
        means=means, rows={}, picks={}, timed_picks={}, metric_states={}, steps=0, seconds=0.0
    )


def joined(first: Window, second: Window, summaries: Mapping[str, Summary]) -> Window:
    """Returns one window over the steps of both. `summaries` are those of the second."""
    old, new = first["means"], second["means"]
    rows, by_rows = _added(first["rows"], second["rows"])
    picks, by_picks = _added(first["picks"], second["picks"])
    timed_picks, by_timed_picks = _added(first["timed_picks"], second["timed_picks"])
    means = Means(
        metrics=_by_entry(old["metrics"], new["metrics"], by_rows),
        gradient_norms=_by_entry(old["gradient_norms"], new["gradient_norms"], by_picks),
        cosines=_by_entry(old["cosines"], new["cosines"], by_picks),
        seconds=_by_entry(old["seconds"], new["seconds"], by_timed_picks),
    )
    states = first["metric_states"] | second["metric_states"]
    for entry in filter(old["metrics"].__contains__, summaries):
        before, store = first["metric_states"].get(entry), summaries[entry].store
        # The entry may have been compiled again, with other metrics.
        has_same_names = old["metrics"][entry].keys() <= new["metrics"][entry].keys()
        if before is not None and has_same_names and store.fits(before):
            results, states[entry] = store.joined(before, states[entry])
            every = (means["metrics"][entry] | results).items()
            means["metrics"][entry] = {name: value for name, value in every if value is not None}
        else:
            del states[entry]  # Only means can be joined, for the rest of this window.
    return Window(
        means=means,
        rows=rows,
        picks=picks,
        timed_picks=timed_picks,
        metric_states=states,
        steps=first["steps"] + second["steps"],
        seconds=first["seconds"] + second["seconds"],
    )


def _added(old: Amounts, new: Amounts) -> tuple[Amounts, Amounts]:
    """Returns each entry's total, and the share of `new` in it."""
    totals = old | {entry: old.get(entry, 0.0) + amount for entry, amount in new.items()}
    return totals, {entry: amount / totals[entry] for entry, amount in new.items() if amount}


def _by_entry(old: dict[str, _Value], new: dict[str, _Value], shares: Amounts) -> dict[str, _Value]:
    return old | new | {e: _mean(old[e], new[e], shares.get(e, 0.0)) for e in old if e in new}


def _mean(old: Any, new: Any, share_of_new: float) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | new | {k: _mean(old[k], new[k], share_of_new) for k in old if k in new}
    if np.shape(old) != np.shape(new):  # The model was compiled again, with another metric.
        return new
    return (np.multiply(old, 1 - share_of_new) + np.multiply(new, share_of_new)).tolist()
