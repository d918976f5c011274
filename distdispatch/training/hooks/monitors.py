"""Reads one number out of an evaluation, and knows which way is better."""

import numbers
import re
import statistics

from distdispatch.text import listing
from distdispatch.training.reporting.report import Metrics

_FALLING = re.compile(
    r"loss|err|entropy|hinge|divergence|perplexity|poisson|log_?cosh|false_"
    r"|(^|_)(mae|mape|mse|msle|rmse|kld|nll)($|_)"
)
_RISING = re.compile(
    r"accuracy|precision|recall|sensitivity|specificity|similarity|correlation|true_|io_u"
    r"|(^|_)(acc|auc|f1|fbeta|iou|r2)($|_)"
)


def flattened(metrics: Metrics, prefix: str = "") -> dict[str, object]:
    """Returns `{"ENTRY/METRIC": value}`, with the entries' mean loss under "loss"."""
    flat = {
        f"{prefix}{entry}/{metric}": value
        for entry, values in metrics.items()
        for metric, value in values.items()
    }
    if losses := [values["loss"] for values in metrics.values() if "loss" in values]:
        flat[f"{prefix}loss"] = statistics.fmean(losses)
    return flat


def value_of(monitor: str, values: dict[str, object]) -> float:
    """Returns the monitored number.

    Raises:
        ValueError: There is no such value, or it is not one number.
    """
    if monitor not in values:
        raise ValueError(f"monitor={monitor!r} names nothing. Choose from {listing(values, 40)}.")
    if not isinstance(value := values[monitor], numbers.Real):
        raise ValueError(
            f"monitor={monitor!r} has several values. Monitor a metric that has one, or give "
            "dd.Validation a function of the evaluation."
        )
    return float(value)


def direction(monitor: str) -> str:
    """Returns "min" or "max", by the metric's name.

    Raises:
        ValueError: The name does not tell.
    """
    metric = monitor.rpartition("/")[2].lower()
    if _FALLING.search(metric):
        return "min"
    if _RISING.search(metric):
        return "max"
    raise ValueError(
        f'The name {monitor!r} does not tell whether more is better. Pass mode="min" or "max".'
    )
