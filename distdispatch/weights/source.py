"""A weights file, with the options that say what to take from it."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import SupportsFloat, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from distdispatch.checks import one_of, positive_number

PathLike: TypeAlias = str | os.PathLike[str]
Transform: TypeAlias = Callable[[str, np.ndarray], ArrayLike]
LAYOUTS = ("torch", "keras")


@dataclasses.dataclass(frozen=True)
class Source:
    """A weights file, and what to take from it.

    The options apply in this order: `layout`'s names, `include`, `exclude`, `rename`, `prefix`,
    `transform`, and in `load_into` `layout`'s shapes.

    >>> np.savez("linear.npz", **{"fc.weight": np.ones((2, 3), "f"), "fc.bias": np.ones(2, "f")})
    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")])
    >>> source = dd.Source("linear.npz", layout="torch", rename={"fc": "head"})
    >>> list(dd.load_into(model, source).origin)
    ['head/kernel', 'head/bias']

    Args:
        path: Anything that `open_weights` takes, such as the folder of a PEFT adapter.
        include: Glob patterns on stored names or layer names; by default, every tensor.
        exclude: Patterns of tensors to leave out.
        rename: A dict from a name, or its leading parts, to a new one; or a function from a whole
            name to a new one.
        prefix: Put in front of every name, such as "teacher/".
        weight: This source's weight in a mean or a method of `fusing`.
        optimizer_state: Whether to take optimizer state too.
        transform: Called once for each tensor with its new name and its array. Returns the array
            to use, which may have another shape or dtype.
        layout: "torch" for PyTorch's names and axes. "keras" says that a file which looks like
            PyTorch's needs no conversion.
        lora_scale: Alpha over rank of the file's LoRA adapters. It is needed to fold them in where
            the file does not record it, and otherwise replaces what is recorded.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: The layout is unknown, or a number is not finite.
    """

    path: PathLike
    _: dataclasses.KW_ONLY
    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    rename: Mapping[str, str] | Callable[[str], str] | None = None
    prefix: str = ""
    weight: float = 1.0
    optimizer_state: bool = False
    transform: Transform | None = None
    layout: str | None = None
    lora_scale: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, (str, os.PathLike)):
            raise TypeError(f"A source is a path or a Source; got {type(self.path).__name__}.")
        texts = [*patterns(self.include), *patterns(self.exclude), self.prefix]
        if isinstance(self.rename, Mapping):
            texts += [*self.rename.keys(), *self.rename.values()]
        elif self.rename is not None and not callable(self.rename):
            raise TypeError(
                f"rename maps old names to new ones, as a dict or a function; got {self.rename!r}."
            )
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(f"Patterns, renames and the prefix are strings; got {text!r}.")
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"transform is a function of name and array; got {self.transform!r}.")
        if self.layout is not None:
            one_of("layout", self.layout, LAYOUTS)
        if self.lora_scale is not None:
            positive_number("lora_scale", self.lora_scale, zero=True)
        finite_number("weight", self.weight)


Sources: TypeAlias = PathLike | Source | Sequence[PathLike | Source]


def as_source(source: PathLike | Source) -> Source:
    return source if isinstance(source, Source) else Source(source)


def listed(sources: Sources) -> list[PathLike | Source]:
    given = [sources] if isinstance(sources, (str, os.PathLike, Source)) else list(sources)
    if not given:
        raise ValueError("There are no sources. Give at least one path.")
    return given


def as_sources(sources: Sources) -> list[Source]:
    return [as_source(source) for source in listed(sources)]


def patterns(given: str | Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given or ()


def finite_number(name: str, value: object) -> float:
    """Returns `value` as a float of either sign, or raises."""
    rule = f"{name} must be a finite number; got {value!r}."
    if isinstance(value, (bool, str)) or not isinstance(value, SupportsFloat):
        raise TypeError(rule)
    if not math.isfinite(value):
        raise ValueError(rule)
    return float(value)
