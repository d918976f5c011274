"""How a tensor on one shard relates to the same tensor on one device with the whole batch."""

import dataclasses
import enum
from typing import Self, TypeAlias

import tensorflow as tf


class Plain(enum.Enum):
    SAME = "Every shard has the whole batch's value."
    SUM = "The shards' values add up to it."
    MEAN = "It is the mean of the shards' values, each weighted by its share of the rows."
    LOCAL = "Nothing is known, as inside a layer that is declared per row."


SAME, SUM, MEAN, LOCAL = Plain


@dataclasses.dataclass(frozen=True)
class Rows:
    """The shards' values, joined along `axis`, are the whole batch's.

    Attributes:
        group: Each example is known to take a multiple of so many places along the axis.
    """

    axis: int
    group: int = dataclasses.field(default=1, compare=False)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A shape, or a part of one. The elements marked in `counts` grow with the shard's rows."""

    counts: tuple[bool, ...]

    @property
    def axis(self) -> int | None:
        """The place of its count, if it has exactly one."""
        return self.counts.index(True) if sum(self.counts) == 1 else None


Kind: TypeAlias = Plain | Rows | Sizes


class NotRowByRow(Exception):
    """A graph cannot be cut. The message names the place and the cause."""

    @classmethod
    def at(cls, op: tf.Operation, cause: str = "is not known to work row by row") -> Self:
        return cls(f"{describe(op)} {cause}")


def describe(op: tf.Operation) -> str:
    """Names an op for the user. Keras puts the path of its layers into its name."""
    layer = op.name.rpartition("/")[0]
    return f"the {op.type} in {layer!r}" if layer else f"its {op.type}"
