"""What pairing one source with a target finds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from distdispatch.weights.conflicts import Offer
from distdispatch.weights.tensors import Tensor


class Gap(NamedTuple):
    """A layer that source and target both have, with the variables that only one of them has."""

    layer: str
    spare: Sequence[Tensor]  # The source's.
    unfilled: Sequence[Tensor]  # The target's.


@dataclasses.dataclass
class Pairing:
    """What one source has for a target.

    Attributes:
        offers: The value for each of the target's variables that the source fills.
        used: The source's tensors that those values are made from.
        misfits: Why an offer cannot be taken, by variable, where its shape does not show it.
        gaps: The layers that were matched only in part.
    """

    offers: dict[Tensor, Offer] = dataclasses.field(default_factory=dict)
    used: set[Tensor] = dataclasses.field(default_factory=set)
    misfits: dict[Tensor, str] = dataclasses.field(default_factory=dict)
    gaps: list[Gap] = dataclasses.field(default_factory=list)
