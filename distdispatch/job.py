"""What a recipe hands to the launcher."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from distdispatch.policies import Policy
from distdispatch.training.step.surgery import Combine


@dataclasses.dataclass(frozen=True)
class Job:
    """Entries, their data, and settings that flags can override.

    Attributes:
        train: Whether it runs through the Trainer; otherwise through the Dispatcher.
        steps: `None` means 1,000 for training, and otherwise until the data ends.
        eval_data: Evaluated after training.
        on_result: Called with each `Result` of a job that does not train.
        combine: The Dispatcher's `combine`.
        callbacks: The Trainer's callbacks.
        on_finish: Called at the end with the run directory, or None where there is none to write
            to. What it returns, `{name: {metric: value}}`, is added to the evaluation.
        picks_per_step: The Trainer's `picks_per_step`.
        combine_gradients: The Trainer's `combine`.
    """

    registry: Mapping[str, Any]
    data: Any
    _: dataclasses.KW_ONLY
    train: bool = False
    steps: int | None = None
    policy: Policy | None = None
    eval_data: Any = None
    on_result: Callable[[Any], Any] | None = None
    combine: str = "concat"
    callbacks: Sequence[Callable[[Any], Any]] = ()
    on_finish: Callable[[Path | None], Mapping[str, Mapping[str, Any]] | None] | None = None
    picks_per_step: int = 1
    combine_gradients: Combine = "sum"

    def __post_init__(self) -> None:
        for_training = {"eval_data": self.eval_data, "callbacks": self.callbacks or None}
        for_training["picks_per_step"] = None if self.picks_per_step == 1 else True
        for_training["combine_gradients"] = None if self.combine_gradients == "sum" else True
        unused = {"on_result": self.on_result} if self.train else for_training
        for field, value in unused.items():
            if value is not None:
                raise ValueError(f"A Job with train={self.train} does not use {field}. Remove one.")
