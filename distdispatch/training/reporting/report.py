"""What a training loop did."""

import dataclasses
from typing import Any, TypeAlias, TypedDict

# {entry: {metric: value}}. A value is a number, or nested lists for a metric such as F1 by class.
Metrics: TypeAlias = dict[str, dict[str, Any]]


class Best(TypedDict):
    """The best validation so far: its step, what is monitored, and the value that it had."""

    step: int
    monitor: str
    value: float


@dataclasses.dataclass(frozen=True)
class Report:
    """The state of a run after a loop.

    Attributes:
        step: The steps done so far.
        counts: Each entry's picks over the whole run.
        metrics: `{entry: {metric: value}}` over the last loop, for the entries that ran in it.
        evaluation: The validation at this step, in the form of `metrics`, if there was one.
        epochs: Each entry's passes over its source, where the source's length is known.
        learning_rates: `{entry: rate}`, or `{entry: {part: rate}}` under a `MultiOptimizer`.
        gradient_norms: The mean norm of each entry's gradient over the last loop.
        cosines: `{entry: {entry: mean cosine}}` between gradients, where `combine` compares them.
        best: The `step`, `monitor` and `value` of the best validation so far.
        seconds: `{entry: {"step": ..., "input": ...}}`: the mean time of a pick over the last loop,
            and apart from it the wait for its batch. A step that traces, or is an entry's first,
            does not count. Reports that differ only in this are equal.
    """

    step: int
    counts: dict[str, int]
    metrics: Metrics
    evaluation: Metrics | None = None
    epochs: dict[str, float] = dataclasses.field(default_factory=dict)
    learning_rates: dict[str, float | dict[str, float]] = dataclasses.field(default_factory=dict)
    gradient_norms: dict[str, float] = dataclasses.field(default_factory=dict)
    cosines: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    best: Best | None = None
    seconds: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict, compare=False)
