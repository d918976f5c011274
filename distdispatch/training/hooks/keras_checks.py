"""Refuses the Keras callbacks that could not do their work."""

import keras
from keras import callbacks

from distdispatch.text import listing
from distdispatch.training.hooks.keras_model import Entries

_DIRECTORY_SAVES = "A Trainer with a directory saves and resumes by itself."
_REFUSED = {
    "BackupAndRestore": _DIRECTORY_SAVES,
    "OrbaxCheckpoint": _DIRECTORY_SAVES,
    "ProgbarLogger": "Pass progress=True to train.",
    "SwapEMAWeights": "Under use_ema, a Trainer validates with the averages by itself.",
    "TensorBoard": "A Trainer with a directory writes TensorBoard's files there.",
}
_FOR_STEPS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_FOR_VALIDATION = ("on_test_begin", "on_test_end", "on_test_batch_begin", "on_test_batch_end")


def monitor_of(callback: callbacks.Callback) -> str | None:
    """Returns the name of the value that one of Keras's own callbacks acts on."""
    if isinstance(callback, callbacks.ModelCheckpoint):
        return callback.monitor if callback.save_best_only else None
    is_monitor = isinstance(callback, (callbacks.EarlyStopping, callbacks.ReduceLROnPlateau))
    return callback.monitor if is_monitor else None


def check(
    callback: callbacks.Callback,
    model: keras.Model,
    optimizers: list[keras.Optimizer],
    has_validation: bool,
) -> None:
    """Checks a callback before the first step.

    Raises:
        ValueError: The callback cannot work with a Trainer, or with this one.
    """
    name = type(callback).__name__
    for kind in type(callback).__mro__:
        if kind.__name__ in _REFUSED and kind.__module__.startswith("keras."):
            raise ValueError(f"{name} cannot work with a Trainer. {_REFUSED[kind.__name__]}")
    monitor = monitor_of(callback)
    if monitor and monitor.startswith("val_") and not has_validation:
        raise ValueError(
            f"{name} monitors {monitor!r}, and the Trainer does not validate. Give it "
            "validation=dd.Validation(data, every=...)."
        )
    if isinstance(callback, callbacks.ModelCheckpoint):
        if callback.save_freq != "epoch":
            raise ValueError(
                f"{name} cannot count batches here, as a step does not call back. Leave save_freq "
                "out, or use the Trainer's checkpoint_every."
            )
        if isinstance(model, Entries) and not callback.save_weights_only:
            model.joined()
    sets_rates = (callbacks.ReduceLROnPlateau, callbacks.LearningRateScheduler)
    if isinstance(callback, sets_rates) and not all(
        isinstance(optimizer.learning_rate, keras.Variable) for optimizer in optimizers
    ):
        raise ValueError(
            f"{name} sets learning rates, and an optimizer here follows a schedule. Give the "
            "optimizer a number as its rate, or leave the callback out."
        )
    never_called = (*_FOR_STEPS, *(_FOR_VALIDATION if has_validation else ()))
    if unused := [method for method in never_called if _is_users_own(callback, method)]:
        raise ValueError(
            f"{listing(unused)} of {name} would never run: a Trainer calls only the methods for "
            "training and for epochs. Move that work into a dd.Callback with every=1, which is "
            "called after each step, or into on_epoch_end, which follows each validation."
        )


def _is_users_own(callback: callbacks.Callback, method: str) -> bool:
    """Keras's own are fine: a NaN stops any Trainer, and `save_freq` has been checked."""
    if method in vars(callback):
        return True
    return not getattr(type(callback), method).__module__.startswith("keras.")
