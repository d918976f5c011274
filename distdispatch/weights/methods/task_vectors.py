"""Task arithmetic, TIES and DARE: methods that add the sources' changes to a base."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from distdispatch.weights.methods.base import Method, Term, chunks
from distdispatch.weights.source import Source

Chunks: TypeAlias = Iterator[tuple[slice, np.ndarray]]
# Drops some of a change's values, chunk by chunk. Each call drops the same ones.
Sparsifier: TypeAlias = Callable[[Chunks], Chunks]


class _Base:
    """The base's value of one tensor, from which the changes are taken."""

    def __init__(self, values: np.ndarray, dtype: str) -> None:
        self.values = values
        # Twice as wide as the result, so that base + (source - base) gives the source back.
        self.wide = np.dtype(np.float64 if np.dtype(dtype).itemsize >= 4 else np.float32)

    def zeros(self) -> np.ndarray:
        return np.zeros(self.values.size, self.wide)

    def change(self, values: np.ndarray) -> Chunks:
        for chunk in chunks(values.size):
            now, before = values[chunk].astype(self.wide), self.values[chunk].astype(self.wide)
            # A mask may hold -inf in both, which is no change.
            yield chunk, np.subtract(now, before, out=np.zeros_like(now), where=now != before)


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
        sparsifiers: dict[Term, Sparsifier] = {}
        for term in (term for term in terms if term.weight):
            values = term.values()
            sparsifiers[term] = self._sparsifier(start, values, term, key)
            for chunk, change in sparsifiers[term](start.change(values)):
                total[chunk] += change * term.weight
            del values
        self._elect(total, start, sparsifiers)
        for chunk in chunks(total.size):
            total[chunk] = total[chunk] * self.scale + start.values[chunk].astype(start.wide)
        return total.astype(dtype, copy=False)

    def _sparsifier(self, start: _Base, values: np.ndarray, term: Term, key: str) -> Sparsifier:
        return iter

    def _elect(self, total: np.ndarray, start: _Base, sparsifiers: dict[Term, Sparsifier]) -> None:
        """May replace the sum of all changes by that of the ones that agree with its sign."""


@dataclasses.dataclass(frozen=True)
class Ties(TaskArithmetic):
    name = "ties"
    density: float

    def _sparsifier(self, start: _Base, values: np.ndarray, term: Term, key: str) -> Sparsifier:
        count = max(1, int(self.density * values.size))
        if count >= values.size:
            return iter
        sizes = np.empty(values.size, start.wide)
        for chunk, change in start.change(values):
            np.abs(change, out=sizes[chunk])
        least = _kth_largest(sizes, count)
        if least == 0:
            return iter
        equal = count - int(np.count_nonzero(sizes > least))
        return lambda changes: _largest(changes, least, equal)

    def _elect(self, total: np.ndarray, start: _Base, sparsifiers: dict[Term, Sparsifier]) -> None:
        weights = start.zeros()
        _sum_agreeing(total, start, sparsifiers, weights)
        np.divide(total, weights, out=total, where=weights != 0)


@dataclasses.dataclass(frozen=True)
class Dare(TaskArithmetic):
    name = "dare"
    density: float
    seed: int
    elect: bool

    def _sparsifier(self, start: _Base, values: np.ndarray, term: Term, key: str) -> Sparsifier:
        digest = hashlib.sha256(f"{self.seed} {term.source} {key}".encode()).digest()

        def dropped(changes: Chunks) -> Chunks:
            # Raw bits, because NumPy keeps only those the same from one version to the next.
            bits = np.random.PCG64(int.from_bytes(digest, "little"))
            for chunk, change in changes:
                is_kept = (bits.random_raw(change.size) >> np.uint64(11)) < self.density * 2**53
                yield chunk, change * is_kept / self.density

        return dropped

    def _elect(self, total: np.ndarray, start: _Base, sparsifiers: dict[Term, Sparsifier]) -> None:
        if self.elect:
            _sum_agreeing(total, start, sparsifiers, weights=None)


def _kth_largest(sizes: np.ndarray, count: int) -> float:
    """Reorders `sizes`."""
    if np.count_nonzero(sizes) < count:
        return 0.0  # A frozen layer's change is all zeros, on which partitioning is slow.
    sizes.partition(sizes.size - count)
    return float(sizes[sizes.size - count])


def _largest(changes: Chunks, least: float, equal: int) -> Chunks:
    """Keeps the values above `least` in size, and the first `equal` of those that equal it."""
    for chunk, change in changes:
        sizes = np.abs(change)
        is_kept = sizes > least
        if equal:
            ties = np.flatnonzero(sizes == least)[:equal]
            is_kept[ties] = True
            equal -= ties.size
        yield chunk, change * is_kept


def _sum_agreeing(
    total: np.ndarray, start: _Base, sparsifiers: dict[Term, Sparsifier], weights: np.ndarray | None
) -> None:
    """Reads the sources a second time, so that memory does not grow with their number."""
    is_positive = total >= 0
    total.fill(0)
    for term, sparsifier in sparsifiers.items():
        for chunk, change in sparsifier(start.change(term.values())):
            weighted = change * term.weight
            agrees = ((weighted > 0) == is_positive[chunk]) & (weighted != 0)
            total[chunk] += weighted * agrees
            if weights is not None:
                weights[chunk] += agrees * term.weight
