"""What a recipe hands to the launcher."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distdispatch.options import Combine, Options
from distdispatch.policies import Policy
from distdispatch.training.hooks.validation import Validation

if TYPE_CHECKING:
    from distdispatch.calling.dispatcher import Result
    from distdispatch.data.sources import Data
    from distdispatch.step.objective import Objective
    from distdispatch.training.hooks.callbacks import AnyCallback
    from distdispatch.weights.source import Sources

# The options that arrange a run. All others decide how a step is computed.
RUN_OPTIONS = (
    "seed",
    "steps_per_loop",
    "when_exhausted",
    "directory",
    "checkpoint_every",
    "keep",
    "profile",
)
_FOR_CALLING = {"on_result", "combine"}
_FOR_BOTH = {"registry", "data", "train", "steps", "policy", "on_start", "on_finish"}
_FOR_BOTH |= {"engine", "jit_compile", *RUN_OPTIONS} - {"profile"}


@dataclasses.dataclass(frozen=True)
class Job(Options):
    """Entries, their data, and settings that flags can override.

    It also takes each of the Trainer's plain options by keyword, such as `picks_per_step` and
    `jit_compile`. Only `combine` has another name here: `combine_gradients`.

    Args:
        registry: The entries: a `Registry`, or `{name: target}` for equal weights.
        data: `{name: source}`, or one source that all entries share.
        train: Whether it runs through the Trainer; otherwise through the Dispatcher.
        steps: `None` means 1,000 for training, and otherwise until the data ends.
        policy: From `dd.policies`; `None` picks by weight.
        eval_data: Evaluated after training, on the best weights if the run has any.
        on_result: Called with each `Result` of a job that does not train.
        combine: The Dispatcher's `combine`.
        callbacks: The Trainer's callbacks.
        on_start: Called first, with the step that the run will end at once the flags have
            applied, so that a schedule can follow it. It gets None if only the data ends the run.
        on_finish: Called at the end with the run directory, or None where there is none to write
            to. The models then hold the best weights, if the run has any. What it returns,
            `{name: {metric: value}}`, is added to the evaluation.
        combine_gradients: The Trainer's `combine`.
        epochs: In place of `steps`, as in `Trainer.train`.
        validation: The Trainer's `validation`.
        init_from: The Trainer's `init_from`.

    Raises:
        ValueError: A field is given that this kind of job does not use, an option is out of range,
            or there are both steps and epochs.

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
    on_start: Callable[[int | None], object] | None = None
    on_finish: Callable[[Path | None], Mapping[str, Mapping[str, object]] | None] | None = None
    combine_gradients: Combine = Options.combine
    epochs: float | None = None
    validation: Validation | None = None
    init_from: "Sources | None" = None

    def __post_init__(self) -> None:
        given = [
            field.name
            for field in dataclasses.fields(self)
            if field.name not in _FOR_BOTH and _differs(getattr(self, field.name), field.default)
        ]
        if self.options.when_exhausted == "drop":
            given.append("when_exhausted=drop")
        for name in given:
            if self.train and name in _FOR_CALLING:
                hint = " For gradients, use combine_gradients." if name == "combine" else ""
                raise ValueError(f"A Job with train=True does not use {name}. Remove it.{hint}")
            if not self.train and name not in _FOR_CALLING:
                raise ValueError(f"{name} needs a job that trains, and this Job has train=False.")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("A Job has either steps or epochs. Remove one.")

    @property
    def options(self) -> Options:
        """The Trainer's options, checked."""
        return Options.from_values(vars(self) | {"combine": self.combine_gradients})

    def step_options(self) -> dict[str, Any]:
        """Returns the Trainer's keywords that decide how a step is computed."""
        return {k: value for k, value in vars(self.options).items() if k not in RUN_OPTIONS}


def _differs(value: object, default: object) -> bool:
    """Data may be an array, which `!=` would compare element by element."""
    if default is None:
        return value is not None
    return bool(value) if default == () else value != default
