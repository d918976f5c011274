"""A loss that `compile` cannot express."""

from collections.abc import Callable
from typing import Any


class Objective:
    """A Trainer entry made of a loss function, the variables it trains, and an optimizer.

    Args:
        loss_fn: Takes a shard of the batch. Returns one loss per example, or a dict with that
            under "loss" and other metrics beside it. No regulariser is added to it.
        trains: A model, or a list of models and variables.
        optimizer: A Keras optimizer.
        uses: Further models, variables and seed generators to checkpoint.
    """

    def __init__(
        self, loss_fn: Callable[[Any], Any], *, trains: Any, optimizer: Any, uses: Any = ()
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the batch; got {loss_fn!r}.")
        self.loss_fn = loss_fn
        self.trains = _as_tuple(trains)
        self.optimizer = optimizer
        self.uses = _as_tuple(uses)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, (list, tuple)):
        return tuple(leaf for part in value for leaf in _as_tuple(part))
    return (value,)
