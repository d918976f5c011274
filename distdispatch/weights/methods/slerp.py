"""Spherical interpolation between two sources."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from distdispatch.weights.methods.base import Method, Term, chunks
from distdispatch.weights.source import Source

_PARALLEL = 0.9995
_LEAST_NORM = 1e-8


@dataclasses.dataclass(frozen=True)
class Slerp(Method):
    name = "slerp"
    base = None
    t: float

    def check(self, sources: Sequence[Source]) -> None:
        if len(sources) != 2:
            raise ValueError(f"slerp goes between exactly two sources; got {len(sources)}.")
        if sources[0].weight != sources[1].weight or sources[0].weight <= 0:
            raise ValueError("slerp takes no weight for its sources: t says how far to go.")

    def shares(self, terms: Sequence[Term]) -> list[float]:
        return [1 - self.t, self.t]

    def combine(self, base: Term | None, terms: Sequence[Term], key: str, dtype: str) -> np.ndarray:
        first, second = (term.values() for term in terms)
        if self.t in (0, 1):
            return (second if self.t else first).astype(dtype)
        shares = self.shares(terms)
        if abs(cosine := _cosine(first, second)) <= _PARALLEL:
            angle = math.acos(cosine)
            shares = [math.sin(share * angle) / math.sin(angle) for share in shares]
        result = np.empty(first.size, dtype)
        for chunk in chunks(first.size):
            result[chunk] = shares[0] * _wide(first[chunk]) + shares[1] * _wide(second[chunk])
        return result


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    """0 if either is all zeros, as in mergekit, and NaN if either is not finite."""
    products = np.zeros(3)
    with np.errstate(invalid="ignore"):
        for chunk in chunks(first.size):
            one, other = _wide(first[chunk]), _wide(second[chunk])
            products += one @ other, one @ one, other @ other
        norms = np.sqrt(products[1:])
        return float(products[0] / np.where(norms > _LEAST_NORM, norms, 1).prod())


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64)
