"""What a recipe hands to the launcher."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from distdispatch.policies import Policy
from distdispatch.step.surgery import Combine
from distdispatch.training.hooks.validation import Validation

if TYPE_CHECKING:
    from distdispatch import Objective, Result
    from distdispatch.data.sources import Data
    from distdispatch.training.hooks.roster import AnyCallback
    from distdispatch.weights.source import Sources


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
        epochs: In place of `steps`, as in `Trainer.train`.
        validation: The Trainer's `validation`.
        init_from: The Trainer's `init_from`.

    Raises:
        ValueError: A field is given that this kind of job does not use, or both steps and epochs.

    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> data = [(np.ones((4, 3), "f"), np.ones((4, 1), "f"))]
    >>> dd.Job({"a": model}, data, train=True, epochs=3).epochs
    3
    """

    registry: "Mapping[str, Callable[..., object] | Objective]"
    data: "Data"
    _: dataclasses.KW_ONLY
    train: bool = False
    steps: int | None = None
    policy: Policy | None = None
    eval_data: "Data | None" = None
    on_result: "Callable[[Result], object] | None" = None
    combine: str = "concat"
    callbacks: Sequence["AnyCallback"] = ()
    on_finish: Callable[[Path | None], Mapping[str, Mapping[str, object]] | None] | None = None
    picks_per_step: int = 1
    combine_gradients: Combine = "sum"
    epochs: float | None = None
    validation: Validation | None = None
    init_from: "Sources | None" = None

    def __post_init__(self) -> None:
        for_training = {
            "eval_data": self.eval_data is not None,
            "callbacks": bool(self.callbacks),
            "picks_per_step": self.picks_per_step != 1,
            "combine_gradients": self.combine_gradients != "sum",
            "epochs": self.epochs is not None,
            "validation": self.validation is not None,
            "init_from": self.init_from is not None,
        }
        unused = {"on_result": self.on_result is not None} if self.train else for_training
        for field, is_given in unused.items():
            if is_given:
                raise ValueError(f"A Job with train={self.train} does not use {field}. Remove one.")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("A Job has either steps or epochs. Remove one.")
