"""Checks on the numbers and choices that users pass."""

import math
import numbers
from collections.abc import Sequence
from typing import SupportsFloat

from distdispatch.text import suggestion


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    """Returns `value`, or raises and offers the nearest of `choices`."""
    if value not in choices:
        raise ValueError(f"There is no {name}={value!r}. {suggestion(str(value), choices)}")
    return value


def whole_number(name: str, value: object, least: int = 0) -> int:
    """Returns `value` as an int, or raises unless it is a whole number of at least `least`."""
    rule = f"{name} must be a whole number, {least} or more; got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(rule)
    whole = isinstance(value, numbers.Integral) or float(value).is_integer()
    if not whole or value < least:
        raise ValueError(rule)
    return int(value) if isinstance(value, numbers.Integral) else int(float(value))


def positive_number(name: str, value: object, *, zero: bool = False, inf: bool = False) -> float:
    """Returns `value` as a float, or raises. `zero` and `inf` allow those values too."""
    kind = "a number" if inf else "a finite number"
    rule = f"{name} must be {kind}{', 0 or more' if zero else ' above 0'}; got {value!r}."
    if isinstance(value, (bool, str)) or not isinstance(value, SupportsFloat):
        raise TypeError(rule)
    number = float(value)
    if not (number > 0 or (zero and number == 0)) or (math.isinf(number) and not inf):
        raise ValueError(rule)
    return number


def checked_seed(seed: object) -> int:
    """Returns `seed` as an int that Philox takes as a key."""
    value = whole_number("seed", seed)
    if value >= 2**64:
        raise ValueError(f"seed must be below 2**64; got {value}.")
    return value
