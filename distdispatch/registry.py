"""Names, targets and weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, overload

from distdispatch.text import suggestion

_Target = TypeVar("_Target")


class Registry(Mapping[str, Any]):
    """An ordered mapping of names to the functions, models or objectives to pick from."""

    def __init__(self) -> None:
        self._targets: dict[str, Any] = {}
        self._weights: dict[str, float] = {}

    def add(self, name: str, target: Any, *, weight: float = 1.0) -> None:
        """Registers `target` under `name`.

        Args:
            name: The entry's name, which no other entry may have.
            target: A function, a Keras model or layer, or an `Objective`.
            weight: How often it is picked beside the others. 0 means never.
        """
        checked = _checked_weight(name, weight)
        if name in self._targets:
            raise ValueError(f"Entry {name!r} is already registered. Give each its own name.")
        if not callable(target) and not callable(getattr(target, "loss_fn", None)):
            raise TypeError(
                f"Entry {name!r} is a {type(target).__name__}, which is not callable. Register "
                "a function, a Keras model or layer, or a dd.Objective."
            )
        self._targets[name] = target
        self._weights[name] = checked

    @overload
    def register(
        self, target: _Target, *, name: str | None = ..., weight: float = ...
    ) -> _Target: ...

    @overload
    def register(
        self, *, name: str | None = ..., weight: float = ...
    ) -> Callable[[_Target], _Target]: ...

    def register(self, target: Any = None, *, name: str | None = None, weight: float = 1.0) -> Any:
        """A decorator that registers a function, and returns it unchanged.

        Args:
            target: The function. Leave it out to get a decorator with these settings.
            name: The entry's name; `None` takes the function's own.
            weight: As for `add`.
        """
        if target is None:
            return lambda found: self.register(found, name=name, weight=weight)
        if isinstance(target, str):
            raise TypeError(f"Pass the name by keyword: @registry.register(name={target!r}).")
        if name is None:
            name = getattr(target, "__name__", None) or getattr(target, "name", None)
        if name is None:
            raise ValueError(f"{target!r} has no name of its own. Pass name=.")
        self.add(name, target, weight=weight)
        return target

    @property
    def weights(self) -> dict[str, float]:
        """A copy of `{name: weight}`."""
        return dict(self._weights)

    def __getitem__(self, name: str) -> Any:
        if name not in self._targets:
            raise KeyError(f"There is no entry {name!r}. {suggestion(str(name), self)}")
        return self._targets[name]

    def __contains__(self, name: object) -> bool:
        return name in self._targets

    def __iter__(self) -> Iterator[str]:
        return iter(self._targets)

    def __len__(self) -> int:
        return len(self._targets)

    def __repr__(self) -> str:
        return f"Registry({self._weights})"


def as_registry(entries: Mapping[str, Any]) -> Registry:
    """Returns a copy of a registry, or of `{name: target}` with equal weights."""
    if not isinstance(entries, Mapping):
        raise TypeError(
            f"Expected a dd.Registry or a {{name: target}} dict; got a {type(entries).__name__}."
        )
    weights = entries.weights if isinstance(entries, Registry) else dict.fromkeys(entries, 1.0)
    copy = Registry()
    for name, weight in as_weights(weights).items():
        copy.add(name, entries[name], weight=weight)
    return copy


def as_weights(weights: Mapping[str, Any]) -> dict[str, float]:
    """Returns the checked `{name: weight}` of a registry, or of a dict of numbers or targets."""
    if isinstance(weights, Registry):
        weights = weights.weights
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"Expected a dd.Registry or a {{name: weight}} dict; got a {type(weights).__name__}."
        )
    if not weights:
        raise ValueError("The registry is empty. Add an entry with registry.add(name, target).")
    if all(callable(value) or hasattr(value, "loss_fn") for value in weights.values()):
        weights = dict.fromkeys(weights, 1.0)
    checked = {name: _checked_weight(name, weight) for name, weight in weights.items()}
    if not any(checked.values()):
        raise ValueError("Every entry has weight 0. Give at least one a positive weight.")
    return checked


def _checked_weight(name: object, weight: Any) -> float:
    if not isinstance(name, str):
        raise TypeError(f"An entry's name must be a string; got {name!r}.")
    if not name:
        raise ValueError("An entry's name is empty. Give it a name.")
    rule = f"Entry {name!r} has weight {weight!r}. Use a finite number, 0 or more."
    if isinstance(weight, (str, bytes)):
        raise TypeError(rule)
    try:
        value = float(weight)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(rule) from None
    if not math.isfinite(value) or value < 0:
        raise ValueError(rule)
    return value
