"""The settings of a validation. It imports no TensorFlow, so that a Job can hold them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from distdispatch.checks import one_of, whole_number
from distdispatch.training.reporting.report import Metrics

if TYPE_CHECKING:
    from distdispatch.data.sources import Data


@dataclasses.dataclass(frozen=True)
class Validation:
    """When a Trainer validates, on what, and which result counts as the best.

    Args:
        data: What `Trainer.evaluate` takes. It must be readable again and again.
        every: It runs at each multiple of this many steps.
        at_end: Whether it also runs at the step that a call of `train` was to reach.
        monitor: "ENTRY/METRIC", or a function of `{entry: {metric: value}}`. None means the mean
            of the entries' losses.
        mode: Whether "min" or "max" is best. "auto" goes by the metric's name.
        patience: The run stops after this many validations in a row without a new best.

    Raises:
        TypeError: An argument is of the wrong kind, or `data` can be read only once.
        ValueError: An argument is out of range, or `monitor` is a function and `mode` is "auto".

    >>> held_out = {"a": [(np.ones((4, 3)), np.ones((4, 1)))]}
    >>> dd.Validation(held_out, every=500, monitor="a/accuracy", patience=3).every
    500
    """

    data: "Data"
    _: dataclasses.KW_ONLY
    every: int
    at_end: bool = False
    monitor: str | Callable[[Metrics], float] | None = None
    mode: str = "auto"
    patience: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", whole_number("every", self.every, least=1))
        one_of("mode", self.mode, ("auto", "min", "max"))
        if self.patience is not None:
            object.__setattr__(self, "patience", whole_number("patience", self.patience))
        if callable(self.monitor) and self.mode == "auto":
            raise ValueError('A function as the monitor needs mode="min" or mode="max".')
        if not (self.monitor is None or isinstance(self.monitor, str) or callable(self.monitor)):
            raise TypeError(
                f'monitor is "ENTRY/METRIC" or a function of the evaluation; got {self.monitor!r}.'
            )
        sources = self.data.values() if isinstance(self.data, Mapping) else [self.data]
        if any(isinstance(source, Iterator) for source in sources):
            raise TypeError(
                "The validation data is an iterator, which can be read only once. Pass a dataset, "
                "a list or another source that can be read again."
            )
