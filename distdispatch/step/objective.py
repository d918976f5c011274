"""A loss that `compile` cannot express."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

Holder: TypeAlias = (
    "keras.Layer | keras.Variable | keras.random.SeedGenerator | tf.Module | tf.Variable"
)


class Objective:
    """A Trainer entry made of a loss function, the variables it trains, and an optimizer.

    Args:
        loss_fn: Takes a batch, as on one device. Returns one loss per example or their mean, or a
            dict with that under "loss" and other metrics beside it. No regulariser is added to
            it. A parameter named `training` gets True in `train` and False in `evaluate`.
        trains: A model, or a list of models and variables.
        optimizer: A Keras optimizer.
        uses: Further models, variables and seed generators to checkpoint.
        predict_fn: Takes a batch, and returns what `Trainer.predict` gives for it.
        score_fn: For metrics over a whole set. `loss_fn` then also returns tensors with a row for
            each example under "outputs". An evaluation joins those of all its batches as NumPy
            arrays, and reports the `{metric: value}` that `score_fn` gives for them.

    Raises:
        TypeError: `loss_fn` cannot be called.

    Example:
        >>> scale = tf.Variable(0.0)
        >>> fit = dd.Objective(
        ...     lambda x: (scale - x) ** 2, trains=scale, optimizer=keras.optimizers.SGD(0.5)
        ... )
        >>> _ = dd.Trainer({"fit": fit}, [np.float32([1, 3])]).train(1)
        >>> float(scale)
        2.0
    """

    def __init__(
        self,
        loss_fn: Callable[..., object],
        *,
        trains: "Holder | Sequence[Holder]",
        optimizer: "keras.Optimizer",
        uses: "Holder | Sequence[Holder]" = (),
        predict_fn: Callable[..., object] | None = None,
        score_fn: Callable[[Any], Mapping[str, float]] | None = None,
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the batch; got {loss_fn!r}.")
        self.loss_fn, self.predict_fn, self.score_fn = loss_fn, predict_fn, score_fn
        self.trains = _as_tuple(trains)
        self.optimizer = optimizer
        self.uses = _as_tuple(uses)


def _as_tuple(value: "Holder | Sequence[Holder]") -> "tuple[Holder, ...]":
    if isinstance(value, (list, tuple)):
        return tuple(leaf for part in value for leaf in _as_tuple(part))
    return (value,)
