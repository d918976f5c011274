"""What a method of merging is, and the arithmetic that all of them share."""

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from distdispatch.checks import positive_number
from distdispatch.weights.source import Source
from distdispatch.weights.tensors import Reader, as_array

# Values are widened in chunks that fit the processor's cache, so that no second copy is made.
_CHUNK = 1 << 15


class Term(NamedTuple):
    """One source's value of a tensor."""

    read: Reader
    weight: float
    source: int  # Its place among the sources.

    def values(self) -> np.ndarray:
        return as_array(self.read()).reshape(-1)


class Method(abc.ABC):
    """A formula for `on_conflict`. The functions of `distdispatch.fusing` make them."""

    name: ClassVar[str]
    base: Source | None

    @abc.abstractmethod
    def check(self, sources: Sequence[Source]) -> None:
        """Raises unless the method can take these sources."""

    @abc.abstractmethod
    def combine(self, base: Term | None, terms: Sequence[Term], key: str, dtype: str) -> np.ndarray:
        """Returns the flat result. `key` names the tensor, for random draws."""

    def shares(self, terms: Sequence[Term]) -> list[float]:
        """The weights of a mean, for tensors that the formula is not meant for."""
        return [max(term.weight, 0.0) for term in terms]


def require_no_negative_weight(sources: Sequence[Source]) -> None:
    for source in sources:
        try:
            positive_number("weight", source.weight, zero=True)
        except ValueError as error:
            raise ValueError(f"{error} Only methods with a base take a negative one.") from None


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, size, _CHUNK))


def weighted_sum(terms: Sequence[Term], size: int, dtype: type[np.inexact]) -> np.ndarray:
    """Holds one term in memory at a time."""
    total = np.zeros(size, dtype)
    for term in terms:
        if term.weight:
            values = term.values()
            for chunk in chunks(size):
                total[chunk] += values[chunk].astype(dtype) * term.weight
            del values
    return total
