"""Which compiled losses are known to look at one row at a time."""

import functools
import inspect
from typing import TypeVar

import keras

from distdispatch.compat import losses as losses_compat

_Loss = TypeVar("_Loss")
_MARK = "distdispatch_per_row"
# Any other, such as Dice, Tversky, Circle or one that a later Keras adds, gets the whole batch.
# So does CTC, which fails on an empty shard.
_PER_ROW_IN_KERAS = """
    binary_crossentropy binary_focal_crossentropy categorical_crossentropy
    categorical_focal_crossentropy categorical_generalized_cross_entropy categorical_hinge
    cosine_similarity hinge huber kl_divergence log_cosh mean_absolute_error
    mean_absolute_percentage_error mean_squared_error mean_squared_logarithmic_error poisson
    sparse_categorical_crossentropy sparse_categorical_focal_crossentropy squared_hinge
""".split()  # noqa: SIM905


def per_row(loss: _Loss) -> _Loss:
    """Declares that a loss's value for each row depends on that row alone, and returns the loss.

    Each device then computes it on its own shard, and the predictions are not gathered. Give it a
    function or a `keras.Loss` for `compile`, or a model that overrides `compute_loss` with a mean
    over rows.

    Raises:
        TypeError: `loss` cannot be called.

    Example:
        >>> @dd.per_row
        ... def cubed(y_true, y_pred):
        ...     return keras.ops.mean(abs(y_true - y_pred) ** 3, axis=-1)
        >>> keras.Sequential().compile("sgd", cubed)
    """
    if not callable(loss):
        raise TypeError(f"per_row takes a loss function, a keras.Loss or a model; got {loss!r}.")
    if inspect.ismethod(loss):  # A bound method takes no attributes.
        loss = functools.update_wrapper(functools.partial(loss), loss)
    setattr(loss, _MARK, True)
    return loss


def is_declared(model: keras.Model) -> bool:
    return hasattr(model, _MARK) or hasattr(model.compute_loss, _MARK)


def has_per_row_losses(model: keras.Model) -> bool:
    """Whether every loss given to `compile` is per row."""
    return all(map(_is_per_row, losses_compat.given_losses(model)))


def _is_per_row(loss: object) -> bool:
    if isinstance(loss, str) and loss.lower() in ("crossentropy", "ce"):
        return True
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.Loss) and loss.reduction in (None, "none"):
        return False  # Keras sums it for the gradient, and averages it for the report.
    if hasattr(loss, _MARK):
        return True
    if isinstance(loss, keras.Loss):
        wrapped = losses_compat.wrapped_function(loss)
        return wrapped is not None and wrapped[1].get("axis") != 0 and _is_per_row(wrapped[0])
    is_built_in = getattr(loss, "__module__", "").startswith("keras.")
    return is_built_in and getattr(loss, "__name__", "") in _PER_ROW_IN_KERAS
