"""The Trainer's plain settings, with their defaults and checks. It imports no TensorFlow."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from distdispatch.checks import checked_seed, one_of, whole_number
from distdispatch.text import suggestion

ENGINES = ("py_function", "graph")
WHEN_EXHAUSTED = ("repeat", "drop", "stop")
COMBINES = ("sum", "mean", "pcgrad", "upgrad")

Combine = str | Callable[[np.ndarray], ArrayLike]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What the Trainer's keywords, a `Job` and the flags all fill. `Trainer` documents the fields.

    Raises:
        TypeError: A setting is of the wrong type.
        ValueError: A setting is out of range.
    """

    seed: int = 0
    engine: str = "py_function"
    jit_compile: bool = False
    steps_per_loop: int = 100
    when_exhausted: str = "repeat"
    directory: str | os.PathLike[str] | None = None
    checkpoint_every: int = 1000
    keep: int = 3
    picks_per_step: int = 1
    combine: Combine = "sum"
    micro_batch: int | Mapping[str, int] | None = None
    shard_optimizer: bool = False
    profile: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        one_of("engine", self.engine, ENGINES)
        one_of("when_exhausted", self.when_exhausted, WHEN_EXHAUSTED)
        checked_combine(self.combine)
        # Numbers such as 1e3 and np.int64(5) are stored as ints.
        object.__setattr__(self, "seed", checked_seed(self.seed))
        for name in ("steps_per_loop", "checkpoint_every", "keep", "picks_per_step"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        object.__setattr__(self, "micro_batch", _checked_micro_batch(self.micro_batch))
        object.__setattr__(self, "profile", _checked_profile(self.profile))

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Takes the options that `values` names, and ignores its other keys."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: values[name] for name in names if name in values})

    @property
    def is_saved(self) -> bool:
        return self.directory is not None

    def micro_batch_of(self, entry: str) -> int | None:
        """Returns the most rows of an entry that a device works on at once."""
        sizes = self.micro_batch
        return sizes.get(entry) if isinstance(sizes, Mapping) else sizes

    def require_entries(self, entries: Sequence[str]) -> None:
        """Raises unless the options name only these entries."""
        for name in self.micro_batch if isinstance(self.micro_batch, Mapping) else ():
            if name not in entries:
                hint = suggestion(str(name), entries)
                raise ValueError(f"micro_batch has {name!r}, which is not an entry. {hint}")

    def update_rule(self) -> dict[str, object]:
        """Returns, as JSON, the settings that say how picks become an update."""
        combine = self.combine if isinstance(self.combine, str) else "a function"
        return {"picks_per_step": self.picks_per_step, "combine": combine}

    def shared_by_workers(self) -> dict[str, object]:
        """Returns, as JSON, the settings that must be the same on every worker of a cluster."""
        return self.update_rule() | {
            "steps_per_loop": self.steps_per_loop,
            "when_exhausted": self.when_exhausted,
            "micro_batch": self.micro_batch,
            "shard_optimizer": self.shard_optimizer,
            "profile": self.profile and list(self.profile),
            "checkpoint_every": self.checkpoint_every if self.is_saved else None,
        }


def checked_combine(value: object) -> Combine:
    """Returns `value` if it names a way to combine gradients, or is a function.

    Raises:
        ValueError: It is an unknown name.
        TypeError: It is neither a name nor a function.
    """
    if isinstance(value, str):
        return one_of("combine", value, COMBINES)
    if callable(value):
        return value
    raise TypeError(
        f"combine must be one of {', '.join(map(repr, COMBINES))}, or a function from the picks' "
        f"Gram matrix to one weight per pick; got {value!r}."
    )


def _checked_micro_batch(value: object) -> int | dict[str, int] | None:
    if isinstance(value, Mapping):
        return {
            name: whole_number(f"micro_batch[{name!r}]", value[name], least=1) for name in value
        }
    return None if value is None else whole_number("micro_batch", value, least=1)


def _checked_profile(value: object) -> tuple[int, int] | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"profile is a first and a last step, such as (10, 20); got {value!r}.")
    first = whole_number("profile's first step", value[0])
    return first, whole_number("profile's last step", value[1], least=first)
