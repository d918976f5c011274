"""Turns the `callbacks` of each call of `train` into hooks."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

import keras

from distdispatch.training.hooks.base import Hook
from distdispatch.training.hooks.callbacks import Callback, CallbackHook, FunctionHook, StatefulHook
from distdispatch.training.hooks.keras_callbacks import Fit, KerasHook
from distdispatch.training.reporting.report import Report
from distdispatch.training.saving.hook_states import HookStates

if TYPE_CHECKING:
    from distdispatch.training.trainer import Trainer

AnyCallback: TypeAlias = "Callable[[Report], object] | keras.callbacks.Callback"


class Roster:
    """Remembers callbacks from call to call, so that the same object keeps its state."""

    def __init__(
        self, states: HookStates, steps_per_loop: int, make_fit: Callable[[], Fit]
    ) -> None:
        self._states, self._steps_per_loop = states, steps_per_loop
        self._known: dict[str, StatefulHook] = {}
        self._fit = functools.cache(make_fit)

    def hooks_for(self, callbacks: Iterable[AnyCallback], trainer: "Trainer") -> list[Hook]:
        """Returns a hook for each callback.

        Raises:
            TypeError: One is no callback.
            ValueError: A Keras callback cannot work here.
        """
        hooks: list[Hook] = []
        places: Counter[str] = Counter()
        for callback in callbacks:
            kind = type(callback).__name__
            places[kind] += 1
            name = f"{kind} {places[kind]}"
            if isinstance(callback, keras.callbacks.Callback):
                make = functools.partial(KerasHook, fit=self._fit())
                hooks.append(self._hook(make, callback, name))
            elif isinstance(callback, Callback):
                hook = self._hook(CallbackHook, callback, name)
                assert isinstance(hook, CallbackHook)
                hook.attach(trainer, self._steps_per_loop)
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
            self._known[name] = make(callback, name, generation, self._states)
        return self._known[name]
