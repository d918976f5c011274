"""What pairing one source with a target finds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from distdispatch.weights.conflicts import Offer
from distdispatch.weights.matching.layers import Gap
from distdispatch.weights.tensors import Tensor

Pairs: TypeAlias = dict[Tensor, Tensor]  # The target's variable for each tensor of a source.


class Proposal(NamedTuple):
    """How Keras would load a source. Without pairs, it would not."""

    pairs: Pairs
    gaps: Sequence[Gap] = ()


@dataclasses.dataclass
class Pairing:
    """What one source has for a target.

    Attributes:
        offers: The value for each of the target's variables that the source fills.
        used: The source's tensors that those values are made from.
        misfits: Why an offer cannot be taken, by variable, where its shape does not show it.
        gaps: The layers that were matched only in part.
        cleared: Kernels whose values include the fine-tune, so that adapters must add nothing.
    """

    offers: dict[Tensor, Offer] = dataclasses.field(default_factory=dict)
    used: set[Tensor] = dataclasses.field(default_factory=set)
    misfits: dict[Tensor, str] = dataclasses.field(default_factory=dict)
    gaps: list[Gap] = dataclasses.field(default_factory=list)
    cleared: set[Tensor] = dataclasses.field(default_factory=set)
