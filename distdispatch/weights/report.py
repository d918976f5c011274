"""What fusing did."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class FuseReport:
    """What `merge` or `load_into` did.

    Attributes:
        origin: The source that each name came from; of several, the last.
        overridden: Names that several sources hold, of which one won.
        untouched: The target's variables that no source holds.
        unused: The sources' tensors that the target has no variable for.
        skipped: The target's variables that a source holds with another shape or dtype.
        averaged: Names that got the mean of several sources.
        by_structure: Names that were matched by class and order, not by name.
        combined: Names that got the formula of a method from `fusing`.
    """

    origin: dict[str, str]
    overridden: list[str]
    untouched: list[str]
    unused: list[str]
    skipped: list[str]
    averaged: list[str]
    by_structure: list[str]
    combined: list[str] = dataclasses.field(default_factory=list)
