"""The greedy soup: the mean of those sources that improve it."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import SupportsFloat, TypeAlias

from distdispatch.weights.loading.load import load_into
from distdispatch.weights.loading.target import Loadable, Target
from distdispatch.weights.source import PathLike, Source, Sources, as_source, listed

Score: TypeAlias = Callable[..., SupportsFloat]


def greedy_soup(target: Loadable, sources: Sources, score: Score) -> list[PathLike | Source]:
    """Averages the best source with each next best, as long as the score rises.

    Sources are ranked by their own scores. Each is then kept only if the uniform mean with it
    scores strictly higher, which takes two calls of `score` for each source but the best.

    >>> for name, value in {"low": 1.0, "high": 3.5, "far": 9.0}.items():
    ...     np.savez(name, w=value)
    >>> w = tf.Variable(0.0)
    >>> files = ["far.npz", "high.npz", "low.npz"]
    >>> dd.fusing.greedy_soup({"w": w}, files, lambda target: -abs(target["w"] - 2)), float(w)
    (['low.npz', 'high.npz'], 2.25)

    Args:
        target: As for `load_into`. It ends up with the mean of the sources that were kept.
        sources: Paths or `Source`s, without weights.
        score: Called with the target, or with nothing if it takes no argument. Returns a number;
            higher is better, and NaN is worst.

    Returns:
        The sources that were kept, as they were given, the best first.

    Raises:
        ValueError: The sources have unequal weights, every score is NaN, or `load_into` raises.
            The target then has the values that it had before.
        TypeError: `score` is no function, or returns no single number.
    """
    given = listed(sources)
    if len({as_source(source).weight for source in given}) > 1:
        raise ValueError("A greedy soup is a uniform mean, so its sources take no weight.")
    if not callable(score):
        raise TypeError(f"score is a function that returns a number; got {score!r}.")
    with _Trials(target, score) as trials:
        alone = [(trials.score_of([source]), source) for source in given]
        ranked = sorted((p for p in alone if not math.isnan(p[0])), key=lambda pair: -pair[0])
        if not ranked:
            raise ValueError("The score of every source is NaN.")
        best, kept = ranked[0][0], [ranked[0][1]]
        for _, source in ranked[1:]:
            if (found := trials.score_of([*kept, source])) > best:
                best, kept = found, [*kept, source]
        trials.load(kept)
    return kept


class _Trials:
    """Tries means in the target, and puts its own values back if anything fails."""

    def __init__(self, target: Loadable, score: Score) -> None:
        self._target, self._model, self._score = target, Target(target), score
        self._before = {tensor: v.numpy() for tensor, v in self._model.variables.items()}
        try:
            inspect.signature(score).bind(target)
            self._arguments: tuple[Loadable, ...] = (target,)
        except TypeError:
            self._arguments = ()

    def __enter__(self) -> "_Trials":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._model.assign(dict(self._before))

    def load(self, sources: Sequence[PathLike | Source]) -> None:
        # A variable that these sources lack must not keep what an earlier trial left in it.
        self._model.assign(dict(self._before))
        uniform = [dataclasses.replace(as_source(source), weight=1.0) for source in sources]
        load_into(self._target, uniform, on_conflict="mean")

    def score_of(self, sources: Sequence[PathLike | Source]) -> float:
        self.load(sources)
        found = self._score(*self._arguments)
        try:
            return float(found)
        except (TypeError, ValueError):
            raise TypeError(f"score must return one number; got {found!r}.") from None
