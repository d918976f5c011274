"""Mixtures of entries and of other mixtures, as in SeqIO."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from distdispatch.checks import positive_number
from distdispatch.policies._weighted import weighted
from distdispatch.policies.base import BuiltInPolicy, Policy, Sampler, powers
from distdispatch.text import suggestion

Parts: TypeAlias = "Mapping[str, float] | Iterable[tuple[str | Policy | Parts, float]]"

_FORMS = "Write {name: weight}, or [(name or mixture, weight), ...]."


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
        ValueError: A weight is negative, or a level has no positive one. A name that is no entry
            is refused where the policy is used.
    """
    temperature = positive_number("temperature", temperature, inf=True)
    if isinstance(parts, (str, bytes)) or not isinstance(parts, Iterable):
        raise TypeError(f"A mixture cannot be made of {parts!r}. {_FORMS}")
    pairs = parts.items() if isinstance(parts, Mapping) else parts
    checked = tuple(_checked_part(pair, temperature) for pair in pairs)
    if not checked:
        raise ValueError(f"A level of the mixture is empty. {_FORMS}")
    if not any(weight for _, weight in checked):
        raise ValueError("Every part of a level of the mixture has weight 0. Make one positive.")
    return Mixture(checked, temperature)


def _checked_part(pair: object, temperature: float) -> "tuple[str | Mixture, float]":
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"A mixture holds {pair!r}, which is not a pair. {_FORMS}")
    part, weight = pair
    if isinstance(part, (Mapping, list, tuple)):
        part = mixture(part, temperature=temperature)
    if not isinstance(part, (str, Mixture)):
        raise TypeError(
            f"A mixture holds {part!r}, which is neither a name nor a mixture. {_FORMS}"
        )
    label = repr(part) if isinstance(part, str) else f"the level with {next(iter(part.shares))!r}"
    return part, positive_number(f"The weight of {label} in the mixture", weight, zero=True)


@dataclasses.dataclass(frozen=True)
class Mixture(BuiltInPolicy):
    parts: "tuple[tuple[str | Mixture, float], ...]"
    temperature: float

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

    def sampler(self, weights: Mapping[str, float], seed: int, per_step: int) -> Sampler:
        for name in self.shares:
            if name not in weights:
                raise ValueError(
                    f"The mixture names {name!r}, which is not an entry. "
                    f"{suggestion(name, weights)}"
                )
        shares = {name: self.shares.get(name, 0.0) for name in weights}
        return Sampler(weighted(), shares, seed, per_step)

    def description(self) -> str:
        return f"Mixture(parts={self.parts!r}, temperature={self.temperature})"
