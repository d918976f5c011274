"""What a training loop did."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Report:
    """The state of a run after a loop.

    Attributes:
        step: The steps done so far.
        counts: Each entry's steps over the whole run.
        metrics: `{entry: {metric: value}}` over the last loop, for the entries that ran in it.
    """

    step: int
    counts: dict[str, int]
    metrics: dict[str, dict[str, Any]]
