"""Turns the `callbacks` of each call of `train` into hooks."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable

import keras

from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.callbacks import (
    AnyCallback,
    Callback,
    CallbackHook,
    FunctionHook,
    SavedCallback,
    StatefulHook,
    TrainerView,
)
from distdispatch.training.hooks.csv_log import CsvHook
from distdispatch.training.hooks.keras_callbacks import Fit, KerasHook


class CallbackAdapters:
    """Remembers callbacks from call to call, so that the same object keeps its state.

    A hook writes its callback's state here after each call that returned. The state of a callback
    that is absent is passed on to the next checkpoint.
    """

    def __init__(self, trainer: TrainerView, steps_per_loop: int, fit: Fit) -> None:
        self._trainer, self._steps_per_loop, self._fit = trainer, steps_per_loop, fit
        self._known: dict[str, StatefulHook] = {}
        self._saved: dict[str, SavedCallback] = {}

    def get_state(self) -> dict[str, SavedCallback]:
        return self._saved

    def set_state(self, state: dict[str, SavedCallback]) -> None:
        self._saved = state

    def hooks_for(self, callbacks: Iterable[AnyCallback]) -> list[Hook]:
        """Returns a hook for each callback.

        Raises:
            TypeError: One is no callback.
            ValueError: A Keras callback cannot work here.
        """
        hooks: list[Hook] = []
        numbers: Counter[str] = Counter()
        for callback in callbacks:
            kind = type(callback).__name__
            numbers[kind] += 1
            name = f"{kind} {numbers[kind]}"
            if isinstance(callback, keras.callbacks.Callback):
                adapter = CsvHook if isinstance(callback, keras.callbacks.CSVLogger) else KerasHook
                hooks.append(self._hook(functools.partial(adapter, fit=self._fit), callback, name))
            elif isinstance(callback, Callback):
                hook = self._hook(CallbackHook, callback, name)
                assert isinstance(hook, CallbackHook)
                hook.attach(self._trainer, self._steps_per_loop)
                hooks.append(hook)
            elif callable(callback):
                hooks.append(FunctionHook(callback))
            else:
                raise TypeError(
                    "A callback is a function of the Report, a dd.Callback or a Keras callback; "
                    f"got {callback!r}."
                )
        return hooks

    def _hook(self, make: Callable[..., StatefulHook], callback: object, name: str) -> StatefulHook:
        before = self._known.get(name)
        if before is None or before.callback is not callback:
            generation = 0 if before is None else before.generation + 1
            saved = self._saved.setdefault(name, SavedCallback(generation=0))
            self._known[name] = make(callback, name, generation, saved)
        return self._known[name]
