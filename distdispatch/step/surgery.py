"""How much each pick's gradient counts in a step of several picks. NumPy only.

With a row of J for each pick's gradient, every method here is a function from the Gram matrix
G = JJᵀ to weights w. The step then applies wᵀJ.
"""

import numpy as np

from distdispatch.options import Combine
from distdispatch.policies import draws

_ORDER_STREAM = 2**127  # Far from the streams of the picks and of shuffled rounds.
_REGULARISER = 1e-12
_ROUNDING = 1e-14


def pick_weights(combine: Combine, gram: np.ndarray, *, seed: int, step: int) -> np.ndarray:
    """Returns one float64 weight for each pick.

    If `gram` is not finite, neither is some gradient. Every weight is then 1, so that the overflow
    reaches the loss scaling or the check for NaN as it does in a sum.

    Raises:
        ValueError: The user's function did not return one finite number for each pick.
    """
    gram = np.array(gram, np.float64)
    count = len(gram)
    if combine == "mean":
        return np.full(count, 1 / count)
    if combine == "sum" or not np.isfinite(gram).all():
        return np.ones(count)
    if callable(combine):
        return _checked_weights(combine(gram), count, step)
    return _pcgrad(gram, seed, step) if combine == "pcgrad" else _upgrad(gram)


def _checked_weights(result: object, count: int, step: int) -> np.ndarray:
    subject = f"The combine function returned, at step {step},"
    remedy = f"Return one finite number for each of the {count} picks."
    try:
        weights = np.asarray(result).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{subject} {result!r:.200}. {remedy}") from None
    if weights.shape != (count,):
        raise ValueError(f"{subject} shape {weights.shape}. {remedy}")
    if not np.isfinite(weights).all():
        raise ValueError(f"{subject} NaN or infinity: {weights}. {remedy}")
    return weights


def _pcgrad(gram: np.ndarray, seed: int, step: int) -> np.ndarray:
    """Takes from each gradient, in a random order, its part against each other (Yu et al., 2020).

    Row i of `projected` is gradient i so far, as weights of the original gradients.
    """
    count = len(gram)
    keys = draws.raw_bits(seed, step * count**2, count**2, stream=_ORDER_STREAM)
    orders = np.argsort(keys.reshape(count, count), axis=1, kind="stable")
    picks, projected = np.arange(count), np.eye(count)
    for others in orders.T:
        products = (projected * gram[others]).sum(axis=1)
        squares = gram[others, others]
        opposed = (products < 0) & (squares > 0) & (others != picks)
        projected[picks[opposed], others[opposed]] -= products[opposed] / squares[opposed]
    return np.asarray(projected.sum(axis=0))


def _upgrad(gram: np.ndarray) -> np.ndarray:
    """Averages the nearest vectors to each gradient that oppose none (Quinton and Rey, 2024).

    For each pick i it minimises vᵀHv subject to v ≥ eᵢ / K, where H = G / trace(G) + 10⁻¹² I.
    """
    count = len(gram)
    if gram.min() >= 0:
        return np.full(count, 1 / count)
    regularised = gram / np.trace(gram) + _REGULARISER * np.eye(count)
    # With every gradient at length 1, one tolerance serves the longest and the shortest alike.
    norms = np.sqrt(np.diag(regularised))
    cosines = _positive_definite(regularised / np.outer(norms, norms))
    projected = np.array([_projection(cosines, pick) for pick in range(count)])
    return np.asarray(norms @ projected / norms / count)


def _positive_definite(matrix: np.ndarray) -> np.ndarray:
    """Products that were summed in float32 can leave an eigenvalue below 0, and so no minimum."""
    lowest = np.linalg.eigvalsh(matrix)[0]
    return matrix if lowest > 0 else matrix + (_REGULARISER - 2 * lowest) * np.eye(len(matrix))


def _projection(cosines: np.ndarray, pick: int) -> np.ndarray:
    """Minimises vᵀCv subject to v ≥ e, the pick's unit vector, by Lawson and Hanson's method."""
    count = len(cosines)
    added = np.zeros(count)  # v - e
    # The method ends by itself, after about `count` turns. The limit guards against rounding.
    for _ in range(10 * count):
        slopes = np.where(added > 0, 0, cosines[pick] + cosines @ added)
        most_opposed = slopes.argmin()
        if slopes[most_opposed] >= -_ROUNDING * (1 + added.sum()):
            break
        free = added > 0
        free[most_opposed] = True
        added = _descend(cosines, pick, added, free)
    added[pick] += 1
    return added


def _descend(cosines: np.ndarray, pick: int, added: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Moves to the minimum over the `free` values, holding at 0 each one that gets there first."""
    while True:
        goal = np.zeros(len(added))
        goal[free] = np.linalg.solve(cosines[free][:, free], -cosines[pick, free])
        crossing = np.flatnonzero(goal < 0)
        if not len(crossing):
            return goal
        fractions = added[crossing] / (added[crossing] - goal[crossing])
        added = np.maximum(added + fractions.min() * (goal - added), 0)
        free[crossing[fractions.argmin()]] = False
