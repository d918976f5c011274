"""A straight line through each entry's recent losses."""

import numpy as np

_MEMORY = 0.995
_FEWEST_LOSSES = 8
_STANDARD_ERRORS = 2.0
_ROUNDING = 1e-7


class LossTrends:
    """Exponentially weighted least squares of loss against age, counted in the entry's own steps.

    A row of `table` holds the weighted sums of 1, age, age², loss, age * loss and loss², and then
    the largest root-mean-square loss so far, which is the entry's scale.
    """

    def __init__(self, entries: int) -> None:
        self.table = np.zeros((entries, 7))

    def add(self, index: int, loss: float) -> None:
        n, age, age2, total, cross, squares = (self.table[index, :6] * _MEMORY).tolist()
        aged = [n + 1, age + n, age2 + 2 * age + n, total + loss, cross + total, squares + loss**2]
        scale = max(self.table[index, 6], (aged[5] / aged[0]) ** 0.5)
        self.table[index] = [*aged, scale]

    def relative_fall(self) -> np.ndarray:
        """The part of each fall per step that noise does not explain, over the entry's scale."""
        known = (self.table[:, 0] >= _FEWEST_LOSSES) & (self.table[:, 6] > 0)
        n, age, age2, total, cross, squares, scale = self.table[known].T
        spread = age2 - age**2 / n
        slope = (cross - age * total / n) / spread
        noise = np.maximum(squares - total**2 / n - slope**2 * spread, 0) / (n - 2)
        falls = np.zeros(len(self.table))
        falls[known] = (slope - _STANDARD_ERRORS * np.sqrt(noise / spread)) / scale - _ROUNDING
        return np.maximum(falls, 0)

    def relative_level(self) -> np.ndarray:
        """Each entry's recent loss over its scale."""
        n, total, scale = self.table[:, 0], self.table[:, 3], self.table[:, 6]
        levels = np.divide(total, n * scale, out=np.zeros(len(n)), where=scale > 0)
        return np.asarray(np.maximum(levels, 0))
