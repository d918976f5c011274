"""Mixtures of entries and of other mixtures, as in SeqIO."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from distdispatch.checks import positive_number
from distdispatch.policies._weighted import weighted
from distdispatch.policies.base import Policy, Sampler, powers
from distdispatch.text import suggestion

Parts: TypeAlias = "Mapping[str, float] | Iterable[tuple[str | Policy | Parts, float]]"

_FORMS = "Write {name: weight}, or [(name or mixture, weight), ...]."
_MOST_LEVELS = 100
_TOO_DEEP = (
    f"A mixture may be nested {_MOST_LEVELS} levels deep, and this one is deeper. Flatten it."
)


def mixture(parts: Parts, *, temperature: float = 1.0) -> Policy:
    """Picks by nested shares, in place of the registry's weights.

    Each level is tempered and normalised. Shares multiply down a path, and add up where an entry
    appears twice. An entry that is left out is not picked.

    >>> import distdispatch as dd
    >>> code = dd.policies.mixture({"c": 1, "python": 3})
    >>> policy = dd.policies.mixture([(code, 1), ("prose", 1)])
    >>> dd.probabilities({"c": 1, "python": 1, "prose": 1}, policy=policy)
    {'c': 0.125, 'python': 0.375, 'prose': 0.5}

    Args:
        parts: `{name: weight}`, or `[(name or mixture, weight), ...]`. A plain dict or list in
            place of a mixture is a level with the same temperature.
        temperature: Shares are in proportion to weight ** (1 / temperature). A mixture among the
            parts keeps its own.

    Raises:
        TypeError: `parts` has another form.
        ValueError: A weight is negative, a level has no positive one, or the nesting is deeper
            than 100 levels. A name that is no entry is refused where the policy is used.
    """
    return _level(parts, positive_number("temperature", temperature, inf=True), _MOST_LEVELS)


def _level(parts: Parts, temperature: float, levels_left: int) -> "Mixture":
    if not levels_left:
        raise ValueError(_TOO_DEEP)
    if isinstance(parts, (str, bytes)) or not isinstance(parts, Iterable):
        raise TypeError(f"A mixture cannot be made of {parts!r}. {_FORMS}")
    pairs = parts.items() if isinstance(parts, Mapping) else parts
    checked = tuple(_checked_part(pair, temperature, levels_left - 1) for pair in pairs)
    if not checked:
        raise ValueError(f"A level of the mixture is empty. {_FORMS}")
    if not any(weight for _, weight in checked):
        raise ValueError("Every part of a level of the mixture has weight 0. Make one positive.")
    return Mixture(checked, temperature)


def _checked_part(
    pair: object, temperature: float, levels_left: int
) -> "tuple[str | Mixture, float]":
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"A mixture holds {pair!r}, which is not a pair. {_FORMS}")
    part, weight = pair
    if isinstance(part, (Mapping, list, tuple)):
        part = _level(part, temperature, levels_left)
    if not isinstance(part, (str, Mixture)):
        raise TypeError(
            f"A mixture holds {part!r}, which is neither a name nor a mixture. {_FORMS}"
        )
    if isinstance(part, Mixture) and part.depth > levels_left:
        raise ValueError(_TOO_DEEP)
    label = repr(part) if isinstance(part, str) else f"the level with {next(iter(part.shares))!r}"
    return part, positive_number(f"The weight of {label} in the mixture", weight, zero=True)


@dataclasses.dataclass(frozen=True)
class Mixture(Policy):
    parts: "tuple[tuple[str | Mixture, float], ...]"
    temperature: float

    @functools.cached_property
    def depth(self) -> int:
        """The number of levels, this one included."""
        return 1 + max(0 if isinstance(part, str) else part.depth for part, _ in self.parts)

    @functools.cached_property
    def shares(self) -> dict[str, float]:
        """The share of each entry that is named, at any depth."""
        level = np.array([weight for _, weight in self.parts])
        level[level > 0] = powers(level[level > 0], 1 / self.temperature)
        shares: dict[str, float] = collections.defaultdict(float)
        for (part, _), share in zip(self.parts, (level / level.sum()).tolist(), strict=True):
            for name, inner in [(part, 1.0)] if isinstance(part, str) else part.shares.items():
                shares[name] += share * inner
        return dict(shares)

    def probabilities(self, weights: np.ndarray, step: int) -> np.ndarray:
        raise TypeError(
            "A mixture goes by the entries' names, which an array of weights lacks. Call "
            "dd.probabilities(registry, policy=mixture)."
        )

    def make_sampler(self, weights: Mapping[str, float], seed: int, per_step: int) -> Sampler:
        for name in self.shares:
            if name not in weights:
                raise ValueError(
                    f"The mixture names {name!r}, which is not an entry. "
                    f"{suggestion(name, weights)}"
                )
        shares = {name: self.shares.get(name, 0.0) for name in weights}
        return Sampler(weighted(), shares, seed, per_step)

    def settings_text(self) -> str:
        return f"Mixture(parts={self.parts!r}, temperature={self.temperature})"
