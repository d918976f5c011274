"""Task arithmetic, TIES and DARE: methods that add the sources' changes to a base."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from distdispatch.weights.methods.base import Method, Term, pieces
from distdispatch.weights.source import Source

Pieces: TypeAlias = Iterator[tuple[slice, np.ndarray]]
# Thins out a change, piece by piece. It does the same each time that it is called.
Thinning: TypeAlias = Callable[[Pieces], Pieces]


class _Base:
    """The base's value of one tensor, from which the changes are taken."""

    def __init__(self, values: np.ndarray, dtype: str) -> None:
        self.values = values
        # Twice as wide as the result, so that base + (source - base) gives the source back.
        self.wide = np.dtype(np.float64 if np.dtype(dtype).itemsize >= 4 else np.float32)

    def zeros(self) -> np.ndarray:
        return np.zeros(self.values.size, self.wide)

    def change(self, values: np.ndarray) -> Pieces:
        for piece in pieces(values.size):
            now, before = values[piece].astype(self.wide), self.values[piece].astype(self.wide)
            # A mask may hold -inf in both, which is no change.
            yield piece, np.subtract(now, before, out=np.zeros_like(now), where=now != before)


@dataclasses.dataclass(frozen=True)
class TaskArithmetic(Method):
    name = "task_arithmetic"
    base: Source
    scale: float

    def check(self, sources: Sequence[Source]) -> None:
        if self.base.weight != 1:
            raise ValueError(f"The base of {self.name} takes no weight; got {self.base.weight}.")
        if not any(source.weight for source in sources):
            raise ValueError(f"Every source has weight 0, so {self.name} would change nothing.")

    def combine(self, base: Term | None, terms: Sequence[Term], key: str, dtype: str) -> np.ndarray:
        assert base is not None
        start = _Base(base.values(), dtype)
        total = start.zeros()
        thinnings: dict[Term, Thinning] = {}
        for term in (term for term in terms if term.weight):
            values = term.values()
            thinnings[term] = self._thinning(start, values, term, key)
            for piece, change in thinnings[term](start.change(values)):
                total[piece] += change * term.weight
            del values
        self._elect(total, start, thinnings)
        for piece in pieces(total.size):
            total[piece] = total[piece] * self.scale + start.values[piece].astype(start.wide)
        return total.astype(dtype, copy=False)

    def _thinning(self, start: _Base, values: np.ndarray, term: Term, key: str) -> Thinning:
        return iter

    def _elect(self, total: np.ndarray, start: _Base, thinnings: dict[Term, Thinning]) -> None:
        """May replace the sum of all changes by that of the ones that agree with its sign."""


@dataclasses.dataclass(frozen=True)
class Ties(TaskArithmetic):
    name = "ties"
    density: float

    def _thinning(self, start: _Base, values: np.ndarray, term: Term, key: str) -> Thinning:
        count = max(1, int(self.density * values.size))
        if count >= values.size:
            return iter
        sizes = np.empty(values.size, start.wide)
        for piece, change in start.change(values):
            np.abs(change, out=sizes[piece])
        least = _kth_largest(sizes, count)
        if least == 0:
            return iter
        equal = count - int(np.count_nonzero(sizes > least))
        return lambda changes: _largest(changes, least, equal)

    def _elect(self, total: np.ndarray, start: _Base, thinnings: dict[Term, Thinning]) -> None:
        weights = start.zeros()
        _sum_agreeing(total, start, thinnings, weights)
        np.divide(total, weights, out=total, where=weights != 0)


@dataclasses.dataclass(frozen=True)
class Dare(TaskArithmetic):
    name = "dare"
    density: float
    seed: int
    elect: bool

    def _thinning(self, start: _Base, values: np.ndarray, term: Term, key: str) -> Thinning:
        digest = hashlib.sha256(f"{self.seed} {term.source} {key}".encode()).digest()

        def dropped(changes: Pieces) -> Pieces:
            # Raw bits, because NumPy keeps only those the same from one version to the next.
            bits = np.random.PCG64(int.from_bytes(digest, "little"))
            for piece, change in changes:
                is_kept = (bits.random_raw(change.size) >> np.uint64(11)) < self.density * 2**53
                yield piece, change * is_kept / self.density

        return dropped

    def _elect(self, total: np.ndarray, start: _Base, thinnings: dict[Term, Thinning]) -> None:
        if self.elect:
            _sum_agreeing(total, start, thinnings, weights=None)


def _kth_largest(sizes: np.ndarray, count: int) -> float:
    """Reorders `sizes`."""
    if np.count_nonzero(sizes) < count:
        return 0.0  # A frozen layer's change is all zeros, on which partitioning is slow.
    sizes.partition(sizes.size - count)
    return float(sizes[sizes.size - count])


def _largest(changes: Pieces, least: float, equal: int) -> Pieces:
    """Keeps the values above `least` in size, and the first `equal` of those that equal it."""
    for piece, change in changes:
        sizes = np.abs(change)
        is_kept = sizes > least
        if equal:
            ties = np.flatnonzero(sizes == least)[:equal]
            is_kept[ties] = True
            equal -= ties.size
        yield piece, change * is_kept


def _sum_agreeing(
    total: np.ndarray, start: _Base, thinnings: dict[Term, Thinning], weights: np.ndarray | None
) -> None:
    """Reads the sources a second time, so that memory does not grow with their number."""
    is_positive = total >= 0
    total.fill(0)
    for term, thinning in thinnings.items():
        for piece, change in thinning(start.change(term.values())):
            weighted = change * term.weight
            agrees = ((weighted > 0) == is_positive[piece]) & (weighted != 0)
            total[piece] += weighted * agrees
            if weights is not None:
                weights[piece] += agrees * term.weight
